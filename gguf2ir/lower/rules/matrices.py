"""Matrix products, rows chosen by index, and pooling. The weight store supplies each matrix, compressed."""

import math

import openvino as ov
import openvino.opset13 as opset

from gguf2ir.graph import ops
from gguf2ir.graph.nodes import Node
from gguf2ir.lower.context import Context, axis_of, leading, lower_op
from gguf2ir.lower.inputs import Inputs
from gguf2ir.lower.npu.masks import one_after
from gguf2ir.lower.npu.parts import zeros_from_tiny_parts
from gguf2ir.lower.npu.wiring import unchanged
from gguf2ir.lower.tensors import (
    Value,
    cut,
    ints,
    output_of,
    pick,
    rank_of,
    repeat_to,
    reshape,
    size_along,
    transpose,
    unsqueeze,
)
from gguf2ir.results import Pooling
from gguf2ir.weights import Quirk, Role, in_f32


@lower_op.register
def _lookup(op: ops.Lookup, node: Node, context: Context) -> Value:
    [ids] = context.operands(node)
    is_converted = output_of(ids).get_node().get_type_name() == "Convert"
    if is_converted and context.has(Quirk.NPU_CONFUSES_BORROWERS) and context.npu_layers.share_caches:
        # Such a model's second table may begin a part. The pipeline then looks its rows up itself, by 64-bit ids only.
        source = output_of(ids).get_node().input_value(0)
        ids = source if source.get_element_type() == ov.Type.i64 else ids
    on_device = context.has(Quirk.NPU_HOSTS_ONE_TABLE) and node in context.npu_layers.lookups_on_the_device
    rows = context.store.lookup(ids, context.names.matrix(op.matrix, Role.embedding), on_device=on_device)
    return as_embeddings(rows, node, context)


def as_embeddings(rows: Value, node: Node, context: Context) -> Value:
    """The same values, tied to whatever must be computed before the first layer."""
    layers = context.npu_layers
    if layers.attention and context.once(as_embeddings, lambda: node) is node:
        if context.has(Quirk.NPU_MOVES_MASK_ADDITION):
            masks = {(each.mask, each.slopes): context.mask(each) for each in layers.attention.values()}
            rows = opset.multiply(rows, one_after(list(masks.values()), context.inputs))
        if layers.are_few and context.has(Quirk.NPU_CUTS_SHALLOW_MODELS):
            rows = opset.add(rows, zeros_from_tiny_parts(context.inputs.positions))
    if context.inputs.stateful and not context.suits_paged_attention:
        return _tied_to_mask(rows, context)
    return rows


def _tied_to_mask(x: Value, context: Context) -> Value:
    """Times a one that comes from the mask. PagedAttention has no mask, so it fails to load and GenAI falls back."""
    one = opset.reduce_max(context.inputs.attention_mask, ints((0, 1)), keep_dims=False)
    return opset.multiply(x, reshape(opset.convert(one, ov.Type.f32), (1,) * rank_of(x)))


@lower_op.register
def _linear(op: ops.Linear, node: Node, context: Context) -> Value:
    names, x = context.names, output_of(*context.operands(node))
    if node is names.head:
        return context.store.linear(x, names.matrix(op.matrix, Role.head), "lm_head")
    if node.inputs[0].op == ops.Input(ops.HIDDEN_STATES):  # GenAI moves this MatMul, so like a head it must be one.
        return context.store.linear(x, names.matrix(op.matrix, Role.head), names.product(op.matrix.tensor))
    name = names.product(op.matrix.tensor)
    if context.has(Quirk.NPU_CONFUSES_BORROWERS) and node in context.npu_layers.lone_projections:
        x = output_of(unchanged(x))  # It keeps the product out of the part that ends the norm.
    if context.has(Quirk.GPU_SUMS_PRODUCTS_IN_F16) and context.once(_weighs_layers, lambda: _weighs_layers(context)):
        name = in_f32(name)
    return context.store.linear(x, names.matrix(op.matrix), name)


