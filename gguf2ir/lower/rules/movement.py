"""Ops that move data without computing."""

import math

import numpy as np
import openvino.opset13 as opset

from gguf2ir.graph import ops
from gguf2ir.graph.nodes import Node, Shape
from gguf2ir.graph.strides import find_window
from gguf2ir.lower.context import Context, axis_of, leading, lower_op
from gguf2ir.lower.tensors import Value, cut, ints, repeat_to, reshape, transpose

_MAX_AXES = 4  # With batch and tokens, the six that every plugin takes.


@lower_op.register
def _reshape(op: ops.Reshape, node: Node, context: Context) -> Value:
    return context.shaped(node.inputs[0], node.shape)


@lower_op.register
def _rearrange(op: ops.Rearrange, node: Node, context: Context) -> Value:
    [source] = node.inputs
    kept = leading(node, 0)
    x, source_shape, index = _choose_planes(context.values[source], source.shape, op.index, len(kept))
    window = find_window(index, math.prod(source_shape))
    if window is None or max(len(window.source_shape), len(window.repeats)) > _MAX_AXES:
        return opset.gather(reshape(x, (*kept, math.prod(source_shape))), ints(index), ints(len(kept)))
    if source_shape != window.source_shape:
        x = reshape(x, kept + window.source_shape)
    for axis, (span, size) in enumerate(zip(window.spans, window.source_shape, strict=True)):
        if len(span) < size:
            x = cut(x, len(kept) + axis, span.start, span.stop)
    if window.order != tuple(sorted(window.order)):
        x = transpose(x, [*range(len(kept)), *(len(kept) + axis for axis in window.order)])
    shape = tuple(len(window.spans[axis]) for axis in window.order)
    if max(window.repeats) > 1:
        x = repeat_to(reshape(x, kept + window.unrepeated_shape), ints(leading(node, 1) + window.repeats))
        shape = ()
    return x if shape == node.shape != () else reshape(x, kept + node.shape)


def _choose_planes(x: Value, shape: Shape, index: np.ndarray, skipped: int) -> tuple[Value, Shape, np.ndarray]:
    """Gather along each axis on which the index stays in one place, such as a layer's row of a table.

    The NPU pipeline runs like layers as one function. An index may differ between its calls; a slice's bounds may not.
    """
    places, sizes = list(np.unravel_index(index, shape)), list(shape)
    for axis, place in enumerate(places[:-1]):
        if sizes[axis] > 1 and place.min() == place.max():
            x = opset.gather(x, ints([place.min()]), ints(skipped + axis))
            places[axis], sizes[axis] = np.zeros_like(place), 1
    return x, tuple(sizes), np.asarray(np.ravel_multi_index(places, sizes))


@lower_op.register
def _concat(op: ops.Concat, node: Node, context: Context) -> Value:
    return opset.concat(context.spread(node), axis_of(node, op.axis))
