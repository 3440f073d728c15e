"""Elementwise ops, activations, norms and reductions, and the ops that are composed of them."""

from typing import Literal, cast, get_args

import numpy as np

from gguf2ir.ggml import params
from gguf2ir.graph import build, ops
from gguf2ir.graph.nodes import Node
from gguf2ir.lift.geometry import UntranslatableError
from gguf2ir.lift.rules.movement import require_same_tokens
from gguf2ir.lift.rules.recurrent import is_linear_attention, linear_attention
from gguf2ir.lift.site import Site, rule

_GATES: dict[str, ops.UnaryFunction] = {
    "SWIGLU": "silu",
    "GEGLU": "gelu",
    "GEGLU_ERF": "gelu_erf",
    "GEGLU_QUICK": "gelu_quick",
    "REGLU": "relu",
}
_NORMS: dict[str, Literal["rms", "layer", "l2"]] = {"RMS_NORM": "rms", "NORM": "layer", "L2_NORM": "l2"}


@rule(*(function.upper() for function in get_args(ops.UnaryFunction)))
def _unary(site: Site) -> Node:
    return build.unary(cast("ops.UnaryFunction", site.op.lower()), site.operand(0))


@rule("ADD", "SUB", "MUL", "DIV")
def _binary(site: Site) -> Node:
    if is_linear_attention(site):
        return linear_attention(site)
    left, right = site.operand(0), site.operand(1)
    require_same_tokens(site, site.source(1))
    right = build.reshape(right, site.geometry.squeeze(site.source(1).geometry.sizes))
    repeated = tuple(1 if size == 1 else full for size, full in zip(right.shape, left.shape, strict=True))
    if repeated != right.shape:
        right = build.tile(right, repeated)
    return build.binary(cast("ops.BinaryFunction", site.op.lower()), left, right)


@rule("SCALE")
def _scale(site: Site) -> Node:
    return build.affine(site.operand(0), *site.params(params.Scale))


@rule("CLAMP")
def _clamp(site: Site) -> Node:
    return build.apply(ops.Clamp(*site.params(params.Clamp)), site.operand(0))


@rule("LEAKY_RELU")
def _leaky_relu(site: Site) -> Node:
    x = site.operand(0)
    below = build.apply(ops.Clamp(-np.inf, 0), x)
    return build.binary("add", build.unary("relu", x), build.affine(below, site.params(params.LeakyRelu).slope))


@rule("XIELU")
def _xielu(site: Site) -> Node:
    """beta·x, plus alpha_p·x² above zero and alpha_n·(expm1(min(x, epsilon)) - x) elsewhere."""
    x = site.operand(0)
    _, alpha_n, alpha_p, beta, epsilon = site.params(params.Xielu)
    above = build.affine(build.unary("sqr", build.unary("relu", x)), alpha_p)
    curve = build.affine(build.unary("exp", build.apply(ops.Clamp(-np.inf, epsilon), x)), 1, -1)
    factor_below = build.affine(build.unary("step", x), -alpha_n, alpha_n)
    below = build.binary("mul", build.binary("sub", curve, x), factor_below)
    return build.binary("add", build.binary("add", above, below), build.affine(x, beta))


@rule(*_GATES, "SWIGLU_OAI", "SWIGLU_CLAMP")
def _gated(site: Site) -> Node:
    _, swapped, alpha, limit = site.params(params.Glu)
    if site.has(1):
        gate, up = site.operand(0), site.operand(1)
    else:
        both = site.row_operand()
        halves = [build.rearrange(both, half) for half in np.split(build.places(both.shape), 2, axis=-1)]
        gate, up = reversed(halves) if swapped else halves
    if site.op in _GATES:
        return build.apply(ops.Gated(_GATES[site.op]), gate, up)
    beta, shift = (alpha, 1.0) if site.op == "SWIGLU_OAI" else (1.0, 0.0)
    return build.apply(ops.ClampedSwish(beta, limit, -limit, limit, shift), gate, up)


@rule(*_NORMS)
def _normalize(site: Site) -> Node:
    return build.apply(ops.Normalize(_NORMS[site.op], site.params(params.Norm).epsilon), site.row_operand())


@rule("SOFT_MAX")
def _softmax(site: Site) -> Node:
    scores = site.row_operand()
    if site.has(1) or site.has(2):
        raise UntranslatableError("it has a mask or sinks, but is no part of an attention")
    return build.apply(ops.Softmax(), build.affine(scores, site.params(params.Softmax).scale))


@rule("SUM_ROWS", "MEAN")
def _reduce(site: Site) -> Node:
    return build.reduce(ops.Reduce("mean" if site.op == "MEAN" else "sum"), site.row_operand())


@rule("POOL_1D")
def _pool(site: Site) -> Node:
    is_average, width, step, padding = site.params(params.Pool1d)
    if padding:
        raise UntranslatableError("it pools with padding")
    x = site.row_operand()
    if site.tensor.sizes[0] > 1 or width != x.shape[-1]:
        windows = step * np.arange(site.tensor.sizes[0])[:, None] + np.arange(width)
        x = build.rearrange(x, build.places(x.shape)[..., windows])
    return build.reduce(ops.Reduce("mean" if is_average else "max"), x)


@rule("DSV4_HC_PRE")
def _read_streams(site: Site) -> Node:
    """This op and the next two are hyper-connections: they read, write and mix several residual streams."""
    streams, width = site.source(0).geometry.sizes[2:]
    scale, gated = site.params(params.HyperConnectionPre)
    weights = build.unary("sigmoid", site.operand(1, (streams, width))) if gated else site.operand(1, (streams, 1))
    weighted = build.binary("mul", site.operand(0, (streams, width)), weights)
    return build.affine(build.reduce(ops.Reduce("sum", 0), weighted), scale)


@rule("DSV4_HC_POST")
def _write_streams(site: Site) -> Node:
    streams, width = site.geometry.sizes[2:]
    residual = site.operand(1, (streams, width))
    if site.has(3):
        by_target = _transposed(site.operand(3, (streams, streams)))
        residual = build.apply(ops.MatMul(), by_target, _transposed(residual), shape=(streams, width))
    return build.binary(
        "add", residual, build.binary("mul", site.operand(0, (1, width)), site.operand(2, (streams, 1)))
    )


@rule("DSV4_HC_COMB")
def _mixing_matrix(site: Site) -> Node:
    """A softmax, then Sinkhorn's alternating normalisation of columns and rows."""
    streams = site.geometry.sizes[3]
    epsilon, rounds = site.params(params.HyperConnectionComb)
    block = 2 * streams + build.places((streams, streams))
    scale = build.rearrange(site.operand(1), build.places((1, 1)) + 2)
    scaled = build.binary("mul", build.rearrange(site.operand(0), block), scale)
    logits = build.binary("add", scaled, build.rearrange(site.operand(2), block))
    matrix = build.affine(build.apply(ops.Softmax(), logits), 1, epsilon)
    for axis in [0] + [1, 0] * (rounds - 1):
        matrix = build.binary("div", matrix, build.affine(build.reduce(ops.Reduce("sum", axis), matrix), 1, epsilon))
    return matrix


def _transposed(matrix: Node) -> Node:
    return build.rearrange(matrix, build.places(matrix.shape).T)
