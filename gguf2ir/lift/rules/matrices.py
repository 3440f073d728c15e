"""Matrix products. A weight matrix stays a reference to its tensor, so that it is never expanded."""

import numpy as np

from gguf2ir.graph import build, ops
from gguf2ir.graph.nodes import Node
from gguf2ir.lift.geometry import UntranslatableError
from gguf2ir.lift.inputs import holds
from gguf2ir.lift.rules.attention import is_spelled_out_attention, spelled_out_attention
from gguf2ir.lift.rules.movement import is_contiguous
from gguf2ir.lift.site import Site, rule
from gguf2ir.trace.traces import Leaf


def weight_rows(site: Site) -> ops.Rows | None:
    """The site as a whole weight matrix or stack, or as whole rows of a matrix."""
    root = site.root
    if root.op != Leaf.WEIGHT or root.tensor.dtype.startswith("I3") or not is_contiguous(site):
        return None
    stored = site.lifter.model.weight_shapes[root.tensor.name]
    sizes = site.geometry.sizes
    if len(stored) in (2, 3) and sizes == (1,) * (4 - len(stored)) + stored:
        return ops.Rows(root.tensor.name)
    if len(stored) == 2 and sizes[:2] == (1, 1) and sizes[3] == stored[1] and site.tensor.offset % stored[1] == 0:
        return ops.Rows(root.tensor.name).pick(site.tensor.offset // stored[1] + np.arange(sizes[2]))
    return None


@rule("MUL_MAT")
def _product(site: Site) -> Node:
    left, right = site.source(0), site.source(1)
    if is_spelled_out_attention(site):
        return spelled_out_attention(site)
    if holds(right, lambda probe: np.full(len(probe.tokens), np.float32(1) / np.float32(len(probe.tokens)))):
        return build.apply(ops.Pool("MEAN"), site.operand(0, site.geometry.shape))
    matrix = weight_rows(left)
    if matrix and site.row_operand(1).per_token:
        x = site.operand(1)
        heads, rows, width = left.geometry.sizes[1:]
        if len(site.lifter.model.weight_shapes[matrix.tensor]) == 2:
            return build.apply(ops.Linear(matrix), x, shape=(*x.shape[:-1], rows))
        if right.geometry.sizes == (1, heads, 1, width):
            return build.apply(ops.HeadLinear(matrix), build.reshape(x, (heads, width)), shape=(heads, rows))
    return _product_within_token(site)


def _product_within_token(site: Site) -> Node:
    left, right = site.row_operand(0), site.row_operand(1)
    left_sizes, right_sizes = site.source(0).geometry.sizes, site.source(1).geometry.sizes
    token_axes = {site.source(slot).geometry.token_axis for slot in (0, 1)}
    if None not in token_axes and token_axes not in ({0}, {1}):
        raise UntranslatableError("it multiplies tokens with each other, but is no attention")
    index = build.places(left_sizes)
    for axis in (0, 1):  # A matrix serves a run of neighbours.
        if left_sizes[axis] > 1:
            index = index.repeat(right_sizes[axis] // left_sizes[axis], axis)
    kept = [axis for axis in range(4) if axis > 1 or right_sizes[axis] > 1]
    left = build.rearrange(left, index.reshape([index.shape[axis] for axis in kept]))
    right = build.reshape(right, tuple(right_sizes[axis] for axis in kept))
    return build.apply(ops.MatMul(), right, left, shape=(*right.shape[:-1], left_sizes[2]))


@rule("MUL_MAT_ID")
def _expert_product(site: Site) -> Node:
    stack = weight_rows(site.source(0))
    if stack is None or site.source(1).geometry.token_axis != 1:
        raise UntranslatableError("its experts are not one stack of weights, applied token by token")
    op = ops.ExpertLinear(stack, count=site.source(0).geometry.sizes[1])
    return build.apply(op, site.operand(1), site.operand(2), shape=site.geometry.shape)
