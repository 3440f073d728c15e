"""The ops that only image encoders have, and the driver for a graph whose inputs its caller supplies."""

from collections.abc import Mapping

import openvino.opset13 as opset
from openvino.utils.node_factory import NodeFactory

from gguf2ir.graph import ops
from gguf2ir.graph.nodes import Graph, Node
from gguf2ir.lower.context import Context, lower_op
from gguf2ir.lower.lowering import lower_nodes
from gguf2ir.lower.tensors import Value, floats, ints, output_of, repeat_to, reshape, size_along, swap_heads_and_tokens
from gguf2ir.weights import WeightStore

_OPSET = NodeFactory("opset13")


def lower_encoder(graph: Graph, store: WeightStore, inputs: Mapping[str, Value]) -> Value:
    """The output [B, T, ...], from a value for each `Input` [B, T, ...] and for each mask [B, 1, T, T]."""
    context = Context(graph, store, paged_attention=False)
    context.inputs.named = dict(inputs)
    lower_nodes(context)
    return context.values[graph.output]


@lower_op.register
def _patch_attention(op: ops.PatchAttention, node: Node, context: Context) -> Value:
    mask = context.inputs.named[op.mask] if op.mask else floats(0)
    operands = (*map(swap_heads_and_tokens, context.operands(node)), mask, floats(op.scale))
    attended = _OPSET.create("ScaledDotProductAttention", list(map(output_of, operands)), {"causal": False})
    return swap_heads_and_tokens(attended)


@lower_op.register
def _regroup(op: ops.Regroup, node: Node, context: Context) -> Value:
    [x] = context.operands(node)
    return reshape(x if op.picked is None else opset.gather(x, ints(op.picked), ints(1)), (0, -1, *node.shape))


@lower_op.register
def _append_tokens(op: ops.AppendTokens, node: Node, context: Context) -> Value:
    [x] = context.operands(node)
    return opset.concat([x, repeat_to(floats(op.values, 3), opset.concat([size_along(x, 0), ints([1, 1])], 0))], 1)


@lower_op.register
def _token_constants(op: ops.TokenConstants, node: Node, context: Context) -> Value:
    return floats(op.values[None])
