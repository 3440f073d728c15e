"""Rotary positions, in the half-split form that the plugins fuse."""

from dataclasses import replace
from functools import reduce

import numpy as np
import openvino.opset13 as opset

from gguf2ir.graph import ops
from gguf2ir.graph.nodes import Node
from gguf2ir.lower.context import Context, lower_op
from gguf2ir.lower.tensors import Value, cut, floats, ints, rank_of, swap_heads_and_tokens, unsqueeze

_BASE, _DIGITS = 256, 3  # 16 million positions


@lower_op.register
def _rope(op: ops.Rope, node: Node, context: Context) -> Value:
    [x] = context.operands(node)
    if not op.interleaved:
        return _rotate(op, x, node, context)
    order = op.half_split_order(node.shape[-1])
    halves = _rotate(op, opset.gather(x, ints(order), ints(3)), node, context)
    return opset.gather(halves, ints(np.argsort(order)), ints(3))


def _rotate(op: ops.Rope, x: Value, node: Node, context: Context) -> Value:
    key = replace(op, offset=0, interleaved=False)
    cos, sin = tables = context.once(key, lambda: _tables(op, context))
    if scale := context.query_scale(node):
        cos, sin = context.once((key, scale), lambda: [opset.multiply(x, floats(scale, rank=4)) for x in tables])
    half, size = len(op.frequencies), node.shape[-1]
    end = op.offset + 2 * half
    x = swap_heads_and_tokens(x)
    part = x if 2 * half == size else cut(x, 3, op.offset, end)
    turned = opset.concat([opset.multiply(cut(part, 3, half), floats(-1, rank=4)), cut(part, 3, 0, half)], -1)
    pieces = [opset.add(opset.multiply(part, cos), opset.multiply(turned, sin))]
    if op.offset:
        pieces.insert(0, cut(x, 3, 0, op.offset))
    if end < size:
        pieces.append(cut(x, 3, end))
    return swap_heads_and_tokens(opset.concat(pieces, -1) if len(pieces) > 1 else pieces[0])


def _tables(op: ops.Rope, context: Context) -> list[Value]:
    """Cosines and sines [B, 1, T, turned features].

    Position times frequency is far off in the 16-bit floats of GPUs and NPUs. So each digit of the position looks up
    its own turn, and the turns are composed.
    """
    turns, positions = [], context.inputs.position_rows if op.position_rows else context.inputs.positions
    if op.period:
        positions = context.blocks(op.period).first_positions
    digits = context.once((_digits, bool(op.position_rows), op.period), lambda: _digits(positions))
    for place, digit in enumerate(digits):
        angles = np.outer(np.arange(_BASE) * _BASE**place, op.frequencies)
        magnitude = 1 if place else op.magnitude
        turns.append([opset.gather(floats(magnitude * wave(angles)), digit, ints(0)) for wave in (np.cos, np.sin)])
    tables = reduce(_compose, turns)
    if op.position_rows:  # [3, B, T, pairs], of which each pair keeps its own row
        own = floats(np.equal.outer(range(3), op.position_rows)[:, None, None])
        tables = [opset.reduce_sum(opset.multiply(table, own), ints([0]), keep_dims=False) for table in tables]
    return [unsqueeze(opset.concat([table, table], -1), 1) for table in tables]


def _digits(positions: Value) -> list[Value]:
    rest, base, digits = positions, ints(np.full((1,) * rank_of(positions), _BASE)), []
    for _ in range(_DIGITS - 1):
        higher = opset.divide(rest, base)
        digits.append(opset.subtract(rest, opset.multiply(higher, base)))
        rest = higher
    return [*digits, rest]


def _compose(first: list[Value], second: list[Value]) -> list[Value]:
    (cos_a, sin_a), (cos_b, sin_b) = first, second
    return [
        opset.subtract(opset.multiply(cos_a, cos_b), opset.multiply(sin_a, sin_b)),
        opset.add(opset.multiply(sin_a, cos_b), opset.multiply(cos_a, sin_b)),
    ]
