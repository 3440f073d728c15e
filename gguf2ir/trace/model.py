"""What lifting needs to know of a model, and the batches that it is traced on."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from gguf2ir.errors import SourceError
from gguf2ir.llama.process import LlamaProcess
from gguf2ir.results import Task
from gguf2ir.source import GgufModel
from gguf2ir.trace.recorder import record
from gguf2ir.trace.tasks import detect_task
from gguf2ir.trace.traces import Batch, Probe, Trace

# Past any real context, yet exact as a float32, in which llama.cpp computes with positions.
FAR_POSITION = 4_194_309
LONGEST_PROBE = 13
LONG_FACTORS = "rope_factors_long.weight"
ORIGINAL_CONTEXT = "rope.scaling.original_context_length"
_NEVER_NEGATIVE = r"epsilon$|^rope\.(freq_base|scaling\.factor)"


@dataclass(frozen=True)
class TracedModel:
    """`settings` is its metadata, without the architecture's prefix."""

    task: Task
    context_length: int
    window: int
    vocabulary_size: int
    settings: Mapping[str, Any]
    weight_shapes: Mapping[str, tuple[int, ...]]
    read_weight: Callable[[str], np.ndarray]
    record: Callable[[Sequence[Probe]], list[Trace]]
    batch: Batch = "text"  # what it is traced on

    @classmethod
    def of(
        cls,
        model: GgufModel,
        llama: LlamaProcess,
        read_weight: Callable[[str], np.ndarray],
        context_length: int | None,
        batch: Batch = "text",
    ) -> Self:
        """Without a `context_length`, a model with LongRoPE keeps to its short factors."""
        task: Task = "text-generation" if batch in ("eagle3", "mtp") else detect_task(model, llama)
        prefix = f"{model.architecture}."
        settings = {key.removeprefix(prefix): model.metadata[key] for key in model.metadata if key.startswith(prefix)}
        _require_sound_numbers(model, settings)
        trained = settings["context_length"]
        natural = settings.get(ORIGINAL_CONTEXT, trained) if LONG_FACTORS in model.tensors else trained
        return cls(
            task=task,
            context_length=context_length or natural,
            window=llama.facts.window,
            vocabulary_size=llama.facts.vocabulary_size,
            settings=settings,
            weight_shapes={name: tensor.shape for name, tensor in model.tensors.items()},
            read_weight=read_weight,
            record=lambda probes: llama.call(record, probes, frozenset(model.tensors), task),
            batch=batch,
        )

    def probe(self, count: int, start: int = 0) -> Probe:
        """A batch whose ids look nothing like its positions, after a near and a far token if it starts late."""
        tokens = tuple((37 * place * place + 11 * count + 5) % self.vocabulary_size for place in range(count))
        return Probe(tokens, start, tuple(sorted({0, start - 1})) if start else (), self.batch)

    def trace_near(self) -> list[Trace]:
        """Two lengths, to learn sizes from."""
        return self.record([self.probe(7), self.probe(11)])

    def trace_far(self) -> list[Trace]:
        """Two more, across the window's edge and far out, to confirm the sizes and to tell masks apart."""
        edge = max(1, self.window - LONGEST_PROBE // 2) if self.window else 100
        return self.record([self.probe(LONGEST_PROBE, edge), self.probe(5, FAR_POSITION)])

    def notices(self, asked_length: int | None) -> list[str]:
        """Where the context length is not the one that the model was trained on."""
        trained = self.settings["context_length"]
        if self.context_length > trained:
            return [f"The model was trained on {trained} tokens; beyond them its answers may degrade."]
        if asked_length is None and self.context_length < trained:
            return [
                f"This export is built for {self.context_length} tokens, where the model is at its best. "
                f"For up to {trained}, pass --context-length."
            ]
        return []


def _require_sound_numbers(model: GgufModel, settings: Mapping[str, Any]) -> None:
    """llama.cpp takes any number for these, and then computes NaN."""
    for key, value in settings.items():
        if isinstance(value, float) and (math.isnan(value) or (value < 0 and re.search(_NEVER_NEGATIVE, key))):
            raise SourceError(
                f"In {model.origin}, {model.architecture}.{key} is {value:g}, which no model can have; "
                "download or convert it again."
            )
