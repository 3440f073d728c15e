"""Runs a large model a few layers at a time, since the CPU plugin copies every matrix that it compiles.

Each piece makes all the calls before the next is compiled, and hands on the values that later pieces read. So every
node runs, with the folder's own weights, and the outputs are those of the whole model.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import openvino as ov
import openvino.opset13 as opset

from gguf2ir.results import TensorRecord
from gguf2ir.source.layers import layer_of
from gguf2ir.verification.backends import Backend

Call = Callable[..., Any]  # runs a request, with the values from earlier pieces as further inputs by name
_PIECE_BYTES = 1_500_000_000  # of matrices; a layer that has more is a piece of its own


def memory(tensors: Sequence[TensorRecord]) -> int:
    """The bytes of the largest piece's matrices, at most. Tables are read where they lie."""
    sizes = Counter[int | str | None]()
    for each in tensors:
        sizes[_owner(each["name"])] += each["bytes"] * (set(each["roles"]) != {"embedding"})
    return min(sizes.total(), max(_PIECE_BYTES, *sizes.values())) if sizes else 0


def results(
    model: ov.Model, tensors: Sequence[TensorRecord], calls: Sequence[Call], on_piece: Callable[[int, int], None]
) -> Iterator[tuple[np.ndarray, ...]]:
    """Those of each call, on the CPU in f32. `on_piece` hears which begins, and of how many. `model` is used up."""
    is_small = sum(each["bytes"] for each in tensors) <= _PIECE_BYTES
    cut = None if is_small else _Cut(model, {each["name"] for each in tensors})
    count, carried = cut.count if cut else 1, [dict[str, np.ndarray]() for _ in calls]
    for number, (piece, names) in enumerate(cut.pieces() if cut else [(model, [])]):
        on_piece(number, count)
        request = ov.Core().compile_model(piece, "CPU", Backend("sdpa").properties).create_infer_request()
        for call, values in zip(calls, carried, strict=True):
            outputs = call(request, **values).to_tuple()
            if names:
                values.update(zip(names, outputs, strict=True))
            else:
                yield outputs
        del request


def _owner(matrix: str) -> int | str:
    """Its layer, or itself if it is in none."""
    return matrix if (layer := layer_of(matrix)) is None else layer


@dataclass(eq=False)
class _Op:
    node: ov.Node
    kind: str
    sources: list["_Op"]
    is_fixed: bool = False  # It depends on constants alone,
    weights: dict[str, tuple[int | str, int]] = field(default_factory=dict)  # such as these: their owners and bytes.
    is_activation: bool = False
    is_state: bool = False  # It must stay in its piece: as a result, the plugin would hand out the state's own memory.
    # Products, their sums and the readers of states are computed once. A piece computes all else that it needs for
    # itself, such as masks, or the norm before a block of experts, so that the plugin finds its patterns whole.
    is_computed_once: bool = False
    visit: int = 0  # how many layers lie before it; a model may pass through one several times
    owner: int | str | None = None  # of the last matrix before it
    piece: int = 0  # the first that can compute it


