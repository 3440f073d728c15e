"""Matrix products, and rows chosen by index. A weight matrix stays a reference to its tensor, and is not expanded."""

import math

import numpy as np

from gguf2ir.errors import OptionError
from gguf2ir.ggml import params
from gguf2ir.graph import build, ops
from gguf2ir.graph.nodes import Node
from gguf2ir.lift.geometry import UntranslatableError
from gguf2ir.lift.inputs import holds
from gguf2ir.lift.rules.attention import is_spelled_out_attention, spelled_out_attention
from gguf2ir.lift.rules.movement import is_contiguous
from gguf2ir.lift.site import Site, rule
from gguf2ir.trace.traces import IMAGE_BATCHES, Leaf


def _weight_rows(site: Site) -> ops.Rows | None:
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
    matrix = _weight_rows(left)
    if matrix and site.row_operand(1).per_token:
        x = site.operand(1)
        heads, rows, width = left.geometry.sizes[1:]
        if len(site.lifter.model.weight_shapes[matrix.tensor]) == 2:
            return build.apply(ops.Linear(matrix), x, shape=(*x.shape[:-1], rows))
        if right.geometry.sizes == (1, heads, 1, width):
            return build.apply(ops.HeadLinear(matrix), build.reshape(x, (heads, width)), shape=(heads, rows))
    return _product_by_group(site) or _product_within_token(site)


def _product_by_group(site: Site) -> Node | None:
    """A matrix that llama.cpp loads as a stack: each run of its rows multiplies its own part of the input."""
    weight = site.source(0)
    if weight.op != Leaf.WEIGHT:
        return None
    groups, rows, width = weight.geometry.sizes[1:]
    is_regrouped = groups > 1 and site.lifter.model.weight_shapes[weight.tensor.name] == (groups * rows, width)
    if not is_regrouped or site.source(1).geometry.sizes != (1, groups, 1, width):
        return None
    x, matrix = site.row_operand(1), ops.Rows(weight.tensor.name)
    parts = zip(build.places((groups, rows)), build.places((groups, width)), strict=True)
    products = [
        build.apply(ops.Linear(matrix.pick(own)), build.rearrange(x, part), shape=(rows,)) for own, part in parts
    ]
    return build.concat(products, 0)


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
    stack = _weight_rows(site.source(0))
    if stack is None or site.source(1).geometry.token_axis != 1:
        raise UntranslatableError("its experts are not one stack of weights, applied token by token")
    op = ops.ExpertLinear(stack, count=site.source(0).geometry.sizes[1])
    return build.apply(op, site.operand(1), site.operand(2), shape=site.geometry.shape)


@rule("GET_ROWS")
def _get_rows(site: Site) -> Node:
    data, ids = site.source(0), site.source(1)
    if data.geometry.token_axis == 2 and data.geometry.sizes[2] == 1:
        return _choose_tokens(site)
    matrix = _weight_rows(data)
    is_one_id_for_an_image = (
        site.lifter.model.batch in IMAGE_BATCHES and ids.op == Leaf.INPUT and ids.tensor.sizes[0] == 1
    )
    if matrix and data.geometry.sizes[:2] == (1, 1) and (site.operand(1).per_token or is_one_id_for_an_image):
        count = site.operand(1).size
        chosen = site.operand(1, () if count == 1 else (count,))
        if chosen.op == ops.Positions() and site.lifter.model.context_length > (learned := data.tensor.sizes[1]):
            raise OptionError(
                f"This model has learned embeddings for {learned:,} positions, and cannot run beyond them; "
                f"give a --context-length of at most {learned}."
            )
        return build.apply(ops.Lookup(matrix), chosen, shape=(*chosen.shape, data.tensor.sizes[0]))
    table, chosen = site.operand(0), site.operand(1)
    if data.geometry.token_axis not in (None, 0, 1):
        raise UntranslatableError("it picks among tokens")
    *outer, rows, width = data.geometry.sizes
    batch = (math.prod(outer),) if math.prod(outer) > 1 else ()
    rest = (width,) if width > 1 else ()
    chosen = build.reshape(chosen, (*batch, ids.geometry.sizes[3] if batch else chosen.size))
    table = build.reshape(table, (*batch, rows, *rest))
    return build.apply(ops.Take(), table, chosen, shape=(*chosen.shape, *rest), integer=table.integer)


def _choose_tokens(site: Site) -> Node:
    """llama.cpp drops the tokens that need no logits here; an embedding model pools."""
    x, ids = site.operand(0), site.source(1)
    if holds(ids, lambda probe: np.arange(len(probe.tokens))):
        return x
    if holds(ids, lambda probe: 0):
        return build.apply(ops.Pool("CLS"), x)
    if holds(ids, lambda probe: len(probe.tokens) - 1):
        return build.apply(ops.Pool("LAST_TOKEN"), x)
    raise UntranslatableError(f"it picks among tokens by {ids.describe()}")


@rule("SET_ROWS")
def _set_rows(site: Site) -> Node:
    data = site.operand(2)
    *outer, rows, width = site.geometry.sizes
    if outer != [1, 1] or site.geometry.token_axis not in (0, 1):
        raise UntranslatableError("it writes rows across tokens")
    count = site.operand(1).size
    updates = site.operand(0, (count, width))
    return build.apply(ops.Put(), build.reshape(data, (rows, width)), site.operand(1, (count,)), updates)


@rule("ADD_ID")
def _add_expert_bias(site: Site) -> Node:
    x, ids = site.operand(0), site.operand(2)
    table = site.operand(1, site.source(1).geometry.sizes[2:])
    bias = build.apply(ops.Take(), table, ids, shape=(ids.size, table.shape[1]))
    return build.binary("add", x, build.reshape(bias, x.shape))


@rule("ARGSORT", "TOP_K", "ARGMAX")
def _rank(site: Site) -> Node:
    scores = site.row_operand()
    if site.op == "ARGSORT" and not site.params(params.Argsort).descending:
        scores = build.unary("neg", scores)
    count = 1 if site.op == "ARGMAX" else site.tensor.sizes[0]
    return build.apply(ops.TopK(), scores, shape=(*scores.shape[:-1], count), integer=True)
