"""Hyper-connections: ops that read from, write to and mix several residual streams."""

from gguf2ir.graph import build, ops
from gguf2ir.graph.nodes import Node
from gguf2ir.lift.site import Site, rule


@rule("DSV4_HC_PRE")
def _read_streams(site: Site) -> Node:
    streams, width = site.source(0).geometry.sizes[2:]
    if site.ints[1]:
        weights = build.unary("sigmoid", site.operand(1, (streams, width)))
    else:
        weights = site.operand(1, (streams, 1))
    weighted = build.binary("mul", site.operand(0, (streams, width)), weights)
    return build.affine(build.reduce(ops.Reduce("sum", 0), weighted), site.floats[0])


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
    epsilon, rounds = site.floats[0], site.ints[1]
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
