"""Elementwise ops, activations, norms and reductions."""

from typing import Literal, cast, get_args

import numpy as np

from gguf2ir.graph import build, ops
from gguf2ir.graph.nodes import Node
from gguf2ir.lift.geometry import UntranslatableError
from gguf2ir.lift.rules.linear_attention import is_linear_attention, linear_attention
from gguf2ir.lift.rules.movement import require_same_tokens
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
    return build.affine(site.operand(0), *site.floats[:2])


@rule("CLAMP")
def _clamp(site: Site) -> Node:
    return build.apply(ops.Clamp(*site.floats[:2]), site.operand(0))


@rule("LEAKY_RELU")
def _leaky_relu(site: Site) -> Node:
    x = site.operand(0)
    below = build.apply(ops.Clamp(-np.inf, 0), x)
    return build.binary("add", build.unary("relu", x), build.affine(below, site.floats[0]))


@rule("XIELU")
def _xielu(site: Site) -> Node:
    """beta·x, plus alpha_p·x² above zero and alpha_n·(expm1(min(x, epsilon)) - x) elsewhere."""
    x = site.operand(0)
    alpha_n, alpha_p, beta, epsilon = site.floats[1:5]
    above = build.affine(build.unary("sqr", build.unary("relu", x)), alpha_p)
    curve = build.affine(build.unary("exp", build.apply(ops.Clamp(-np.inf, epsilon), x)), 1, -1)
    factor_below = build.affine(build.unary("step", x), -alpha_n, alpha_n)
    below = build.binary("mul", build.binary("sub", curve, x), factor_below)
    return build.binary("add", build.binary("add", above, below), build.affine(x, beta))


@rule(*_GATES, "SWIGLU_OAI", "SWIGLU_CLAMP")
def _gated(site: Site) -> Node:
    if site.has(1):
        gate, up = site.operand(0), site.operand(1)
    else:
        both = site.row_operand()
        halves = [build.rearrange(both, half) for half in np.split(build.places(both.shape), 2, axis=-1)]
        gate, up = reversed(halves) if site.ints[1] else halves
    if site.op in _GATES:
        return build.apply(ops.Gated(_GATES[site.op]), gate, up)
    limit = site.floats[3]
    beta, shift = (site.floats[2], 1.0) if site.op == "SWIGLU_OAI" else (1.0, 0.0)
    return build.apply(ops.ClampedSwish(beta, limit, -limit, limit, shift), gate, up)


@rule(*_NORMS)
def _normalize(site: Site) -> Node:
    return build.apply(ops.Normalize(_NORMS[site.op], site.floats[0]), site.row_operand())


@rule("SOFT_MAX")
def _softmax(site: Site) -> Node:
    scores = site.row_operand()
    if site.has(1) or site.has(2):
        raise UntranslatableError("it has a mask or sinks, but is no part of an attention")
    return build.apply(ops.Softmax(), build.affine(scores, site.floats[0]))


@rule("SUM_ROWS", "MEAN")
def _reduce(site: Site) -> Node:
    return build.reduce(ops.Reduce("mean" if site.op == "MEAN" else "sum"), site.row_operand())


@rule("POOL_1D")
def _pool(site: Site) -> Node:
    is_average, width, step, padding = site.ints[:4]
    if padding:
        raise UntranslatableError("it pools with padding")
    x = site.row_operand()
    if site.tensor.sizes[0] > 1 or width != x.shape[-1]:
        windows = step * np.arange(site.tensor.sizes[0])[:, None] + np.arange(width)
        x = build.rearrange(x, build.places(x.shape)[..., windows])
    return build.reduce(ops.Reduce("mean" if is_average else "max"), x)
