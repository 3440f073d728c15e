"""What a cache holds: a row for each token, or a row for each block of tokens.

llama.cpp computes a block's row in the batch that finishes the block, from rows that it picks by index. That part of
the graph is lifted from traces of its own, with blocks in the place of tokens.
"""

import math
from collections.abc import Iterator

import numpy as np

from gguf2ir.ggml import params
from gguf2ir.graph import build, ops
from gguf2ir.graph.nodes import Node
from gguf2ir.lift.geometry import Strided, addresses
from gguf2ir.lift.site import Lifter, Site, require_one_graph
from gguf2ir.trace.traces import Leaf, Trace

_NOT_BY_BLOCK = "it is not filled by one write for each block of tokens"
_NOT_THE_LAST_TOKENS = "it does not pick the last tokens of each block"


def cached_rows(view: Site, head_axis: int, cell_axis: int, feature_axis: int) -> Node:
    """What one token adds to this view of a cache, as [heads, size]. Axes are in NumPy's order."""
    cache = view.root
    writers = cache.writers()
    if [writer.op for writer in writers] != ["SET_ROWS"] or writers[0].source(1).op != Leaf.INPUT:
        raise cache.refusal("it is not filled by one write for each token")
    width, cells = cache.tensor.sizes[:2]
    written = writers[0].operand(0, (width,))
    sizes, (strides, offset) = view.tensor.sizes[::-1], view.strided
    in_cell = Strided((strides[head_axis], strides[feature_axis]), offset)
    index = addresses((sizes[head_axis], sizes[feature_axis]), in_cell)
    if strides[cell_axis] == width and index.max() < width and writers[0].tensor.sizes[0] == width:
        return build.rearrange(written, index)
    if strides[cell_axis] == 1 and not (index % cells).any() and writers[0].tensor.sizes[0] == 1:
        return build.rearrange(written, index // cells)
    raise cache.refusal("it is not read cell by cell")


def sees_finished_blocks(mask: Site, period: int) -> bool:
    """Whether this input shows each token the blocks that end at it or before, and no others."""
    for values, trace in zip(mask.input_values(), mask.lifter.traces, strict=True):
        is_seen = np.arange(values.shape[-1]) < (trace.probe.positions[:, None] + 1) // period
        if trace.probe.has_whole_past and not np.array_equal(values.ravel(), np.where(is_seen, 0, -np.inf).ravel()):
            return False
    return True


def block_rows(view: Site, period: int) -> Node:
    """For each block, the row [size] that this view reads of a cache, directly or through a list of cells."""
    cells = None
    if view.root.op == "GET_ROWS":
        view, cells = view.root.source(0), view.root.source(1)
    cache, (size, *outer) = view.root, view.tensor.sizes
    width = cache.tensor.sizes[0]
    writers = [writer for writer in cache.writers() if writer.op == "SET_ROWS"]
    step = next((stride for count, stride in zip(outer, view.tensor.strides[1:], strict=True) if count > 1), width)
    if cache.op != Leaf.CACHE or not writers or step != width:
        raise cache.refusal(_NOT_BY_BLOCK)
    writer = writers[-1]
    first = view.tensor.offset - writer.tensor.offset
    if not 0 <= first <= writer.tensor.sizes[0] - size:
        raise cache.refusal(_NOT_BY_BLOCK)
    key = (block_rows, writer.index, period)
    if key not in view.lifter.shared:
        view.lifter.shared[key] = _written_rows(writer, period, cells)
    return build.rearrange(view.lifter.shared[key], first + np.arange(size))


def _written_rows(writer: Site, period: int, cells: Site | None) -> Node:
    lifter = _block_lifter(writer, period)
    places = Site(lifter, writer.index).source(1).root.input_values()
    for written, trace in zip(places, lifter.traces, strict=True):
        blocks = trace.probe.finished_blocks(period)
        read = trace.inputs[cells.index].ravel()[blocks] if cells else blocks
        if not np.array_equal(written.ravel()[: len(blocks)], read):
            raise writer.refusal(_NOT_BY_BLOCK)
    rows = Site(lifter, writer.source(0).index)
    for picked in set(_picks(rows)):
        lifter.outcomes[picked.index, 0] = build.reshape(_members(picked, writer.lifter), picked.geometry.shape)
    return build.reshape(rows.value(), writer.tensor.sizes[:1])


def _block_lifter(writer: Site, period: int) -> Lifter:
    """On batches that finish the first block and a later one. Each writes one row, or else their numbers differ."""
    model, shared = writer.lifter.model, writer.lifter.shared
    for later_count in (2, 6):
        key = (_block_lifter, period, later_count)
        if key not in shared:
            later_end = period * (2 + later_count // period)
            probes = ((2, max(period - 2, 0)), (later_count, later_end - later_count))
            shared[key] = model.record([model.probe_after_whole_past(*probe) for probe in probes])
            require_one_graph([writer.lifter.traces[0], *shared[key]])
        traces: list[Trace] = shared[key]
        counts = tuple(math.prod(trace.tensors[writer.source(1).index].sizes) for trace in traces)
        if counts == (1, 1) or counts[0] < counts[1]:
            return Lifter(model, traces, period, counts)
    raise writer.refusal(_NOT_BY_BLOCK)


def _picks(site: Site) -> Iterator[Site]:
    """Where tokens' rows enter what is computed for blocks."""
    pending, seen = [site], set()
    while pending:
        if (site := pending.pop()) not in seen:
            seen.add(site)
            if site.op == "GET_ROWS":
                yield site
            else:
                pending += [site.source(slot) for slot in range(len(site.tensor.sources)) if site.has(slot)]


def _members(picked: Site, by_token: Lifter) -> Node:
    """GET_ROWS(a cache of tokens' rows), or GET_ROWS(CONCAT(such a cache, the batch's rows, perhaps a filler))."""
    lifter, period = picked.lifter, picked.lifter.period
    assert period
    data, filler = picked.source(0), None
    if data.op == "CONCAT" and data.source(1).root.op == "FILL" and data.source(0).op == "CONCAT":
        data, filler = data.source(0), data.source(1).root.params(params.Fill).value
    view, new = (data.source(0), data.source(1)) if data.op == "CONCAT" else (data, None)
    length = picked.tensor.sizes[1] // lifter.counts[0]
    writers = [writer for writer in view.writers() if writer.op == "SET_ROWS"]
    if view.root.op != Leaf.CACHE or not writers or (length > period and filler is None):
        raise picked.refusal(_NOT_THE_LAST_TOKENS)
    stored = writers[0].source(0).root
    x = stored.source(0).root if new and stored.op == "GET_ROWS" else stored
    is_complete = x == new.root if new else writers[0].index < picked.index
    if not is_complete or not any(_picks_last(picked, writers[0], view, ring, length) for ring in (length, None)):
        raise picked.refusal(_NOT_THE_LAST_TOKENS)
    columns = view.tensor.offset + np.arange(view.tensor.sizes[0])
    rows = build.rearrange(Site(by_token, x.index).value(), columns)
    if not rows.per_token and length == period:
        return build.tile(build.reshape(rows, (1, rows.size)), (length, rows.size))
    return build.apply(ops.Blocks(period, length, filler or 0.0), rows, shape=(length, rows.size))


def _picks_last(picked: Site, writer: Site, cache: Site, ring: int | None, length: int) -> bool:
    """If the cache holds each token in the row of its position, modulo `ring`."""
    period, stored, is_joined = picked.lifter.period, writer.source(0).root, picked.source(0).op == "CONCAT"
    assert period
    for trace, picks in zip(picked.lifter.traces, picked.source(1).root.input_values(), strict=True):
        probe, cached = trace.probe, trace.tensors[cache.index].sizes[1]
        kept = trace.inputs[stored.source(1).index].ravel() if stored.op == "GET_ROWS" else slice(None)
        if not np.array_equal(trace.inputs[writer.source(1).index].ravel(), probe.positions[kept] % (ring or cached)):
            return False
        members = ((probe.finished_blocks(period)[:, None] + 1) * period - length + np.arange(length)).ravel()
        expected = np.where(
            is_joined & (members >= probe.start), cached + members - probe.start, members % (ring or cached)
        )
        expected[members < 0] = cached + len(probe.tokens)
        if not np.array_equal(picks.ravel()[: len(expected)], expected):
            return False
    return True
