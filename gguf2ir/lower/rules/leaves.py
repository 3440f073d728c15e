"""Nodes that read no other node."""

import numpy as np
import openvino as ov
import openvino.opset13 as opset

from gguf2ir.graph import ops
from gguf2ir.graph.nodes import Node
from gguf2ir.lower.context import Context, lower_op
from gguf2ir.lower.tensors import Value, ints


@lower_op.register
def _tokens(op: ops.Tokens, node: Node, context: Context) -> Value:
    return opset.convert(context.inputs.input_ids, ov.Type.i32)


@lower_op.register
def _positions(op: ops.Positions, node: Node, context: Context) -> Value:
    positions = context.inputs.positions
    if op.offset:
        positions = opset.add(positions, ints([[op.offset]]))
    if op.period > 1:
        positions = opset.divide(positions, ints([[op.period]]))
    return opset.convert(positions, ov.Type.i32)


@lower_op.register
def _constant(op: ops.Constant, node: Node, context: Context) -> Value:
    return ov.op.Constant(np.array(op.values, order="C"))
