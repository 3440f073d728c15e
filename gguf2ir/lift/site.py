"""One traced tensor, as a lifting rule sees it, and the driver that finds and remembers its value."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from gguf2ir.errors import UnsupportedModelError
from gguf2ir.ggml.params import Params, read
from gguf2ir.graph import build
from gguf2ir.graph.nodes import Limit, Node, Shape
from gguf2ir.lift.geometry import Geometry, Strided, UntranslatableError, fit_geometry
from gguf2ir.trace.model import TracedModel
from gguf2ir.trace.traces import Leaf, Trace, TracedTensor

VIEW_OPS = frozenset({"VIEW", "RESHAPE", "PERMUTE", "TRANSPOSE"})
COPYING_OPS = VIEW_OPS | {"CPY", "CONT"}
# These take sizes or addresses from the token count; their rules compare the traces themselves.
_PARAMS_MAY_VARY = VIEW_OPS | {"FLASH_ATTN_EXT"}

Rule = Callable[["Site"], Node]
RULES: dict[str, Rule] = {}


def rule(*op_names: str) -> Callable[[Rule], Rule]:
    """Register the function that gives the value of these ggml ops, in any shape of the right size."""

    def register(function: Rule) -> Rule:
        for name in op_names:
            assert name not in RULES, f"{name} has two rules"
            RULES[name] = function
        return function

    return register


def require_one_graph(traces: list[Trace]) -> None:
    first, *others = ([(tensor.op, tensor.sources) for tensor in trace.tensors] for trace in traces)
    for outline in others:
        if outline != first:
            op = next((a[0] for a, b in zip(outline, first, strict=False) if a != b), outline[-1][0])
            raise UnsupportedModelError(
                f"Cannot translate op {op}: llama.cpp builds another graph for another length or position."
            )


class Lifter:
    """What the sites of one model share.

    With a `period`, it lifts what is computed once for each block of that many tokens, and `counts` are of blocks.
    """

    def __init__(
        self, model: TracedModel, traces: list[Trace], period: int | None = None, counts: tuple[int, ...] = ()
    ) -> None:
        require_one_graph(traces)
        self.model = model
        self.traces = traces
        self.tensors = traces[0].tensors
        self.period = period
        self.counts = counts or tuple(len(trace.probe.tokens) for trace in traces)
        self.outcomes: dict[tuple[int, int], Node | UnsupportedModelError] = {}
        self.token_ids = build.token_ids()
        self.limits: set[Limit] = set()  # that the rules find
        self.shared: dict[Any, Any] = {}
        self.writers: defaultdict[int, list[int]] = defaultdict(list)
        for index, tensor in enumerate(self.tensors):
            if tensor.base is not None and tensor.op not in VIEW_OPS and 0 not in tensor.sizes:
                self.writers[tensor.base].append(index)


@dataclass(frozen=True)
class Site:
    """A tensor of the traces. With a `delay`, each token gets the value of the token that many places before it."""

    lifter: Lifter
    index: int
    delay: int = 0

    @property
    def tensor(self) -> TracedTensor:
        return self.lifter.tensors[self.index]

    @property
    def op(self) -> str:
        return self.tensor.op

    @property
    def versions(self) -> list[TracedTensor]:
        """This tensor in every trace."""
        return [trace.tensors[self.index] for trace in self.lifter.traces]

    @property
    def geometry(self) -> Geometry:
        return fit_geometry(self.lifter.counts, tuple(version.sizes for version in self.versions))

    @property
    def strided(self) -> Strided:
        return Strided(self.tensor.strides[::-1], self.tensor.offset)

    @property
    def root(self) -> "Site":
        """The tensor at the end of this chain of views."""
        site = self
        while site.op in VIEW_OPS:
            site = site.source(0)
        return site

    @property
    def origin(self) -> "Site":
        """The same, for a chain of views and copies."""
        site = self
        while site.op in COPYING_OPS:
            site = site.source(0)
        return site

    def params(self, layout: type[Params]) -> Params:
        return read(layout, self.tensor.params)

    def has(self, slot: int) -> bool:
        return slot < len(self.tensor.sources) and self.tensor.sources[slot] is not None

    def source(self, slot: int) -> "Site":
        index = self.tensor.sources[slot]
        assert index is not None
        return Site(self.lifter, index, self.delay)

    def writers(self) -> list["Site"]:
        """The ops that overwrite some of the memory that this tensor lies in."""
        base = self.index if self.tensor.base is None else self.tensor.base
        return [Site(self.lifter, index) for index in self.lifter.writers.get(base, ())]

    def input_values(self) -> list[np.ndarray]:
        """What this input held in every trace."""
        if self.op != Leaf.INPUT or self.index not in self.lifter.traces[0].inputs:
            raise UntranslatableError(f"it needs an input, and gets {self.describe()}")
        return [trace.inputs[self.index] for trace in self.lifter.traces]

    def operand(self, slot: int, shape: Shape | None = None) -> Node:
        """The value of a source, in its lowest rank or in this shape."""
        source = self.source(slot)
        value = source.value()
        if any(source.root.index < writer.index < self.index for writer in source.writers()):
            raise UntranslatableError("it reads a tensor that another op has changed in place")
        if shape is not None and np.prod(shape) != value.size:
            raise UntranslatableError(f"operand {slot} has the shape {value.shape} for a token, not {shape}")
        return value if shape is None else build.reshape(value, shape)

    def row_operand(self, slot: int = 0) -> Node:
        """An operand for an op that works along rows, which therefore must not run over tokens."""
        if self.source(slot).geometry.token_axis == 3:
            raise UntranslatableError("it works across tokens")
        return self.operand(slot)

    def outcome(self) -> Node | UnsupportedModelError:
        key = (self.index, self.delay)
        if key not in self.lifter.outcomes:
            try:
                self.lifter.outcomes[key] = self._lift()
            except UntranslatableError as error:
                self.lifter.outcomes[key] = self.refusal(error)
            except UnsupportedModelError as error:
                self.lifter.outcomes[key] = error
        return self.lifter.outcomes[key]

    def value(self) -> Node:
        outcome = self.outcome()
        if isinstance(outcome, UnsupportedModelError):
            raise outcome.with_traceback(None)
        return outcome

    def describe(self) -> str:
        kind = self.op.lower() if isinstance(self.op, Leaf) else f"op {self.op}"
        return f"{kind} {self.tensor.name!r}"

    def refusal(self, reason: UntranslatableError | str) -> UnsupportedModelError:
        return UnsupportedModelError(f"Cannot translate {self.describe()}: {reason}.")

    def _lift(self) -> Node:
        if self.op not in RULES:
            raise UntranslatableError("gguf2ir has no rule for this op yet")
        if self.op not in _PARAMS_MAY_VARY and len({version.params for version in self.versions}) > 1:
            raise UntranslatableError("its parameters change with the number of tokens")
        node = RULES[self.op](self)
        node = build.reshape(node, self.geometry.shape)
        node.name = node.name or self.tensor.name
        return node
