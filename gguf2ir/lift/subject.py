"""What lifting needs to know of a model, and the traces that it takes of it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gguf2ir.graph.nodes import Shape, Task
from gguf2ir.lift.traces import Probe, Trace

# Past any real context, yet exact as a float32, in which llama.cpp computes with positions.
FAR_POSITION = 4_194_309
LONGEST_PROBE = 13


@dataclass(frozen=True)
class Subject:
    """A model to lift. `settings` is its metadata, without the architecture's prefix."""

    task: Task
    context_length: int
    window: int
    vocabulary_size: int
    settings: Mapping[str, Any]
    weight_shapes: Mapping[str, Shape]
    read_weight: Callable[[str], np.ndarray]
    record: Callable[[Sequence[Probe]], list[Trace]]

    def probe(self, count: int, start: int = 0) -> Probe:
        """A batch whose ids look nothing like its positions, after a near and a far token if it starts late."""
        tokens = tuple((37 * place * place + 11 * count + 5) % self.vocabulary_size for place in range(count))
        return Probe(tokens, start, tuple(sorted({0, start - 1})) if start else ())

    def trace_near(self) -> list[Trace]:
        """Two lengths, to learn sizes from."""
        return self.record([self.probe(7), self.probe(11)])

    def trace_far(self) -> list[Trace]:
        """Two more, across the window's edge and far out, to confirm the sizes and to tell masks apart."""
        edge = max(1, self.window - LONGEST_PROBE // 2) if self.window else 100
        return self.record([self.probe(LONGEST_PROBE, edge), self.probe(5, FAR_POSITION)])
