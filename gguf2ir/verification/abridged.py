"""A large model with narrow blocks, fewer layers and a slice of its vocabulary, to check its structure alone."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

import numpy as np
import openvino as ov
import openvino.opset13 as opset

from gguf2ir.results import TensorRecord
from gguf2ir.runtime.export import Export
from gguf2ir.source.layers import layer_of
from gguf2ir.verification import narrowing

_LAYER_WEIGHTS = 150_000_000  # Beyond these, feed-forward blocks are narrowed.
_LAYER_BYTES = 350_000_000  # Beyond these, even so, layers are left out,
_REPEATS = 6  # but so many of each kind stay: the NPU pipeline cuts a model by the layers that repeat five times.
_ROWS, _LARGE_VOCABULARY = 1024, 16_000
_VOCABULARY_ROLES = {"embedding", "head"}


def tensors_kept(tensors: Sequence[TensorRecord]) -> list[TensorRecord]:
    """As `read_model` leaves them, if each block can be narrowed and each spare layer left out."""
    tensors = _narrowed(tensors, _wide_blocks(tensors))
    spare, rows = _spare_layers(tensors), _vocabulary_size(tensors)
    return [
        each | {"shape": [_ROWS, *each["shape"][1:]], "bytes": each["bytes"] * _ROWS // rows}
        if each["shape"][0] == rows
        else each
        for each in tensors
        if layer_of(each["name"]) not in spare
    ]


def read_model(export: Export) -> ov.Model:
    model = ov.Core().read_model(export.model_path)
    tensors = _narrowed(export.tensors, narrowing.narrow(model, _wide_blocks(export.tensors)))
    if rows := _vocabulary_size(tensors):
        _slice_vocabulary(model, rows)
    if spare := _spare_layers(tensors):
        _leave_out(model, spare, {each["name"] for each in tensors})
    model.validate_nodes_and_infer_types()
    return model


def is_narrowed(export: Export) -> bool:
    """Then it is no longer a trained model, and rounding moves its logits several times as far."""
    return bool(_wide_blocks(export.tensors))


def _wide_blocks(tensors: Sequence[TensorRecord]) -> list[narrowing.Block]:
    weights = sum(math.prod(each["shape"]) for each in tensors if layer_of(each["name"]) is not None)
    return narrowing.blocks(tensors) if weights > _LAYER_WEIGHTS else []


def _narrowed(tensors: Sequence[TensorRecord], blocks: Iterable[narrowing.Block]) -> list[TensorRecord]:
    changed = {each["name"]: each for block in blocks for each in block.records()}
    return [changed.get(each["name"], each) for each in tensors]


def _spare_layers(tensors: Sequence[TensorRecord]) -> set[int]:
    """The first ones stay, for the pattern of their windows, and the last. A kind is a set of matrices' shapes."""
    shapes, sizes = defaultdict(set), Counter[int]()
    for each in tensors:
        if (layer := layer_of(each["name"])) is not None:
            shapes[layer].add((each["name"].split(".", 2)[2], *each["shape"]))
            sizes[layer] += each["bytes"]
    kinds = {layer: frozenset(matrices) for layer, matrices in shapes.items()}
    counts, total, spare = Counter(kinds.values()), sizes.total(), set()
    for layer in sorted(kinds, reverse=True)[1:-1]:
        if total > _LAYER_BYTES and counts[kinds[layer]] > _REPEATS:
            counts[kinds[layer]] -= 1
            total -= sizes[layer]
            spare.add(layer)
    return spare


def _vocabulary_size(tensors: Sequence[TensorRecord]) -> int:
    """0 if it is small, or if the number is another size of the model too."""
    rows = max((each["shape"][0] for each in tensors if _VOCABULARY_ROLES & {*each["roles"]}), default=0)
    is_ambiguous = any(rows in each["shape"] for each in tensors if layer_of(each["name"]) is not None)
    return rows if rows >= _LARGE_VOCABULARY and not is_ambiguous else 0


def _slice_vocabulary(model: ov.Model, rows: int) -> None:
    for node in model.get_ops():
        if node.get_type_name() != "Constant":
            continue
        shape, kind = list(node.shape), node.get_element_type()
        if rows in shape and math.prod(shape[: shape.index(rows)]) == 1:
            replacement = narrowing.first_part(node, [_ROWS if size == rows else size for size in shape])
        elif any(port.get_node().get_type_name() == "Reshape" for port in node.output(0).get_target_inputs()):
            if not kind.is_integral() or len(shape) != 1 or rows not in node.data:
                continue
            replacement = opset.constant(np.where(node.data == rows, _ROWS, node.data))
        else:
            continue
        replacement.set_friendly_name(node.get_friendly_name())
        node.output(0).replace(replacement.output(0))


def _leave_out(model: ov.Model, spare: set[int], matrices: set[str]) -> None:
    """A layer stays if later ones read more of it than its output, as they do a shared cache."""
    outputs = _layer_outputs(model, matrices)
    for layer in sorted(spare & outputs.keys() & {number + 1 for number in outputs}, reverse=True):
        after, before = outputs[layer].output(0), outputs[layer - 1].output(0)
        read = (node.get_friendly_name() for node in _ancestors(model.results, stop=outputs[layer], resume=before))
        if after.partial_shape == before.partial_shape and all(layer_of(name) != layer for name in matrices & {*read}):
            for reader in after.get_target_inputs():
                reader.replace_source_output(before)
    states = {node.get_variable_id() for node in _ancestors(model.results) if node.get_type_name() == "ReadValue"}
    for sink in model.get_sinks():
        if sink.get_variable_id() not in states:
            model.remove_sink(sink)
            model.remove_variable(model.get_variable_by_id(sink.get_variable_id()))


def _layer_outputs(model: ov.Model, matrices: set[str]) -> dict[int, ov.Node]:
    """Of each layer, the last sum of two activations before any matrix of the next."""
    depths: dict[str, int] = {}  # of each activation, the last layer that it has passed; -1 for none
    outputs = {}
    for node in model.get_ordered_ops():
        name, kind = node.get_friendly_name(), node.get_type_name()
        known = [depths[source] for port in node.input_values() if (source := port.get_node().get_name()) in depths]
        if kind == "Parameter" or name in matrices:
            depths[node.get_name()] = -1 if (layer := layer_of(name)) is None else layer
        elif known and kind != "ShapeOf":
            depths[node.get_name()] = max(known)
            if kind == "Add" and len(known) == 2:
                outputs[max(known)] = node
    return outputs


def _ancestors(ends: Iterable[ov.Node], stop: ov.Node | None = None, resume: ov.Output | None = None) -> list[ov.Node]:
    """As they would be if `resume` took the place of `stop`."""
    found, waiting = dict[str, ov.Node](), list(ends)
    while waiting:
        node = waiting.pop()
        if stop and resume and node.get_name() == stop.get_name():
            node = resume.get_node()
        if node.get_name() not in found:
            found[node.get_name()] = node
            waiting += [port.get_node() for port in node.input_values()]
    return list(found.values())
