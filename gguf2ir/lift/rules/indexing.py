"""Ops that choose rows by index, and the ops that find the indices."""

import math

import numpy as np

from gguf2ir.graph import build, ops
from gguf2ir.graph.nodes import Node
from gguf2ir.lift.geometry import UntranslatableError
from gguf2ir.lift.inputs import holds
from gguf2ir.lift.rules.matrices import weight_rows
from gguf2ir.lift.site import Site, rule

_DESCENDING = 1


@rule("GET_ROWS")
def _get_rows(site: Site) -> Node:
    data, ids = site.source(0), site.source(1)
    if data.geometry.token_axis == 2 and data.geometry.sizes[2] == 1:
        return _choose_tokens(site)
    matrix = weight_rows(data)
    if matrix and data.geometry.sizes[:2] == (1, 1) and site.operand(1).per_token:
        count = site.operand(1).size
        chosen = site.operand(1, () if count == 1 else (count,))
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
    if site.op == "ARGSORT" and site.ints[0] != _DESCENDING:
        scores = build.unary("neg", scores)
    count = 1 if site.op == "ARGMAX" else site.tensor.sizes[0]
    return build.apply(ops.TopK(), scores, shape=(*scores.shape[:-1], count), integer=True)
