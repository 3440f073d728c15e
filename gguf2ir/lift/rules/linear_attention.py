"""Linear attention with a fixed decay for each head, which llama.cpp computes a batch at a time:

    output = state · (q ⊙ decay since the batch began)  +  vᵀ · ((k · q) ⊙ decay between tokens)
    state  = state ⊙ decay over the batch  +  (k ⊙ decay until the batch ends)ᵀ · v

Token by token, that is a state space model whose step is always one.
"""

from collections.abc import Callable

import numpy as np

from gguf2ir.graph import build, ops
from gguf2ir.graph.nodes import Node
from gguf2ir.lift.geometry import UntranslatableError
from gguf2ir.lift.rules.recurrent import require_round_trip, state_cache
from gguf2ir.lift.site import VIEW_OPS, Site
from gguf2ir.trace.traces import Leaf

_UNKNOWN = "it multiplies tokens with a state, but is no linear attention that gguf2ir knows"


def is_linear_attention(site: Site) -> bool:
    return (
        site.op == "ADD" and site.source(0).op == "MUL_MAT" and state_cache(site.source(0).source(0)).op == Leaf.CACHE
    )


def linear_attention(site: Site) -> Node:
    from_state, from_batch = _operands(site, "ADD")
    state, decayed_queries = _operands(from_state, "MUL_MAT")
    values, scores = _operands(from_batch, "MUL_MAT")
    products, between = _operands(scores, "MUL")
    keys, queries = _operands(products, "MUL_MAT")
    next_state = next((w.source(0) for w in state_cache(state).writers() if w.op == "CPY"), state)
    kept, added = _operands(next_state, "ADD")
    decayed_keys, added_values = _operands(added, "MUL_MAT")
    same_state, over_batch = _operands(kept, "MUL")
    same_queries, since_start = _operands(decayed_queries, "MUL")
    same_keys, until_end = _operands(decayed_keys, "MUL")
    pairs = ((queries, same_queries), (keys, same_keys), (values, added_values))
    if same_state != state or any(not _same_elements(*pair) for pair in pairs):
        raise UntranslatableError(_UNKNOWN)
    require_round_trip(state, next_state, np.arange(np.prod(state.tensor.sizes)))

    rates = _exponents(since_start)[0][0, 0].ravel()
    _require_decay(since_start, lambda places: np.outer(places + 1, rates))
    _require_decay(until_end, lambda places: np.outer(places[::-1], rates))
    _require_decay(over_batch, lambda places: len(places) * rates)
    _require_decay(between, lambda places: np.multiply.outer(rates, _distances(places)))
    x, write, read = (build.reshape(part.value(), site.geometry.shape) for part in (values, keys, queries))
    steps = build.constant(np.ones(len(rates)))
    return build.apply(ops.SelectiveScan(), x, steps, build.constant(rates[:, None]), write, read)


def _operands(site: Site, op: str) -> tuple[Site, Site]:
    while site.op in VIEW_OPS | {"CONT"}:
        site = site.source(0)
    if site.op != op:
        raise UntranslatableError(_UNKNOWN)
    return site.source(0), site.source(1)


def _same_elements(first: Site, second: Site) -> bool:
    one, other = first.value(), second.value()
    if isinstance(one.op, ops.Rearrange) and isinstance(other.op, ops.Rearrange):
        return one.inputs == other.inputs and np.array_equal(one.op.index.ravel(), other.op.index.ravel())
    return build.reshape(one, other.shape) is other


def _distances(places: np.ndarray) -> np.ndarray:
    return np.where(places[:, None] >= places, places[:, None] - places, np.inf)


def _exponents(decay: Site) -> list[np.ndarray]:
    """EXP(SCALE(...(input))) -> what the exponent is in each trace."""
    site, scales = decay.root, np.ones(len(decay.versions))
    if site.op != "EXP":
        raise UntranslatableError(_UNKNOWN)
    while (site := site.source(0)).op == "SCALE" and not site.floats[1]:
        scales *= [np.frombuffer(version.params, np.float32)[0] for version in site.versions]
    return [scale * values for scale, values in zip(scales, site.input_values(), strict=True)]


def _require_decay(decay: Site, expected: Callable[[np.ndarray], np.ndarray]) -> None:
    for exponents, count in zip(_exponents(decay), decay.lifter.counts, strict=True):
        wanted = expected(np.arange(count))
        if wanted.size != exponents.size or not np.allclose(exponents.ravel(), wanted.ravel(), rtol=1e-5, atol=0):
            raise decay.refusal("it is not a fixed decay for each token that has passed")
