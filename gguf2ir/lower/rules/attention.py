"""Attention and its cache, in the chain of ops that the plugins fuse and that PagedAttention replaces."""

import numpy as np
import openvino.opset13 as opset
from openvino.utils.node_factory import NodeFactory

from gguf2ir.graph import ops
from gguf2ir.graph.nodes import Node
from gguf2ir.lower import chunks, spelled
from gguf2ir.lower.context import Context, StateKind, lower_op
from gguf2ir.lower.masks import distances
from gguf2ir.lower.npu.routing import routed_blocks, unlike_queries
from gguf2ir.lower.tensors import (
    FLOAT_MAX,
    Value,
    cut,
    floats,
    ints,
    output_of,
    pick,
    repeat_to,
    reshape,
    static_size,
    swap_heads_and_tokens,
    transpose,
)
from gguf2ir.weights import Quirk

_OPSET = NodeFactory("opset13")


@lower_op.register
def _key_values(op: ops.KeyValues, node: Node, context: Context) -> tuple[Value, Value]:
    keys, values = context.operands(node)
    if chunk := _marked_chunk(node, context):
        keys = chunks.marked(keys, node.shape[0], chunk, context.inputs, are_keys=True)
    if context.has(Quirk.NPU_MERGES_EQUAL_TRANSPOSES) and _are_one_tensor(*node.inputs):
        values = opset.multiply(values, floats(1, rank=4))
    # The NPU pipeline rewrites this very Transpose of the values, in every layer, so it must not cancel.
    keys, values = swap_heads_and_tokens(keys), transpose(values, (0, 2, 1, 3))
    if not context.inputs.stateful:
        return keys, values
    if routed_blocks(context) or (context.for_npu_pipeline and node in context.npu_layers.keys_like_queries):
        keys = unlike_queries(keys)
    if _is_lone_and_unfused(node, context) and context.has(Quirk.CPU_KEEPS_LONE_CACHE):
        size = max(source.shape[-1] for source in node.inputs)
        return _append_padded("key", keys, size, context), _append_padded("value", values, size, context)
    return _append("key", keys, context), _append("value", values, context)


def _is_lone_and_unfused(cache: Node, context: Context) -> bool:
    """States of one shape share their first value."""
    if not (_needs_f32_scores(cache, context) or _first_reader(cache, context).softcap):
        return False
    shapes = [x.shape for node in context.nodes if isinstance(node.op, ops.KeyValues) for x in node.inputs]
    return any(shapes.count(x.shape) == 1 for x in cache.inputs)


def _first_reader(cache: Node, context: Context) -> ops.Attention:
    return next(node.op for node in context.nodes if isinstance(node.op, ops.Attention) and node.inputs[1] is cache)


def _marked_chunk(cache: Node, context: Context) -> int | None:
    """The length of a chunk, if this cache's attention is chunked and is written as a window."""
    return _first_reader(cache, context).mask.chunk if context.suits_paged_attention else None


def _are_one_tensor(keys: Node, values: Node) -> bool:
    return keys is values or (keys.op == values.op == ops.Reshape() and keys.inputs == values.inputs)


def _append(kind: StateKind, new: Value, context: Context) -> Value:
    past, store = context.state(kind, (static_size(new, 1), 0, static_size(new, 3)))
    present = opset.concat([past, new], -2)
    store(present)
    return present


def _append_padded(kind: StateKind, new: Value, size: int, context: Context) -> Value:
    own = static_size(new, 3)
    padded = opset.pad(new, ints([0, 0, 0, 0]), ints([0, 0, 0, size - own]), "constant")
    return cut(_append(kind, padded, context), 3, 0, own)


@lower_op.register
def _distance_bias(op: ops.DistanceBias, node: Node, context: Context) -> Value:
    entries = opset.clamp(context.once(distances, lambda: distances(context.inputs)), 0, node.shape[1] - 1)
    return pick(swap_heads_and_tokens(*context.operands(node)), entries, 3)


