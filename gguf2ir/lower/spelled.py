"""Attention in plain ops, where ScaledDotProductAttention will not do. All tensors are [B, heads, tokens, size]."""

import openvino.opset13 as opset

from gguf2ir.graph import ops
from gguf2ir.lower.tensors import Value, cut, floats, ints, repeat_to, size_along, static_size
from gguf2ir.weights import in_f32


def plainly(
    op: ops.Attention, queries: Value, keys: Value, values: Value, mask: Value, sinks: Value | None = None
) -> Value:
    scores = opset.matmul(_scaled(op, queries), keys, False, True)
    return opset.matmul(_weights(op, scores, mask, sinks), values, False, False)


def with_f32_scores(
    op: ops.Attention, name: str, queries: Value, keys: Value, values: Value, mask: Value, sinks: Value | None = None
) -> Value:
    """The heads that share keys become rows of one product, so that no cache is repeated, and widened, for each."""
    heads = static_size(queries, 1)

    def grouped(x: Value) -> Value:
        sizes = opset.concat([ints([0, static_size(keys, 1), -1]), size_along(x, 3)], 0)
        return opset.reshape(x, sizes, special_zero=True)

    def by_head(x: Value) -> Value:
        return opset.reshape(x, opset.concat([ints([0, heads, -1]), size_along(x, 3)], 0), special_zero=True)

    scores = opset.matmul(grouped(_scaled(op, queries)), keys, False, True)
    scores.set_friendly_name(in_f32(name))
    return by_head(opset.matmul(grouped(_weights(op, by_head(scores), mask, sinks)), values, False, False))


def _scaled(op: ops.Attention, queries: Value) -> Value:
    return opset.multiply(queries, floats(op.scale / (op.softcap or 1), rank=4))


def _weights(op: ops.Attention, scores: Value, mask: Value, sinks: Value | None = None) -> Value:
    if op.softcap:
        scores = opset.multiply(opset.tanh(scores), floats(op.softcap, rank=4))
    scores = opset.add(scores, mask)
    if sinks is None:
        return opset.softmax(scores, 3)
    scores = opset.concat([repeat_to(sinks, opset.shape_of(cut(scores, 3, 0, 1))), scores], 3)
    return cut(opset.softmax(scores, 3), 3, 1)
