"""Elementwise ops, activations, norms and reductions."""

import math
from collections.abc import Callable

import numpy as np
import openvino as ov
import openvino.opset13 as opset
from openvino.utils.node_factory import NodeFactory

from gguf2ir.graph import ops
from gguf2ir.graph.nodes import Node
from gguf2ir.lower.context import Context, axis_of, lower_op
from gguf2ir.lower.tensors import FLOAT_MAX, Value, floats, ints, output_of, rank_of, repeat_to, reshape
from gguf2ir.weights import Quirk

_OPSET = NodeFactory("opset13")


def _like(number: float, x: Value) -> Value:
    return floats(number, rank_of(x))


def _silu(x: Value) -> Value:
    """`opset.swish` adds a second input, with which the plugins do not recognise a block of experts."""
    return _OPSET.create("Swish", [output_of(x)])


UNARY: dict[ops.UnaryFunction, Callable[[Value], Value]] = {
    "abs": opset.absolute,
    "ceil": opset.ceiling,
    "cos": opset.cos,
    "elu": lambda x: opset.elu(x, 1.0),
    "exp": opset.exp,
    "floor": opset.floor,
    "gelu": lambda x: opset.gelu(x, "TANH"),
    "gelu_erf": lambda x: opset.gelu(x, "ERF"),
    "gelu_quick": lambda x: opset.swish(x, floats(1.702)),
    "hardsigmoid": opset.hsigmoid,
    "hardswish": opset.hswish,
    "log": opset.log,
    "neg": opset.negative,
    "relu": opset.relu,
    "round": lambda x: opset.round(x, "half_away_from_zero"),
    "sgn": opset.sign,
    "sigmoid": opset.sigmoid,
    "silu": _silu,
    "sin": opset.sin,
    "softplus": opset.softplus,
    "sqr": lambda x: opset.multiply(x, x),
    "sqrt": opset.sqrt,
    "step": lambda x: opset.convert(opset.greater(x, _like(0, x)), ov.Type.f32),
    "tanh": opset.tanh,
}
_BINARY = {"add": opset.add, "sub": opset.subtract, "mul": opset.multiply, "div": opset.divide}
_REDUCTIONS = {"sum": opset.reduce_sum, "mean": opset.reduce_mean, "max": opset.reduce_max}


@lower_op.register
def _unary(op: ops.Unary, node: Node, context: Context) -> Value:
    return UNARY[op.function](*context.operands(node))


@lower_op.register
def _binary(op: ops.Binary, node: Node, context: Context) -> Value:
    if op.function == "mul" and context.has(Quirk.GPU_FUSES_ANY_NORM_WEIGHT):
        for norm, weight in (node.inputs, node.inputs[::-1]):
            if _is_rms_norm(norm) and not weight.per_token and math.prod(weight.shape[:-1]) > 1:
                return _weighted_flat(norm, weight, node, context)
    value = _BINARY[op.function](*(context.aligned(source, node) for source in node.inputs))
    return context.npu_wiring.result(node, value)


def _is_rms_norm(node: Node) -> bool:
    return node.per_token and isinstance(node.op, ops.Normalize) and node.op.kind == "rms"


def _weighted_flat(norm: Node, weight: Node, product: Node, context: Context) -> Value:
    """A Reshape keeps the weight out of the fused norm."""
    x = context.aligned(norm, product)
    if norm.size < product.size:
        x = repeat_to(x, ints((1, 1, *product.shape)))
    factors = np.broadcast_to(context.values[weight].data, product.shape).reshape(1, 1, -1)
    return reshape(opset.multiply(reshape(x, (0, 0, product.size)), floats(factors)), (0, 0, *product.shape))


@lower_op.register
def _affine(op: ops.Affine, node: Node, context: Context) -> Value:
    [x] = context.operands(node)
    if node.inputs[0] is context.names.head and op.scale:
        x = opset.divide(x, _like(1 / op.scale, x))  # GenAI knows capped logits as Divide, Tanh, Multiply.
    elif op.scale != 1:
        x = opset.multiply(x, _like(op.scale, x))
    return opset.add(x, _like(op.bias, x)) if op.bias else x


@lower_op.register
def _clamp(op: ops.Clamp, node: Node, context: Context) -> Value:
    return opset.clamp(*context.operands(node), max(op.low, -FLOAT_MAX), min(op.high, FLOAT_MAX))


@lower_op.register
def _gated(op: ops.Gated | ops.ClampedSwish, node: Node, context: Context) -> Value:
    return activate(op, *(context.aligned(source, node) for source in node.inputs))


def activate(op: ops.Gated | ops.ClampedSwish, gate: Value, up: Value) -> Value:
    if isinstance(op, ops.Gated):
        return opset.multiply(UNARY[op.function](gate), up)
    gate = opset.swish(opset.minimum(gate, _like(min(op.gate_limit, FLOAT_MAX), gate)), floats(op.beta))
    up = opset.clamp(up, max(op.low, -FLOAT_MAX), min(op.high, FLOAT_MAX))
    return opset.multiply(opset.add(up, _like(op.shift, up)), gate)


@lower_op.register
def _cast(op: ops.Cast, node: Node, context: Context) -> Value:
    return opset.convert(*context.operands(node), ov.Type.i32 if node.integer else ov.Type.f32)


@lower_op.register
def _normalize(op: ops.Normalize, node: Node, context: Context) -> Value:
    [x] = context.operands(node)
    has_large_heads = node.per_token and len(node.shape) > 1 and node.shape[-1] > 256
    if has_large_heads and context.has(Quirk.NPU_CUTS_WIDE_HEAD_NORM) and context.npu_layers.share_caches:
        return reshape(_normalized(op, reshape(x, (0, -1, node.shape[-1]))), (0, -1, *node.shape))
    return _normalized(op, x)


def _normalized(op: ops.Normalize, x: Value) -> Value:
    last = ints([-1])
    if op.kind == "layer":
        return opset.mvn(x, last, normalize_variance=True, eps=op.epsilon, eps_mode="inside_sqrt")
    squares = opset.power(x, _like(2, x))
    if op.kind == "l2":
        length = opset.maximum(opset.sqrt(opset.reduce_sum(squares, last, keep_dims=True)), _like(op.epsilon, x))
    else:
        length = opset.sqrt(opset.add(opset.reduce_mean(squares, last, keep_dims=True), _like(op.epsilon, x)))
    return opset.multiply(x, opset.divide(_like(1, x), length))


@lower_op.register
def _softmax(op: ops.Softmax, node: Node, context: Context) -> Value:
    return opset.softmax(*context.operands(node), axis_of(node, -1))


@lower_op.register
def _reduce(op: ops.Reduce, node: Node, context: Context) -> Value:
    return _REDUCTIONS[op.function](*context.operands(node), ints([axis_of(node, op.axis)]), keep_dims=True)