def _weighs_layers(context: Context) -> bool:
    """Whether a softmax of sums over whole states weighs those states. It magnifies their errors tenfold."""
    scores = (node.inputs[0] for node in context.nodes if isinstance(node.op, ops.Softmax))
    return any(isinstance(x.op, ops.Concat) and all(isinstance(y.op, ops.Reduce) for y in x.inputs) for x in scores)


@lower_op.register
def _head_linear(op: ops.HeadLinear, node: Node, context: Context) -> Value:
    [x] = context.operands(node)
    by_head = transpose(reshape(x, (-1, *node.inputs[0].shape)), (1, 0, 2))
    product = opset.matmul(by_head, context.store.stack(context.names.matrix(op.stack)), False, True)
    product.set_friendly_name(context.names.product(op.stack.tensor))
    return into_tokens(transpose(product, (1, 0, 2)), node, x)


@lower_op.register
def _product(op: ops.MatMul, node: Node, context: Context) -> Value:
    x, matrix = node.inputs
    is_vector = not matrix.per_token and matrix.size == matrix.shape[-1]
    if is_vector and x.per_token and len(x.shape) > 1 and context.has(Quirk.GPU_FORGETS_ONE_ROW_PRODUCT):
        products = opset.multiply(*(context.aligned(source, x) for source in node.inputs))
        return reshape(opset.reduce_sum(products, ints([-1]), keep_dims=True), (0, 0, *node.shape))
    is_one_matrix = x.per_token and not matrix.per_token and matrix.size == math.prod(matrix.shape[-2:])
    if is_one_matrix and context.has(Quirk.GPU_MISCOMPUTES_HIGH_RANKS):
        rows = reshape(context.values[x], (0, -1, x.shape[-1]))
        product = opset.matmul(rows, context.shaped(matrix, matrix.shape[-2:]), False, True)
        return reshape(product, (0, -1, *node.shape))
    weighs_rows = matrix.per_token and not x.per_token and x.size == math.prod(x.shape[-2:]) and len(node.shape) == 2
    if weighs_rows and context.has(Quirk.NPU_UNROLLS_STACKS):
        rows = reshape(context.values[matrix], (0, -1, matrix.shape[-1]))
        product = opset.matmul(rows, context.shaped(x, x.shape[-2:]), False, True)
        return transpose(reshape(product, (0, -1, *reversed(node.shape))), (0, 1, 3, 2))
    is_stack = x.per_token and not matrix.per_token and len(x.shape) == 3 and x.shape[:1] == matrix.shape[:-2]
    if is_stack and context.has(Quirk.NPU_UNROLLS_STACKS):
        (count, rows, width), value = x.shape, context.values[x]
        by_matrix = reshape(transpose(reshape(value, (-1, *x.shape)), (1, 0, 2, 3)), (count, -1, width))
        product = reshape(
            opset.matmul(by_matrix, context.values[matrix], False, True), (count, -1, rows, node.shape[-1])
        )
        return into_tokens(transpose(product, (1, 0, 2, 3)), node, value)
    return opset.matmul(*(context.aligned(source, node) for source in node.inputs), False, True)


def into_tokens(rows: Value, node: Node, like: Value) -> Value:
    """The node's value, from a tensor whose first axis joins the batch and token axes of `like`."""
    return opset.reshape(rows, opset.concat([size_along(like, 0, 1), ints(node.shape)], 0), special_zero=False)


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
    weights = opset.convert(unsqueeze(chosen, 2), ov.Type.f32)
    weights = opset.divide(weights, opset.reduce_sum(weights, ints([1]), keep_dims=True))
    # Not a MatMul: what follows the last of those stays in f32 on a CPU that computes in bf16.
    return opset.reduce_sum(opset.multiply(weights, x), ints([1]), keep_dims=True)
