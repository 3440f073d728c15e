"""Convolutions and recurrences. All ignore padding, and those that PagedAttention runs are spelled as it expects."""

from functools import partial

import openvino as ov
import openvino.opset13 as opset

from gguf2ir.graph import ops
from gguf2ir.graph.nodes import Node
from gguf2ir.lower.backends import has_many_decays
from gguf2ir.lower.context import Context, lower_op
from gguf2ir.lower.loops import scan
from gguf2ir.lower.npu import channel_decays, scans
from gguf2ir.lower.tensors import (
    FLOAT_MAX,
    Value,
    cut,
    floats,
    ints,
    pick,
    rank_of,
    reshape,
    size_along,
    transpose,
    unsqueeze,
)
from gguf2ir.weights import Quirk

_HEADS_FIRST = (0, 2, 1, 3)


@lower_op.register
def _convolution(op: ops.CausalConv, node: Node, context: Context) -> Value:
    x, kernel = context.operands(node)
    channels, width = node.inputs[1].shape
    past, store = context.state("conv", (channels, width))
    if context.has(Quirk.NPU_PADS_LAST_CHUNK):
        history = opset.concat([past, transpose(x, (0, 2, 1))], -1)
        places = context.once((op, width), lambda: _places_without_gap(width, context))
        history = pick(history, unsqueeze(places, 1), 2)
    else:
        history = opset.concat([past, transpose(_without_padding(x, context), (0, 2, 1))], -1)
    store(cut(history, 2, -width))
    filtered = opset.group_convolution(history, reshape(kernel, (channels, 1, 1, width)), [1], [0], [0], [1])
    return transpose(cut(filtered, 2, 1), (0, 2, 1))


def _places_without_gap(width: int, context: Context) -> Value:
    """[B, width + T]: moves the state up to the first real token."""
    inputs = context.inputs
    count = size_along(inputs.new_tokens, 1)
    real = opset.reduce_sum(inputs.of_new_tokens(inputs.attention_mask), ints([1]), keep_dims=True)
    padding = opset.subtract(unsqueeze(count, 0), real)
    places = unsqueeze(opset.range(ints(0), opset.squeeze(opset.add(count, ints([width])), ints(0)), ints(1), "i64"), 0)
    moved = opset.subtract(places, padding)
    return opset.select(opset.less(moved, ints([[width]])), opset.maximum(moved, ints([[0]])), places)


def _without_padding(x: Value, context: Context) -> Value:
    return opset.multiply(x, context.inputs.padding_gate)


@lower_op.register
def _delta_net(op: ops.DeltaNet, node: Node, context: Context) -> Value:
    heads, size = node.shape
    queries, keys, values = context.operands(node)[:3]
    decay, beta = (_without_padding(context.shaped(x, (x.size,)), context) for x in node.inputs[3:])
    past, store = context.state("ssm", (heads, size, size))
    if has_many_decays(node) and context.has(Quirk.NPU_UNROLLS_LOOPS):
        halves = context.once(channel_decays.Halves, lambda: channel_decays.Halves(context.inputs))
        sequences = [queries, keys, values, reshape(decay, (0, 0, heads, size)), unsqueeze(beta, 3)]
        present, outputs = channel_decays.delta_net(halves, _for_unfused_loop(past, context), *sequences)
    elif has_many_decays(node):
        decay = reshape(decay, (0, 0, heads, size))
        present, outputs = _delta_scan(_for_unfused_loop(past, context), queries, keys, values, decay, beta)
    elif context.has(Quirk.NPU_DELTA_NET_FITS_FEW_TOKENS):
        chunks = context.once((op, heads), lambda: scans.chunks_for_kernel(context.inputs, heads))
        sequences = [chunks.stacked(x) for x in (queries, keys, values, unsqueeze(decay, 3), unsqueeze(beta, 3))]
        present, by_chunk = scan(_delta_chunk, _for_unfused_loop(past, context), sequences, axis=1)
        outputs = chunks.unstacked(by_chunk)
    else:
        present, outputs = _delta_scan(past, queries, keys, values, decay, beta)
    store(present)
    return outputs


def _delta_chunk(state: Value, *slices: Value) -> tuple[Value, Value]:
    queries, keys, values, decay, beta = (opset.squeeze(x, ints(1)) for x in slices)
    state, outputs = _delta_scan(state, queries, keys, values, *(opset.squeeze(x, ints(3)) for x in (decay, beta)))
    return state, unsqueeze(outputs, 1)


def _delta_scan(
    state: Value, queries: Value, keys: Value, values: Value, decay: Value, beta: Value
) -> tuple[Value, Value]:
    """The last state and all outputs. `decay` is [B, T, heads], or [B, T, heads, size] for one a channel."""
    queries, keys, values = (transpose(x, _HEADS_FIRST) for x in (queries, keys, values))
    one_decay_a_head = rank_of(decay) == 3
    decay = transpose(decay, (0, 2, 1) if one_decay_a_head else _HEADS_FIRST)
    head_size = opset.convert(opset.gather(opset.shape_of(queries), ints(3), ints(0)), ov.Type.f32)
    queries = opset.divide(queries, opset.power(head_size, floats(0.5)))
    sequences = (queries, keys, values, decay, transpose(beta, (0, 2, 1)))
    state, outputs = scan(_delta_step, state, sequences, axis=2, buffer_like=values if one_decay_a_head else None)
    return state, transpose(outputs, _HEADS_FIRST)


