"""Convolutions and recurrences, lifted together with the reading and writing of their state.

llama.cpp reads a state from a row of a cache and copies the next one back. Each rule checks that round trip.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from gguf2ir.ggml import params
from gguf2ir.graph import build, ops
from gguf2ir.graph.nodes import Node
from gguf2ir.lift.geometry import UntranslatableError, addresses
from gguf2ir.lift.site import VIEW_OPS, Site, rule
from gguf2ir.trace.traces import Leaf

# Their result is the tokens' outputs, followed by the next state.
STATE_APPENDING_OPS = frozenset({"GATED_DELTA_NET", "SSM_SCAN", "RWKV_WKV6", "RWKV_WKV7", "GATED_LINEAR_ATTN"})
_UNKNOWN_LINEAR_ATTENTION = "it multiplies tokens with a state, but is not a linear attention that gguf2ir knows"


def delayed_input(concat: Site) -> Node:
    """The value of CONCAT(state, x) along the tokens, where the state is the last few x."""
    return build.delayed(_remembered_input(concat), concat.delay)


@rule("SSM_CONV")
def _convolution(site: Site) -> Node:
    history = replace(site.source(0), delay=0)
    if history.op != "CONCAT" or history.geometry.token_axis != 3:
        raise UntranslatableError("it does not follow a state and the new tokens")
    kernel = replace(site, delay=0).operand(1, site.source(1).geometry.sizes[2:])
    return build.convolve(_remembered_input(history), kernel, site.delay)


def _remembered_input(concat: Site) -> Node:
    concat = replace(concat, delay=0)
    x, geometry = concat.operand(1), concat.geometry
    axis = geometry.token_axis
    if axis is None or geometry.sizes[axis] != 1 or concat.source(1).geometry.extra or not geometry.extra:
        raise UntranslatableError("it joins tokens to something other than a state")
    state_sizes = concat.source(0).tensor.sizes[::-1]
    strides = concat.strided.strides
    latest = addresses(state_sizes, concat.strided) + concat.lifter.counts[0] * strides[axis]
    _require_round_trip(concat.source(0), concat, latest.ravel())
    return x


@rule("GATED_DELTA_NET")
def _delta_net(site: Site) -> Node:
    heads, size = site.source(2).geometry.sizes[2:]
    # Value heads take the query and key heads in turn.
    query, key = (
        build.tile(site.operand(slot, site.source(slot).geometry.sizes[2:]), (heads, size)) for slot in (0, 1)
    )
    value = site.operand(2, (heads, size))
    decay = site.operand(3, (heads, site.source(3).tensor.sizes[0]))
    require_appended_state(site, site.source(5), value.size, heads * size * size)
    return build.apply(ops.DeltaNet(), query, key, value, decay, site.operand(4, (heads,)))


@rule("SSM_SCAN")
def _selective_scan(site: Site) -> Node:
    heads, size = site.source(1).geometry.sizes[2:]
    groups, width = site.source(4).geometry.sizes[2:]
    require_appended_state(site, site.source(0), heads * size, heads * size * width)
    return build.apply(
        ops.SelectiveScan(),
        site.operand(1, (heads, size)),
        build.unary("softplus", site.operand(2, (heads,))),
        site.operand(3, (heads, site.source(3).tensor.sizes[0])),
        site.operand(4, (groups, width)),
        site.operand(5, (groups, width)),
    )


def require_appended_state(site: Site, state: Site, output_size: int, state_size: int) -> None:
    start = output_size * site.lifter.counts[0]
    _require_round_trip(state, site, np.arange(start, start + state_size))


def _require_round_trip(state: Site, producer: Site, next_state: np.ndarray) -> None:
    """The elements `next_state` of `producer` must be copied to the place that `state` is read from."""
    cache = state_cache(state)
    if cache.op != Leaf.CACHE:
        raise UntranslatableError(f"its state comes from {cache.describe()} and not from a cache")
    row = cache.tensor.sizes[0]
    read_from = elements(state)[: len(next_state)] % row
    for writer in cache.writers():
        if writer.op == "CPY" and writer.source(0).root.index == producer.index:
            written_to = elements(writer.source(1)) % row
            if np.array_equal(elements(writer.source(0)), next_state) and np.array_equal(written_to, read_from):
                return
    raise UntranslatableError("its next state is not stored where the last one is read")


def state_cache(state: Site) -> Site:
    return state.root.source(0).root if state.root.op == "GET_ROWS" else state.root


def elements(site: Site) -> np.ndarray:
    return addresses(site.tensor.sizes[::-1], site.strided).ravel()


def is_linear_attention(site: Site) -> bool:
    return (
        site.op == "ADD" and site.source(0).op == "MUL_MAT" and state_cache(site.source(0).source(0)).op == Leaf.CACHE
    )


def linear_attention(site: Site) -> Node:
    """With a fixed decay for each head. llama.cpp computes it a batch at a time:

        output = state · (q ⊙ decay since the batch began)  +  vᵀ · ((k · q) ⊙ decay between tokens)
        state  = state ⊙ decay over the batch  +  (k ⊙ decay until the batch ends)ᵀ · v

    Token by token, that is a state space model whose step is always one.
    """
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
        raise UntranslatableError(_UNKNOWN_LINEAR_ATTENTION)
    _require_round_trip(state, next_state, np.arange(np.prod(state.tensor.sizes)))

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
        raise UntranslatableError(_UNKNOWN_LINEAR_ATTENTION)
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
        raise UntranslatableError(_UNKNOWN_LINEAR_ATTENTION)
    while (site := site.source(0)).op == "SCALE" and not site.params(params.Scale).bias:
        scales *= [params.read(params.Scale, version.params).scale for version in site.versions]
    return [scale * values for scale, values in zip(scales, site.input_values(), strict=True)]


def _require_decay(decay: Site, expected: Callable[[np.ndarray], np.ndarray]) -> None:
    for exponents, count in zip(_exponents(decay), decay.lifter.counts, strict=True):
        wanted = expected(np.arange(count))
        if wanted.size != exponents.size or not np.allclose(exponents.ravel(), wanted.ravel(), rtol=1e-5, atol=0):
            raise decay.refusal("it is not a fixed decay for each token that has passed")
