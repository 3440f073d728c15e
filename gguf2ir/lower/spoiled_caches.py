"""Tells when GenAI's scheduler has spoiled a cache. Each function gives an integer that is positive if so.

The prefix cache keeps what a failed step has written, so each fault is remembered by a tiny layer whose own state is
cached with the model's.
"""

import numpy as np
import openvino as ov
import openvino.opset13 as opset

from gguf2ir.graph import ops
from gguf2ir.graph.nodes import Node, Shape
from gguf2ir.lower.context import Context, StateKind, lower_op
from gguf2ir.lower.tensors import (
    Value,
    cut,
    floats,
    ints,
    output_of,
    reshape,
    size_along,
    swap_heads_and_tokens,
    transpose,
    unsqueeze,
)
from gguf2ir.weights.quirks import Quirk

_EXACT_INTEGERS = 128  # in every 16-bit float
_LEAST_HEAD = 16  # for the GPU's kernels
_MARK = 1024  # Its square is more than any context, so one mark still shows in a mean that is scaled by it again.


def has_cut_image(context: Context) -> Value:
    """Whether a step has ended in an image's token. A whole prompt never does, as a token of text closes each image.

    The images of such a step are marked, and an attention layer takes the mean of all marks so far.
    """
    inputs = context.inputs
    is_image, positions = (reshape(x, (-1,)) for x in (inputs.token_types, inputs.given_positions))
    following = opset.concat([cut(positions, 0, 1), ints([-1])], 0)
    is_last = opset.convert(opset.not_equal(following, opset.add(positions, ints([1]))), ov.Type.i64)
    is_cut = opset.reduce_max(opset.multiply(is_image, is_last), ints([0]), keep_dims=True)
    marks = opset.reshape(opset.multiply(is_image, is_cut), size_along(inputs.new_tokens, 0, 1), special_zero=False)
    marks = opset.convert(unsqueeze(marks, (2, 3)), ov.Type.f32)

    def head(factor: float) -> Value:  # The factors differ, or the three heads would be merged.
        return swap_heads_and_tokens(opset.multiply(marks, floats(factor * np.eye(1, _LEAST_HEAD), rank=4)))

    keys, values = _cached("key", head(2), context), _cached("value", head(_MARK), context)
    mask = context.mask(ops.Attention(1, ops.Mask()))
    mean = opset.scaled_dot_product_attention(head(3), keys, values, mask, floats(1))
    largest = opset.reduce_max(mean, ints([0, 1, 2, 3]))
    return opset.convert(opset.floor(opset.multiply(largest, floats(_MARK))), ov.Type.i64)


def _cached(kind: StateKind, new: Value, context: Context) -> Value:
    past, store = context.state(kind, (1, 0, _LEAST_HEAD))
    present = opset.concat([past, new], -2)
    store(present)
    return present


def has_repeated_token(context: Context) -> Value:
    """When its cache holds a whole prompt, GenAI runs the last token again, on states that have already taken it in.

    A convolution remembers the last position, and a delta net that one came twice.
    """
    inputs, period = context.inputs, ints([[[_EXACT_INTEGERS]]])
    has_rows = inputs.position_rows is not None
    rows = transpose(inputs.position_rows, (1, 2, 0)) if has_rows else unsqueeze(inputs.positions, 2)
    remainder = opset.subtract(rows, opset.multiply(opset.divide(rows, period), period))
    marks = opset.add(opset.convert(remainder, ov.Type.f32), floats(1, rank=3))  # A new state holds zeros.
    count = 3 if has_rows else 1
    previous = _layer(ops.CausalConv(), (count,), [marks, floats([[0, 0, 1, 0]] * count)], context)
    differences = opset.reduce_sum(opset.absolute(opset.subtract(marks, previous)), ints([2]), keep_dims=True)
    is_repeated = opset.relu(opset.subtract(floats(1, rank=3), differences))

    zero = opset.multiply(is_repeated, floats(0, rank=3))
    unit = opset.add(unsqueeze(zero, 3), floats(np.eye(1, _LEAST_HEAD), rank=4))
    was_repeated = _layer(ops.DeltaNet(), (1, _LEAST_HEAD), [unit, unit, unit, zero, is_repeated], context)
    if context.has(Quirk.GPU_FAILS_ON_SIZE_FROM_STATE):  # It keeps such a state in f32, but looks past no ShapeOf.
        largest = opset.reduce_max(was_repeated, ints([1, 2, 3]))
        return opset.squeeze(size_along(opset.non_zero(largest), 1), ints(0))
    return opset.convert(opset.ceiling(opset.reduce_max(was_repeated, ints([0, 1, 2, 3]))), ov.Type.i64)


def _layer(op: ops.Op, shape: Shape, operands: list[Value], context: Context) -> Value:
    """An op's lowering, on values that are no part of the graph."""
    nodes = []
    for value in operands:
        sizes = tuple(output_of(value).get_partial_shape().get_max_shape())
        per_token = not isinstance(value, ov.op.Constant)
        nodes.append(Node(ops.Op(), (), sizes[2 * per_token :], per_token))
        context.values[nodes[-1]] = value
    return lower_op(op, Node(op, tuple(nodes), shape, per_token=True), context)