class _Cut:
    def __init__(self, model: ov.Model, matrices: set[str]) -> None:
        self._model, self._ops, self._stand_ins = model, dict[str, _Op](), dict[str, ov.Node]()
        visits = defaultdict[int, dict[str, int]](dict)
        for node in model.get_ordered_ops():
            sources = [self._ops[port.get_node().get_name()] for port in node.input_values()]
            op = self._ops[node.get_name()] = _Op(node, node.get_type_name(), sources)
            visits[_describe(op, matrices).visit] |= _copied_weights(op)
        places = _pack(visits)
        self.count = max(places.values()) + 1
        for op in self._ops.values():
            op.piece = self.count - 1 if op.kind == "Result" else places[op.visit]
        self._join_states()

    def pieces(self) -> Iterator[tuple[ov.Model, list[str]]]:
        """Each with the names under which later ones take its results. Asking for the next one rewires the model."""
        sinks = [op for op in self._ops.values() if op.kind == "Assign"]
        ends: dict[int, list[ov.Output]] = defaultdict(list)
        inputs = defaultdict[int, list[ov.Node]](list)
        for number in reversed(range(self.count)):
            last = self._model.results * (number == self.count - 1)
            own = [*last, *(each.get_node() for each in ends[number]), *(x.node for x in sinks if x.piece == number)]
            for value in self._read_by(own, number):
                if (op := self._ops[value.get_node().get_name()]).kind == "Parameter":
                    inputs[number].append(op.node)
                    continue
                if value not in ends[op.piece]:
                    ends[op.piece].append(value)
                inputs[number].append(self._stand_in(value))
        for number in range(self.count):
            outputs = self._model.results if number == self.count - 1 else list(map(opset.result, ends[number]))
            own_sinks = [op.node for op in sinks if op.piece == number]
            if outputs:
                yield ov.Model(outputs, own_sinks, inputs[number]), list(map(_name_of, ends[number]))
            for value in ends[number]:
                for reader in value.get_target_inputs():
                    reader.replace_source_output(self._stand_in(value).output(0))

    def _stand_in(self, value: ov.Output) -> ov.Node:
        if (name := _name_of(value)) not in self._stand_ins:
            self._stand_ins[name] = opset.parameter(value.partial_shape, value.element_type)
            self._stand_ins[name].output(0).set_names({name})
        return self._stand_ins[name]

    def _read_by(self, ends: Sequence[ov.Node], piece: int) -> list[ov.Output]:
        """The model's inputs and the values of earlier pieces."""
        found, seen, waiting = dict[str, ov.Output](), set[str](), list(ends)
        while waiting:
            for value in waiting.pop().input_values():
                op = self._ops[name := value.get_node().get_name()]
                if op.kind == "Parameter" or (op.is_computed_once and op.piece < piece):
                    found[_name_of(value)] = value
                elif name not in seen:
                    seen.add(name)
                    waiting.append(op.node)
        return list(found.values())

    def _join_states(self) -> None:
        """A state is read in the piece that writes it, and so whatever follows from it can be no earlier."""
        writers = {op.node.get_variable_id(): op for op in self._ops.values() if op.kind == "Assign"}
        has_moved = True
        while has_moved:
            has_moved = False
            for op in self._ops.values():
                before = [*op.sources, writers[op.node.get_variable_id()]] if op.kind == "ReadValue" else op.sources
                if (piece := max((each.piece for each in before), default=0)) > op.piece:
                    op.piece, has_moved = piece, True


def _describe(op: _Op, matrices: set[str]) -> _Op:
    """From its sources."""
    if op.kind == "Constant" and (matrix := op.node.get_friendly_name().partition("/")[0]) in matrices:
        op.weights = {op.node.get_name(): (_owner(matrix), op.node.get_byte_size())}
    op.is_fixed = op.kind not in ("Parameter", "ReadValue") and all(each.is_fixed for each in op.sources)
    weights = {name: each for source in op.sources if op.kind != "ShapeOf" for name, each in source.weights.items()}
    if op.is_fixed:
        op.weights |= weights
        return op
    if deepest := max(op.sources, key=lambda each: each.visit, default=None):
        op.visit, op.owner = deepest.visit, deepest.owner
    if weights and (owner := next(iter(weights.values()))[0]) != op.owner:
        op.visit, op.owner = op.visit + 1, owner
    activations = sum(each.is_activation for each in op.sources)
    op.is_activation = bool(weights or activations) and op.kind != "ShapeOf"
    reads_state = any(each.is_state for each in op.sources)
    op.is_state = op.kind == "ReadValue" or (op.kind == "Gather" and reads_state)  # in the order of the beams
    op.is_computed_once = bool(weights) or reads_state or (op.kind == "Add" and activations == 2)
    return op


def _copied_weights(op: _Op) -> dict[str, int]:
    if op.is_fixed or op.kind in ("Gather", "ShapeOf"):
        return {}
    return {name: size for source in op.sources for name, (_, size) in source.weights.items()}


def _pack(visits: Mapping[int, Mapping[str, int]]) -> dict[int, int]:
    """The piece of each visit, from the bytes of its constants."""
    places, number, held = {}, 0, dict[str, int]()
    for visit, sizes in sorted(visits.items()):
        if held and sizes and sum({**held, **sizes}.values()) > _PIECE_BYTES:
            number, held = number + 1, {}
        places[visit], held = number, {**held, **sizes}
    return places


def _name_of(value: ov.Output) -> str:
    return f"{value.get_node().get_name()}:{value.get_index()}"