def _delta_step(state: Value, query: Value, key: Value, value: Value, decay: Value, beta: Value) -> tuple[Value, Value]:
    """The state is [B, heads, key feature, value feature]."""
    query, key, value = (opset.squeeze(x, ints(2)) for x in (query, key, value))
    if len(decay.get_partial_shape()) == 4:
        decay = opset.squeeze(decay, ints(2))
    key = unsqueeze(key, -1)
    state = opset.multiply(state, unsqueeze(opset.exp(decay), -1))
    recalled = opset.reduce_sum(opset.multiply(state, key), ints(-2), keep_dims=False)
    correction = opset.multiply(opset.subtract(value, recalled), beta)
    state = opset.add(state, opset.multiply(key, unsqueeze(correction, -2)))
    return state, opset.reduce_sum(opset.multiply(state, unsqueeze(query, -1)), ints(-2), keep_dims=True)


@lower_op.register
def _selective_scan(op: ops.SelectiveScan, node: Node, context: Context) -> Value:
    x, step, _, *projections = context.spread(node)
    rates = context.values[node.inputs[2]]
    (heads, size), (groups, width) = node.shape, node.inputs[3].shape
    step = _without_padding(step, context)
    write, read = (
        reshape(opset.tile(unsqueeze(by_group, 3), ints((1, 1, 1, heads // groups, 1))), (0, 0, heads, width))
        for by_group in projections
    )
    past, store = context.state("ssm", (heads, size, width))
    if context.has(Quirk.NPU_UNROLLS_LOOPS) and not has_many_decays(node):
        chunks = context.once(scans.Chunks, lambda: scans.Chunks(context.inputs, scans.STATE_SPACE_CHUNK))
        step = unsqueeze(step, -1)
        log_decay = opset.multiply(reshape(rates, (1, 1, heads, 1)), step)
        present, outputs = scans.state_space(chunks, past, log_decay, opset.multiply(x, step), write, read)
    elif context.has(Quirk.NPU_UNROLLS_LOOPS) and groups == size == 1:
        chunks = context.once(channel_decays, lambda: scans.Chunks(context.inputs, channel_decays.STATE_SPACE_CHUNK))
        by_head = (reshape(each, (0, 0, 1, heads)) for each in (step, x))
        by_feature = (reshape(each, (0, 0, width, 1)) for each in projections)
        past = _for_unfused_loop(past, context)
        present, outputs = channel_decays.state_space(chunks, past, rates, *by_head, *by_feature)
        outputs = reshape(outputs, (0, 0, heads, 1))
    else:
        decay = opset.exp(opset.multiply(reshape(rates, (1, 1, heads, -1)), unsqueeze(step, -1)))
        sequences = (unsqueeze(decay, -2), unsqueeze(read, -2), step, write, x)
        present, outputs = scan(_state_space_step, _for_unfused_loop(past, context), sequences, axis=1)
    store(present)
    return outputs


def _state_space_step(
    state: Value, decay: Value, read: Value, step: Value, write: Value, x: Value
) -> tuple[Value, Value]:
    """Each token's update is made here, as all of them at once would take much memory."""
    update = opset.multiply(unsqueeze(opset.multiply(unsqueeze(step, -1), write), -2), unsqueeze(x, -1))
    decay, update, read = (opset.squeeze(each, ints(1)) for each in (decay, update, read))
    state = opset.add(opset.multiply(state, decay), update)
    return state, unsqueeze(opset.reduce_sum(opset.multiply(state, read), ints(-1), keep_dims=False), 1)


@lower_op.register
def _wkv(op: ops.Wkv, node: Node, context: Context) -> Value:
    heads, size = node.shape
    read, key, value, decay, *removal = context.spread(node)
    is_real = unsqueeze(context.inputs.padding_gate, 3)
    decay = opset.add(opset.multiply(decay, is_real), opset.subtract(floats(1, rank=4), is_real))
    value, *removal = (opset.multiply(x, is_real) for x in (value, *removal))
    past, store = context.state("ssm", (heads, size, size))
    sequences = (read, key, value, decay, *removal)
    present, outputs = scan(partial(_wkv_step, op), _for_unfused_loop(past, context), sequences, axis=1)
    store(present)
    return outputs


def _wkv_step(op: ops.Wkv, state: Value, *slices: Value) -> tuple[Value, Value]:
    """The state is [B, heads, value feature, key feature]."""
    read, key, value, decay, *removal = (transpose(x, _HEADS_FIRST) for x in slices)
    following = opset.add(opset.multiply(state, decay), opset.multiply(transpose(value, (0, 1, 3, 2)), key))
    if removal:
        recalled = opset.reduce_sum(opset.multiply(state, removal[0]), ints(-1), keep_dims=True)
        following = opset.add(following, opset.multiply(recalled, removal[1]))
    output = opset.reduce_sum(opset.multiply(state if op.reads_first else following, read), ints(-1), keep_dims=False)
    return following, unsqueeze(output, 1)


def _for_unfused_loop(state: Value, context: Context) -> Value:
    """The same values in a buffer of their own, which a reset does not move, by an op that no plugin removes."""
    return opset.clamp(state, -FLOAT_MAX, FLOAT_MAX) if context.has(Quirk.GPU_LOOP_KEEPS_OLD_STATE) else state
