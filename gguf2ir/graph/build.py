"""Makes nodes, and merges data movement as it does, so that a chain of views is at most one node."""

import math
from collections.abc import Sequence

import numpy as np

from gguf2ir.graph import ops
from gguf2ir.graph.nodes import Node, Shape


def apply(op: ops.Op, *inputs: Node, shape: Shape | None = None, integer: bool = False) -> Node:
    """A node of `op`, by default with the shape of its first input."""
    per_token = any(source.per_token for source in inputs)
    return Node(op, inputs, inputs[0].shape if shape is None else shape, per_token, integer)


def named_input(name: str, shape: Shape = (), integer: bool = False) -> Node:
    return Node(ops.Input(name), (), shape, per_token=True, integer=integer)


def token_ids() -> Node:
    return named_input("input_ids", integer=True)


def constant(values: np.ndarray | float) -> Node:
    array = np.asarray(values)
    integer = array.dtype.kind in "iu"
    array = array.astype(np.int32 if integer else np.float32, copy=False)
    return Node(ops.Constant(array), (), array.shape, per_token=False, integer=integer)


def unary(function: ops.UnaryFunction, x: Node) -> Node:
    return apply(ops.Unary(function), x)


def binary(function: ops.BinaryFunction, left: Node, right: Node) -> Node:
    return apply(ops.Binary(function), left, right, shape=np.broadcast_shapes(left.shape, right.shape))


def affine(x: Node, scale: float, bias: float = 0.0) -> Node:
    if (scale, bias) == (1, 0):
        return x
    if isinstance(x.op, ops.Constant):
        return constant(x.op.values * np.float32(scale) + np.float32(bias))
    if isinstance(x.op, ops.Affine):
        return affine(x.inputs[0], x.op.scale * scale, x.op.bias * scale + bias)
    return apply(ops.Affine(scale, bias), x)


def reduce(op: ops.Reduce, x: Node) -> Node:
    shape = list(x.shape)
    shape[op.axis] = 1
    return apply(op, x, shape=tuple(shape))


def concat(parts: Sequence[Node], axis: int) -> Node:
    shape = list(parts[0].shape)
    shape[axis] = sum(part.shape[axis] for part in parts)
    return apply(ops.Concat(axis % len(shape)), *parts, shape=tuple(shape), integer=parts[0].integer)


def convolve(x: Node, kernel: Node, delay: int = 0) -> Node:
    """Each element of `x` filtered over the last tokens, as it was `delay` tokens ago."""
    if delay:
        kernel = concat([kernel, constant(np.zeros((x.size, delay)))], axis=1)
    return apply(ops.CausalConv(), reshape(x, (x.size,)), kernel)


def delayed(x: Node, delay: int) -> Node:
    """The value of the token that many places before, and zeros before the first."""
    return reshape(convolve(x, constant(np.ones((x.size, 1))), delay), x.shape) if delay else x


def places(shape: Shape) -> np.ndarray:
    """The flat index of each element: rearrange this with NumPy to describe a rearrangement."""
    return np.arange(math.prod(shape)).reshape(shape)


def reshape(x: Node, shape: Shape) -> Node:
    assert math.prod(shape) == x.size, (x.shape, shape)
    if x.shape == shape:
        return x
    match x.op:
        case ops.Reshape():
            return reshape(x.inputs[0], shape)
        case ops.Rearrange(index):
            return apply(ops.Rearrange(index.reshape(shape)), x.inputs[0], shape=shape, integer=x.integer)
        case ops.Constant(values):
            return constant(values.reshape(shape))
    return apply(ops.Reshape(), x, shape=shape, integer=x.integer)


def rearrange(x: Node, index: np.ndarray) -> Node:
    if index.size == x.size and np.array_equal(index, places(index.shape)):
        return reshape(x, index.shape)
    match x.op:
        case ops.Reshape():
            return rearrange(x.inputs[0], index)
        case ops.Rearrange(inner):
            return rearrange(x.inputs[0], inner.ravel()[index])
        case ops.Constant(values):
            return constant(values.ravel()[index])
        case ops.TopK() if (needed := int((index % x.shape[-1]).max()) + 1) < x.shape[-1]:
            fewer = apply(x.op, *x.inputs, shape=(*x.shape[:-1], needed), integer=True)
            return rearrange(fewer, index // x.shape[-1] * needed + index % x.shape[-1])
        case ops.Concat(axis):
            place = np.unravel_index(index, x.shape)
            start = 0
            for part in x.inputs:
                if start <= place[axis].min() and place[axis].max() < start + part.shape[axis]:
                    inside = (*place[:axis], place[axis] - start, *place[axis + 1 :])
                    return rearrange(part, np.asarray(np.ravel_multi_index(inside, part.shape)))
                start += part.shape[axis]
    return apply(ops.Rearrange(index), x, shape=index.shape, integer=x.integer)


def tile(x: Node, shape: Shape) -> Node:
    """Repeat `x`, whole, until it has this shape of the same rank."""
    return rearrange(x, np.tile(places(x.shape), [new // old for new, old in zip(shape, x.shape, strict=True)]))