@lower_op.register
def _attention(op: ops.Attention, node: Node, context: Context) -> Value:
    queries, cached, *extras = context.operands(node)
    heads = node.shape[0]
    if chunk := _marked_chunk(node.inputs[1], context):
        queries, op = chunks.marked(queries, heads, chunk, context.inputs, are_keys=False), chunks.as_window(op)
    queries = swap_heads_and_tokens(queries)
    mask = context.mask(op)
    match node.inputs[2].op if extras else None:
        case ops.DistanceBias():
            mask = opset.add(mask, extras.pop(0))
        case ops.DroppedKeys():
            mask = opset.minimum(mask, extras.pop(0))
        case ops.CompressedKeys():
            compressed, their_mask = extras.pop(0)
            cached, mask = [opset.concat([x, compressed], 2) for x in cached], opset.concat([mask, their_mask], 3)
    sinks = [reshape(sink, (1, heads, 1, 1)) for sink in extras]
    if _needs_f32_scores(node.inputs[1], context):
        name, (keys, values) = f"scores.{context.nodes.index(node)}", cached
        return swap_heads_and_tokens(spelled.with_f32_scores(op, name, queries, keys, values, mask, *sinks))
    keys, values = _for_each_head(cached, node, context)
    if op.softcap:
        return swap_heads_and_tokens(spelled.plainly(op, queries, keys, values, mask, *sinks))
    scale = floats(1 if context.query_scale(node.inputs[0]) else op.scale)
    operands = [output_of(value) for value in (queries, keys, values, mask, scale, *sinks)]
    attended = _OPSET.create("ScaledDotProductAttention", operands, {"causal": False})
    if sinks and context.has(Quirk.GPU_FAILS_ON_STATEFUL_SINKS):  # It fails as it fuses the Transpose below.
        attended = opset.clamp(attended, -FLOAT_MAX, FLOAT_MAX)
    attended = swap_heads_and_tokens(attended)
    may_be_mistaken = context.inputs.stateful and node not in context.npu_layers.chunked_attention
    if may_be_mistaken and context.has(Quirk.NPU_MISTAKES_ATTENTION):
        # The NPU pipeline does not recognise an attention that ends in this product, which the other plugins remove.
        return opset.multiply(attended, floats(1, rank=4))
    return attended


def _needs_f32_scores(cache: Node, context: Context) -> bool:
    is_wide = cache.inputs[0].shape[-1] > 512
    return is_wide and context.has(Quirk.GPU_SUMS_WIDE_KEYS_IN_F16) and not context.suits_paged_attention


def _for_each_head(cached: tuple[Value, Value], attention: Node, context: Context) -> list[Value]:
    cache, heads = attention.inputs[1], attention.shape[0]
    if context.readers[cache] > 1 and context.has(Quirk.NPU_CONFUSES_BORROWERS):
        return [_for_each_reader(x, heads, context) for x in cached]
    # Spelling one constant in three ways sets apart the layers that keep, lend and borrow a cache.
    if context.readers[cache] > 1 and context.has(Quirk.NPU_CONFUSES_SHARED_CACHES):
        is_lender = context.once(cache, lambda: attention) is attention
        axis = np.array(2 if is_lender else [2], np.int32)
    elif cache.shape[0] < heads:
        axis = np.array(2, np.int64)
    else:
        return list(cached)
    if context.has(Quirk.GPU_MISREADS_BROADCAST_CACHE) and not _fuses_on_gpu(attention):
        cached = _copied(cached[0]), _copied(cached[1])
    repeats = (1, 1, heads // cache.shape[0], 1, 1)
    return [
        reshape(repeat_to(opset.unsqueeze(x, axis), ints(repeats)), (0, heads, -1, static_size(x, 3))) for x in cached
    ]


def _for_each_reader(cached: Value, heads: int, context: Context) -> Value:
    """The NPU pipeline merges these chains for a step, and copies them whole for a prefill.

    Their first and last op are unlike those of a cache with one reader, or they would be put in one part with those.
    """
    repeats = ints((1, 1, heads // static_size(cached, 1), 1, 1))
    sizes = opset.concat([context.inputs.batch_size, ints([heads]), ints([-1]), ints([static_size(cached, 3)])], 0)
    return opset.reshape(repeat_to(opset.unsqueeze(cached, np.int32(2)), repeats), sizes, special_zero=False)


def _fuses_on_gpu(attention: Node) -> bool:
    """Without PagedAttention, and on a GPU that has no matrix engine."""
    assert isinstance(attention.op, ops.Attention)
    _, cache, *extras = attention.inputs
    has_sinks = any(not isinstance(extra.op, ops.DistanceBias | ops.DroppedKeys) for extra in extras)
    return not attention.op.softcap and not has_sinks and all(64 <= x.shape[1] <= 512 for x in cache.inputs)


def _copied(cached: Value) -> Value:
    """Two slices that cut nothing off, which is the one copy that PagedAttention's pattern allows here."""
    for end in (2**30, 2**30 - 1):
        cached = opset.strided_slice(cached, ints([0, 0, 0]), ints([0, 0, end]), ints([1, 1, 1]), [1, 1, 1], [1, 1, 0])
    return cached
