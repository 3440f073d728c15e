"""Compressed caches and sparse attention.

GenAI cuts every cache back by a number of tokens, so a state cannot have one row for several. The tokens' own rows are
kept, and every step computes all blocks from them. A node with a value for each of M blocks is [B, M, ...], and a
token's scores for them are [B, T, M].
"""

import openvino.opset13 as opset

from gguf2ir.graph import ops
from gguf2ir.graph.nodes import Node
from gguf2ir.lower.context import Context, lower_op
from gguf2ir.lower.masks import HIDDEN
from gguf2ir.lower.tensors import Value, cut, floats, ints, reshape, unsqueeze


@lower_op.register
def _blocks(op: ops.Blocks, node: Node, context: Context) -> Value:
    [x], layout, size = context.operands(node), context.blocks(op.period), node.shape[1]
    past, store = context.state("key", (1, 0, size))
    store(present := opset.concat([past, unsqueeze(x, 1)], -2))
    positions = layout.member_positions(op.length)
    slots = context.once((op.period, op.length), lambda: layout.slots_of(reshape(positions, (1, -1))))
    members = reshape(opset.gather(present, slots, ints(2), batch_dims=1), (0, -1, op.length, size))
    if op.length == op.period:
        return members
    is_missing = unsqueeze(opset.less(positions, ints([[[0]]])), 3)
    return opset.select(is_missing, floats(max(op.filler, HIDDEN), rank=4), members)


@lower_op.register
def _block_scores(op: ops.BlockScores, node: Node, context: Context) -> Value:
    queries, weights, *_ = context.spread(node)
    keys, *dropped = context.operands(node)[2:]
    products = opset.relu(opset.matmul(queries, unsqueeze(keys, 1), False, True))
    scores = opset.reduce_sum(opset.multiply(products, unsqueeze(weights, 3)), ints([2]), keep_dims=False)
    return opset.select(_is_seen(op.period, dropped, context), scores, floats(HIDDEN, rank=3))


@lower_op.register
def _dropped_blocks(op: ops.DroppedBlocks, node: Node, context: Context) -> Value:
    """One for a dropped block, and otherwise zero. Repeated tokens can tie, so a threshold would keep too many."""
    [scores], layout = context.operands(node), context.blocks(op.period)
    if op.group:
        filled = opset.pad(scores, ints([0] * 3), ints([0, 0, op.group]), "constant", floats(HIDDEN))
        count = opset.add(opset.divide(layout.count, ints([op.group])), ints([1]))
        grouped = reshape(cut(filled, 2, 0, opset.multiply(count, ints([op.group]))), (0, 0, -1, op.group))
        numbers = unsqueeze(opset.range(ints(0), opset.squeeze(count, ints(0)), ints(1), "i64"), (0, 1))
        last = opset.maximum(opset.subtract(layout.finished_count, ints([[[1]]])), ints([[[0]]]))
        is_newest = opset.equal(numbers, opset.divide(last, ints([[[op.group]]])))
        scores = opset.select(is_newest, floats(-HIDDEN, rank=3), opset.reduce_max(grouped, ints([3]), False))
    enough = opset.pad(scores, ints([0] * 3), ints([0, 0, op.count]), "constant", floats(HIDDEN))
    best = opset.topk(enough, ints(op.count), 2, "max", "value", "i32").output(1)
    ones, zeros = (opset.broadcast(floats(value), opset.shape_of(x)) for value, x in ((1, enough), (0, best)))
    dropped = cut(opset.scatter_elements_update(ones, best, zeros, ints(2)), 2, 0, -op.count)
    if op.group:
        dropped = opset.gather(dropped, reshape(opset.divide(layout.numbers, ints([[op.group]])), (-1,)), ints(2))
    return opset.select(layout.is_finished, dropped, floats(0, rank=3))


@lower_op.register
def _dropped_keys(op: ops.DroppedKeys, node: Node, context: Context) -> Value:
    """[B, 1, T, N]."""
    by_slot = opset.gather(*context.operands(node), context.blocks(op.period).of_slots, ints(2), batch_dims=1)
    return unsqueeze(opset.multiply(by_slot, floats(HIDDEN, rank=3)), 1)


@lower_op.register
def _compressed_keys(op: ops.CompressedKeys, node: Node, context: Context) -> tuple[Value, Value]:
    """The keys [B, 1, M, size] and their mask [B, 1, T, M]."""
    keys, *dropped = context.operands(node)
    mask = opset.select(_is_seen(op.period, dropped, context), floats(0, rank=3), floats(HIDDEN, rank=3))
    return unsqueeze(keys, 1), unsqueeze(mask, 1)


def _is_seen(period: int, dropped: list[Value], context: Context) -> Value:
    is_finished = context.blocks(period).is_finished
    return opset.logical_and(is_finished, opset.equal(*dropped, floats(0, rank=3))) if dropped else is_finished
