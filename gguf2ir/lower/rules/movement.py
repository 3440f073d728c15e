"""Ops that move data without computing."""

import openvino.opset13 as opset

from gguf2ir.graph import ops
from gguf2ir.graph.nodes import Node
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
    window = find_window(op.index, source.size)
    if window is None or max(len(window.source_shape), len(window.repeats)) > _MAX_AXES:
        return opset.gather(context.shaped(source, (source.size,)), ints(op.index), ints(len(kept)))
    x = context.shaped(source, window.source_shape)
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


@lower_op.register
def _concat(op: ops.Concat, node: Node, context: Context) -> Value:
    return opset.concat(context.spread(node), axis_of(node, op.axis))
