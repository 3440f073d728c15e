"""Leaves, and ops that move data without computing."""

import math
from dataclasses import dataclass
from functools import reduce

import numpy as np
import openvino as ov
import openvino.opset13 as opset

from gguf2ir.graph import ops
from gguf2ir.graph.nodes import Node, Shape
from gguf2ir.lower.context import Context, axis_of, leading, lower_op
from gguf2ir.lower.rules.matrices import as_embeddings
from gguf2ir.lower.tensors import Value, cut, floats, ints, repeat_to, reshape, transpose
from gguf2ir.weights import Quirk

_MAX_AXES = 4  # With batch and tokens, the six that every plugin takes.


@lower_op.register
def _input(op: ops.Input, node: Node, context: Context) -> Value:
    value = context.inputs.named[op.name]
    if op.name == "inputs_embeds":
        if context.has(Quirk.NPU_PADS_WITH_ZEROS):
            value = opset.add(value, context.inputs.one_for_padding)
        return as_embeddings(value, node, context)
    return opset.convert(value, ov.Type.i32) if node.integer else value


@lower_op.register
def _image_features(op: ops.ImageFeatures, node: Node, context: Context) -> Value:
    """The NPU pipeline knows this scatter of a sum, and would silently drop the features of any other form."""
    inputs = context.inputs
    features = context.once(ops.ImageFeatures, lambda: inputs.add_image_features(op.count, node.size))
    zeros = context.once(_image_features, lambda: opset.multiply(inputs.new_tokens, floats(0, rank=3)))
    rows = opset.add(opset.gather_nd(zeros, inputs.image_places), opset.gather(features, ints(op.number), ints(0)))
    return opset.scatter_nd_update(zeros, inputs.image_places, rows)


@lower_op.register
def _replace_ids(op: ops.ReplaceIds, node: Node, context: Context) -> Value:
    [ids] = context.operands(node)
    size, by, *listed = (np.full((1, 1), number, np.int32) for number in (op.size, op.by, *op.ids))
    is_replaced = reduce(opset.logical_or, [opset.equal(ids, each) for each in listed], opset.greater_equal(ids, size))
    return opset.select(is_replaced, by, ids)


@lower_op.register
def _positions(op: ops.Positions, node: Node, context: Context) -> Value:
    positions = context.inputs.positions
    if op.offset:
        positions = opset.add(positions, ints([[op.offset]]))
    if op.remainder:
        whole = opset.multiply(opset.divide(positions, ints([[op.period]])), ints([[op.period]]))
        positions = opset.subtract(positions, whole)
    elif op.period > 1:
        positions = opset.divide(positions, ints([[op.period]]))
    return opset.convert(positions, ov.Type.i32)


@lower_op.register
def _constant(op: ops.Constant, node: Node, context: Context) -> Value:
    return ov.op.Constant(np.array(op.values, order="C"))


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
    pieces = context.spread(node)
    has_one_row = any(isinstance(x.op, ops.Rearrange) and x.shape[0] == 1 for x in node.inputs)
    joins_rows = node.per_token and op.axis == 0 and len(node.shape) > 1
    if joins_rows and has_one_row and context.has(Quirk.NPU_TAKES_ROW_FOR_PADDING):
        return reshape(opset.concat([reshape(x, (0, 0, -1)) for x in pieces], 2), (0, 0, *node.shape))
    return opset.concat(pieces, axis_of(node, op.axis))


@dataclass(frozen=True)
class Window:
    """A table of indices as a reshape, a slice, a transposition and a repetition, in that order."""

    source_shape: Shape
    spans: tuple[range, ...]
    order: tuple[int, ...]
    unrepeated_shape: Shape  # after the transposition, with an axis of size 1 for each repetition
    repeats: Shape


def find_window(index: np.ndarray, source_size: int) -> Window | None:
    """The window whose elements, in order, are those of the source at `index`, if there is one."""
    runs = _runs(index.ravel())
    if runs is None:
        return None
    strides = sorted({stride for _, stride in runs if stride} | {1}, reverse=True)
    outer = [source_size, *strides[:-1]]
    sizes = {stride: size for size, stride in runs if stride}
    if len(sizes) < sum(stride != 0 for _, stride in runs):
        return None
    if any(stride < 0 or whole % stride for whole, stride in zip(outer, strides, strict=True)):
        return None
    shape = tuple(whole // stride for whole, stride in zip(outer, strides, strict=True))
    starts = map(int, np.unravel_index(index.flat[0], shape))
    spans = tuple(range(start, start + sizes.get(stride, 1)) for start, stride in zip(starts, strides, strict=True))
    if any(span.stop > size for span, size in zip(spans, shape, strict=True)):
        return None
    order = [strides.index(stride) for _, stride in runs if stride]
    return Window(
        shape,
        spans,
        order=(*order, *(axis for axis in range(len(shape)) if axis not in order)),
        unrepeated_shape=tuple(size if stride else 1 for size, stride in runs),
        repeats=tuple(1 if stride else size for size, stride in runs) or (1,),
    )


def _runs(index: np.ndarray) -> list[tuple[int, int]] | None:
    """The sizes and strides, outermost first, of the fewest nested loops that count out `index`."""
    runs: list[tuple[int, int]] = []
    while len(index) > 1:
        steps = np.diff(index)
        breaks = np.flatnonzero(steps != steps[0])
        size = int(breaks[0]) + 1 if len(breaks) else len(index)
        if len(index) % size or (np.diff(index.reshape(-1, size)) != steps[0]).any():
            return None
        runs.insert(0, (size, int(steps[0])))
        index = index[::size]
    return runs
