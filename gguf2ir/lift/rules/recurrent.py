"""Convolutions and recurrences, lifted together with the reading and writing of their state.

llama.cpp reads a state from a row of a cache and copies the next one back. Each rule checks that round trip.
"""

from dataclasses import replace

import numpy as np

from gguf2ir.graph import build, ops
from gguf2ir.graph.nodes import Node
from gguf2ir.lift.geometry import UntranslatableError, addresses
from gguf2ir.lift.site import Site, rule
from gguf2ir.trace.traces import Leaf

# Their result is the tokens' outputs, followed by the next state.
STATE_APPENDING_OPS = frozenset({"GATED_DELTA_NET", "SSM_SCAN"})


def delayed_input(concat: Site) -> Node:
    """The value of CONCAT(state, x) along the tokens, where the state is the last few x."""
    x = _remembered_input(concat)
    if not concat.delay:
        return x
    last_only = build.constant(np.ones((x.size, 1)))
    return _convolve(x, last_only, concat.delay)


@rule("SSM_CONV")
def _convolution(site: Site) -> Node:
    history = replace(site.source(0), delay=0)
    if history.op != "CONCAT" or history.geometry.token_axis != 3:
        raise UntranslatableError("it does not follow a state and the new tokens")
    kernel = replace(site, delay=0).operand(1, site.source(1).geometry.sizes[2:])
    return _convolve(_remembered_input(history), kernel, site.delay)


def _convolve(x: Node, kernel: Node, delay: int) -> Node:
    if delay:
        kernel = build.concat([kernel, build.constant(np.zeros((x.size, delay)))], axis=1)
    return build.apply(ops.CausalConv(), build.reshape(x, (x.size,)), kernel)


def _remembered_input(concat: Site) -> Node:
    concat = replace(concat, delay=0)
    x, geometry = concat.operand(1), concat.geometry
    axis = geometry.token_axis
    if axis is None or geometry.sizes[axis] != 1 or concat.source(1).geometry.extra or not geometry.extra:
        raise UntranslatableError("it joins tokens to something other than a state")
    state_sizes = concat.source(0).tensor.sizes[::-1]
    strides = concat.strided.strides
    latest = addresses(state_sizes, concat.strided) + concat.lifter.counts[0] * strides[axis]
    require_round_trip(concat.source(0), concat, latest.ravel())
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
    _require_appended_state(site, site.source(5), value.size, heads * size * size)
    return build.apply(ops.DeltaNet(), query, key, value, decay, site.operand(4, (heads,)))


@rule("SSM_SCAN")
def _selective_scan(site: Site) -> Node:
    heads, size = site.source(1).geometry.sizes[2:]
    groups, width = site.source(4).geometry.sizes[2:]
    _require_appended_state(site, site.source(0), heads * size, heads * size * width)
    return build.apply(
        ops.SelectiveScan(),
        site.operand(1, (heads, size)),
        build.unary("softplus", site.operand(2, (heads,))),
        site.operand(3, (heads, site.source(3).tensor.sizes[0])),
        site.operand(4, (groups, width)),
        site.operand(5, (groups, width)),
    )


def _require_appended_state(site: Site, state: Site, output_size: int, state_size: int) -> None:
    start = output_size * site.lifter.counts[0]
    require_round_trip(state, site, np.arange(start, start + state_size))


def require_round_trip(state: Site, producer: Site, next_state: np.ndarray) -> None:
    """The elements `next_state` of `producer` must be copied to the place that `state` is read from."""
    cache = state_cache(state)
    if cache.op != Leaf.CACHE:
        raise UntranslatableError(f"its state comes from {cache.describe()} and not from a cache")
    row = cache.tensor.sizes[0]
    read_from = _elements(state)[: len(next_state)] % row
    for writer in cache.writers():
        if writer.op == "CPY" and writer.source(0).root.index == producer.index:
            written_to = _elements(writer.source(1)) % row
            if np.array_equal(_elements(writer.source(0)), next_state) and np.array_equal(written_to, read_from):
                return
    raise UntranslatableError("its next state is not stored where the last one is read")


def state_cache(state: Site) -> Site:
    return state.root.source(0).root if state.root.op == "GET_ROWS" else state.root


def _elements(site: Site) -> np.ndarray:
    return addresses(site.tensor.sizes[::-1], site.strided).ravel()
