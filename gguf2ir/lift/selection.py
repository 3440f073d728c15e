"""Sparse attention: an indexer scores the keys, or blocks of them, and each token attends only to the best.

If the context is so short that all are kept, the indexer is left out, and every backend can run the attention.
"""

import math

import numpy as np

from gguf2ir.ggml import params
from gguf2ir.graph import build, ops
from gguf2ir.graph.nodes import Limit, Node
from gguf2ir.lift.blocks import block_rows, cached_rows, sees_finished_blocks
from gguf2ir.lift.site import Site
from gguf2ir.trace.model import SPARSE_KEYS

_CANDIDATE_GROUPS = "attention.indexer.candidate_top_k_blocks"
_LEFT_OUT = "it leaves out the choice of keys that longer texts need. For more, export with a larger --context-length"
_UNKNOWN = "it chooses keys in a way that gguf2ir cannot follow"


def expect(site: Site, op: str) -> Site:
    """The op that made this value."""
    if site.origin.op != op:
        raise site.origin.refusal(_UNKNOWN)
    return site.origin


def indexer_of(chosen: Site) -> Site:
    scores = expect(chosen, "TOP_K").source(0).origin
    return expect(scores.source(0) if scores.op == "ADD" else scores, "LIGHTNING_INDEXER")


def dropped_keys(chosen: Site, period: int | None) -> Node | None:
    """For a choice among the tokens' own keys: in blocks of `period` that have a pooled key, or else one by one."""
    dropped = dropped_blocks(chosen, period, keys_in_block=period or 1)
    return dropped and _once(chosen, ops.DroppedKeys(period or 1), dropped)


def dropped_blocks(chosen: Site, period: int | None, keys_in_block: int = 1) -> Node | None:
    top = expect(chosen, "TOP_K")
    count = _count(top, SPARSE_KEYS, keys_in_block)
    candidates = _dropped_groups(top, period or 1, count)
    if _keeps_all(top, count, period or 1):
        return None
    return _once(top, ops.DroppedBlocks(period or 1, count), _scores(indexer_of(top), period, candidates))


def _keeps_all(top: Site, count: int, period: int) -> bool:
    """Whether the context has at most `count` finished blocks. The choice is then left out, which limits the graph."""
    most = (count + 1) * period - 1
    if keeps_all := top.lifter.model.context_length <= most:
        top.lifter.limits.add(Limit(most, False, _LEFT_OUT))
    return keeps_all


def _count(top: Site, setting: str, divisor: int = 1) -> int:
    """The traced cache is short, so the graph shows the count only if that is shorter still."""
    count = top.lifter.model.settings.get(setting, 0) // divisor
    if not count or top.tensor.sizes[0] != min(count, top.source(0).tensor.sizes[0]):
        raise top.refusal(_UNKNOWN)
    return int(count)


def _scores(indexer: Site, period: int | None, candidates: Node | None = None) -> Node:
    key = (_scores, indexer.index)
    if key not in indexer.lifter.shared:
        size, heads = indexer.source(0).tensor.sizes[:2]
        if not period:
            row = build.reshape(cached_rows(indexer.source(1), 2, 1, 3), (size,))
            keys = build.reshape(build.apply(ops.Blocks(1, 1), row, shape=(1, size)), (size,))
        elif sees_finished_blocks(indexer.source(3), period):
            keys = block_rows(indexer.source(1), period)
        else:
            raise indexer.refusal(_UNKNOWN)
        inputs = filter(None, (indexer.operand(0, (heads, size)), indexer.operand(2, (heads,)), keys, candidates))
        indexer.lifter.shared[key] = build.apply(ops.BlockScores(period or 1), *inputs, shape=(1,))
    scores: Node = indexer.lifter.shared[key]
    return scores


def _dropped_groups(top: Site, period: int, kept: int) -> Node | None:
    """An earlier indexer may narrow the choice to its best groups of blocks, by adding -inf to the others' scores."""
    total = top.source(0).origin
    if total.op != "ADD":
        return None
    by_group = expect(expect(total.source(1), "REPEAT").source(0), "SET_ROWS")
    inside, outside = (expect(by_group.source(slot), "FILL").params(params.Fill).value for slot in (0, 2))
    best = expect(by_group.source(1), "TOP_K")
    pinned = expect(best.source(0), "ADD")
    pooled = expect(pinned.source(0), "POOL_1D")
    is_average, group, step, padding = pooled.params(params.Pool1d)
    scores = pooled.source(0).origin
    indexer = expect(scores.source(0) if scores.op == "CONCAT" else scores, "LIGHTNING_INDEXER")
    count = _count(best, _CANDIDATE_GROUPS)
    if (inside, outside, is_average, step, padding) != (0, -math.inf, False, group, 0):
        raise total.refusal(_UNKNOWN)
    if _keeps_all(top, count * group, period):
        return None
    # With fewer candidates than it keeps, llama.cpp would fill up with any others.
    if (count - 1) * group + 1 < kept or not _marks_newest(pinned.source(1).origin, period, group):
        raise total.refusal(_UNKNOWN)
    return _once(best, ops.DroppedBlocks(period, count, group), _scores(indexer, period))


def _marks_newest(pins: Site, period: int, group: int) -> bool:
    for values, trace in zip(pins.input_values(), pins.lifter.traces, strict=True):
        newest = ((trace.probe.positions[:, None] + 1) // period - 1) // group
        is_newest = (np.arange(values.shape[-1]) == newest).ravel()
        if values.ravel()[~is_newest].any() or (values.ravel()[is_newest] < 1e20).any():
            return False
    return True


def _once(site: Site, op: ops.Op, source: Node) -> Node:
    """Layers that share a choice in llama.cpp share it here."""
    node: Node = site.lifter.shared.setdefault((op, source), build.apply(op, source))
    return node
