"""Rotary positions, in the half-split form that the plugins fuse and keep in full precision."""

from dataclasses import replace

import numpy as np
import openvino as ov
import openvino.opset13 as opset

from gguf2ir.graph import ops
from gguf2ir.graph.nodes import Node
from gguf2ir.lower.context import Context, lower_op
from gguf2ir.lower.tensors import Value, cut, floats, ints, swap_heads_and_tokens, transpose, unsqueeze


@lower_op.register
def _rope(op: ops.Rope, node: Node, context: Context) -> Value:
    [x] = context.operands(node)
    if not op.interleaved:
        return _rotate(op, x, node.shape[-1], context)
    order = op.half_split_order(node.shape[-1])
    halves = _rotate(op, opset.gather(x, ints(order), ints(3)), len(order), context)
    return opset.gather(halves, ints(np.argsort(order)), ints(3))


def _rotate(op: ops.Rope, x: Value, size: int, context: Context) -> Value:
    cos, sin = context.once(replace(op, offset=0, interleaved=False), lambda: _tables(op, context))
    half = len(op.frequencies)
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
    """Cosines and sines [B, 1, T, turned features]."""
    positions = opset.convert(unsqueeze(context.inputs.positions, 1), ov.Type.f32)
    angles = transpose(opset.matmul(floats(np.reshape(op.frequencies, (1, -1, 1))), positions, False, False), (0, 2, 1))
    angles = opset.concat([angles, angles], -1)
    tables = [opset.cos(angles), opset.sin(angles)]
    if op.magnitude != 1:
        tables = [opset.multiply(table, floats(op.magnitude, rank=3)) for table in tables]
    return [unsqueeze(table, 1) for table in tables]
