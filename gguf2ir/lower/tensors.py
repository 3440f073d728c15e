"""Shorthands for OpenVINO's constants and shape ops."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import openvino as ov
import openvino.opset13 as opset
from numpy.typing import ArrayLike
from openvino.passes import ConstantFolding, Manager

Value = Any  # an `ov.Output`, or an `ov.Node` that has one output
END = np.iinfo(np.int64).max
FLOAT_MAX = float(np.finfo(np.float32).max)
_HEADS_AND_TOKENS = [0, 2, 1, 3]


def output_of(value: Value) -> ov.Output:
    return value.output(0) if isinstance(value, ov.Node) else value


def rank_of(value: Value) -> int:
    return len(output_of(value).get_partial_shape())


def static_size(value: Value, axis: int) -> int:
    return int(output_of(value).get_partial_shape()[axis].get_length())


def ints(values: ArrayLike) -> Value:
    return ov.op.Constant(np.array(values, np.int64))


def floats(values: ArrayLike, rank: int = 0) -> Value:
    return ov.op.Constant(np.array(values, np.float32, ndmin=rank))


def reshape(value: Value, sizes: Sequence[int]) -> Value:
    """A size of 0 keeps the one that is there. A constant stays a constant."""
    if isinstance(value, ov.op.Constant):
        return ov.op.Constant(value.data.reshape(sizes))
    return opset.reshape(value, ints(sizes), special_zero=True)


def transpose(value: Value, order: Sequence[int]) -> Value:
    return opset.transpose(value, ints(order))


def unsqueeze(value: Value, axis: int | Sequence[int]) -> Value:
    return opset.unsqueeze(value, ints(axis))


def cut(value: Value, axis: int, start: int | Value, stop: int | Value = END, step: int = 1) -> Value:
    first, end = (ints([bound]) if isinstance(bound, int) else bound for bound in (start, stop))
    return opset.slice(value, first, end, ints([step]), ints([axis]))


def size_along(value: Value, *axes: int) -> Value:
    return opset.gather(opset.shape_of(value), ints(axes), ints(0))


def repeat_to(value: Value, sizes: Value) -> Value:
    """Broadcast; a size of 1 keeps the one that is there."""
    return opset.broadcast(value, sizes, broadcast_spec="BIDIRECTIONAL")


def pick(data: Value, ids: Value, axis: int) -> Value:
    """Gather along `axis`, with `ids` of the data's rank whose axes of size 1 stand for all.

    Gather's own `batch_dims` would do, but the CPU plugin reads out of bounds with it when shapes are static.
    """
    sizes = [
        1 if number == axis or size.is_dynamic else size.get_length()
        for number, size in enumerate(output_of(data).get_partial_shape())
    ]
    return opset.gather_elements(data, repeat_to(ids, ints(sizes)), axis)


def swap_heads_and_tokens(value: Value) -> Value:
    """Between [B, T, H, S] and [B, H, T, S]. Two swaps cancel, since the plugins' patterns allow nothing between."""
    node = output_of(value).get_node()
    if node.get_type_name() == "Transpose" and node.input_value(1).get_node().data.tolist() == _HEADS_AND_TOKENS:
        return node.input_value(0)
    return transpose(value, _HEADS_AND_TOKENS)


def folded(value: Value) -> Value:
    """The constant that a subgraph of constants comes to."""
    model = ov.Model([output_of(value)], [])
    manager = Manager()
    manager.register_pass(ConstantFolding())
    manager.run_passes(model)
    return model.get_result().input_value(0).get_node()
