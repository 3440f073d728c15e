"""Ops that choose by index, and pooling, which chooses among tokens."""

import openvino as ov
import openvino.opset13 as opset

from gguf2ir.graph import ops
from gguf2ir.graph.nodes import Node
from gguf2ir.lower.context import Context, axis_of, leading, lower_op
from gguf2ir.lower.inputs import Inputs
from gguf2ir.lower.tensors import Value, cut, ints, pick, repeat_to, unsqueeze
from gguf2ir.results import Pooling


@lower_op.register
def _top_k(op: ops.TopK, node: Node, context: Context) -> Value:
    return opset.topk(*context.operands(node), ints(node.shape[-1]), axis_of(node, -1), "max", "value", "i32").output(1)


@lower_op.register
def _take(op: ops.Take, node: Node, context: Context) -> Value:
    data, ids = node.inputs
    if not data.per_token and len(ids.shape) == 1:
        return opset.gather(*context.operands(node), ints(0))
    axis = axis_of(node, len(ids.shape) - 1)
    table, chosen = context.spread(node)
    if node.shape == ids.shape:
        return opset.gather_elements(table, chosen, axis)
    return pick(table, unsqueeze(chosen, -1), axis)


@lower_op.register
def _put(op: ops.Put, node: Node, context: Context) -> Value:
    data, ids, updates = context.spread(node)
    places = repeat_to(unsqueeze(ids, -1), ints(leading(node, 1) + node.inputs[2].shape))
    return opset.scatter_elements_update(data, places, updates, ints(axis_of(node, 0)))


@lower_op.register
def _pool(op: ops.Pool, node: Node, context: Context) -> Value:
    return pooled(context.shaped(node.inputs[0], (node.size,)), op.kind, context.inputs)


def pooled(x: Value, kind: Pooling, inputs: Inputs) -> Value:
    """[B, T, n] -> [B, 1, n]: a weighted sum of the tokens, so that padding may lie on either side."""
    chosen = inputs.attention_mask
    if kind != "MEAN":
        wanted = ints([[1]]) if kind == "CLS" else cut(inputs.tokens_so_far, 1, -1)
        chosen = opset.select(opset.equal(inputs.tokens_so_far, wanted), chosen, ints([[0]]))
    weights = opset.convert(unsqueeze(chosen, 1), ov.Type.f32)
    weights = opset.divide(weights, opset.reduce_sum(weights, ints([2]), keep_dims=True))
    return opset.matmul(weights, x, False, False)
