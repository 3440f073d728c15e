"""Which keys each query sees, and with what bias, read from the values that llama.cpp's masks hold under probing."""

from collections.abc import Iterator

import numpy as np

from gguf2ir.errors import UnsupportedModelError
from gguf2ir.ggml import params
from gguf2ir.graph import build, ops
from gguf2ir.graph.nodes import Node
from gguf2ir.lift import selection
from gguf2ir.lift.blocks import sees_finished_blocks
from gguf2ir.lift.site import COPYING_OPS, Site
from gguf2ir.trace.model import TracedModel
from gguf2ir.trace.traces import Leaf, Probe

_COMPUTED = "it computes an attention mask or bias, which gguf2ir cannot follow"


def explain_mask(site: Site) -> tuple[ops.Mask, Node | None]:
    """The mask, and the `DistanceBias` or `DroppedKeys` that goes with it, if there is one."""
    site = _original(site)
    if site.op == "TOP_K_MASK":
        return _sparse_mask(site)
    if site.op == "ADD":
        bias = _distance_bias(site)
        return plain_mask(site.source(1)), bias
    return plain_mask(site), None


def _original(site: Site) -> Site:
    while site.op in COPYING_OPS and site.tensor.sizes == site.source(0).tensor.sizes:
        site = site.source(0)
    return site


def plain_mask(site: Site) -> ops.Mask:
    site = _original(site)
    if site.op != Leaf.INPUT:
        raise site.refusal(_COMPUTED)
    key = (ops.Mask, site.index)
    if key not in site.lifter.shared:
        site.lifter.shared[key] = _fit_mask(site)
    mask: ops.Mask = site.lifter.shared[key]
    if not mask.causal and site.lifter.model.task == "text-generation":
        raise UnsupportedModelError(
            "This model is not causal: its tokens attend to later ones, so LLMPipeline cannot generate with it."
        )
    return mask


def _fit_mask(site: Site) -> ops.Mask:
    """The one mask that fits every trace."""
    seen = list(zip(site.input_values(), site.lifter.traces, strict=True))
    for mask in _possible_masks(site.lifter.model):
        if all(_fits(mask, values, trace.probe) for values, trace in seen):
            return mask
    raise site.refusal("it is neither a causal nor a windowed, chunked or ALiBi mask")


def _possible_masks(model: TracedModel) -> Iterator[ops.Mask]:
    window = model.window
    if model.batch == "two-way image":
        yield ops.Mask(two_way_images=True)
        yield ops.Mask(window=window or None, two_way_images=True)
    for holds_distance in (False, True):
        for causal in (True, False):
            yield ops.Mask(causal, holds_distance=holds_distance)
            if window:
                yield ops.Mask(causal, window, holds_distance=holds_distance)
                yield ops.Mask(causal, chunk=window, holds_distance=holds_distance)
                yield ops.Mask(causal, window // 2 + 1, holds_distance=holds_distance)


def _fits(mask: ops.Mask, values: np.ndarray, probe: Probe) -> bool:
    """Cache cells lie in no fixed order, so rows are compared sorted."""
    rows = values.reshape(-1, values.shape[-1])
    if len(rows) != len(probe.tokens):
        return False
    for query, row in zip(probe.positions, rows, strict=True):
        distance = abs(query - probe.keys[mask.allows(query, probe.keys)])
        with np.errstate(over="ignore"):  # In float16 a far key's distance is infinite, as it is in llama.cpp.
            expected = (-distance * mask.holds_distance).astype(row.dtype)
        if not np.array_equal(np.sort(row[row > -np.inf]), np.sort(expected[expected > -np.inf])):
            return False
    return True


def _sparse_mask(site: Site) -> tuple[ops.Mask, Node | None]:
    """TOP_K_MASK(mask, chosen keys), or TOP_K_MASK(zeros, chosen blocks, scores, each block's cells, other cells)."""
    if not site.has(3):
        mask, indexer = plain_mask(site.source(0)), selection.indexer_of(site.source(1))
        if mask != ops.Mask() or plain_mask(indexer.source(3)) != mask:
            raise site.refusal(_COMPUTED)
        return mask, selection.dropped_keys(site.source(1), period=None)
    base, scores, period = site.source(0), site.source(2), site.source(3).tensor.sizes[0]
    is_plain = base.op == "FILL" and not base.params(params.Fill).value and not site.lifter.model.window
    if not is_plain or scores != selection.indexer_of(site.source(1)) or not site.has(4):
        raise site.refusal(_COMPUTED)
    cells = (source.input_values() for source in (site.source(3), site.source(4)))
    for trace, blocks, others in zip(site.lifter.traces, *cells, strict=True):
        for row, position in enumerate(trace.probe.positions if trace.probe.has_whole_past else ()):
            found = np.append(blocks[0, 0, : (position + 1) // period], others[0, 0, row])
            if set(found[found < trace.tensors[site.index].sizes[0]]) != set(range(position + 1)):
                raise site.refusal("its blocks of keys do not cover each token's past")
    if not sees_finished_blocks(scores.source(3), period):
        raise site.refusal(_COMPUTED)
    return ops.Mask(), selection.dropped_keys(site.source(1), period)


def _distance_bias(total: Site) -> Node:
    """ADD(GET_ROWS(each token's table, distances), mask), with the heads moved outwards in between."""
    views, rows = [], total.source(0)
    while rows.op in COPYING_OPS:
        views.append(rows)
        rows = rows.source(0)
    heads, cells, count, _ = rows.tensor.sizes
    layouts = {(view.tensor.sizes, view.tensor.strides[:3]) for view in views if view.op == "PERMUTE"}
    if rows.op != "GET_ROWS" or layouts != {((cells, count, heads, 1), (heads, heads * cells, 1))}:
        raise total.refusal(_COMPUTED)
    farthest = rows.source(0).tensor.sizes[1] - 1
    for values, trace in zip(rows.source(1).input_values(), total.lifter.traces, strict=True):
        for query, row in zip(trace.probe.positions, values.reshape(-1, cells), strict=True):
            distances = query - trace.probe.keys
            if sorted(row[row != farthest]) != sorted(distances[(distances >= 0) & (distances < farthest)]):
                raise rows.source(1).refusal("it is not the distance from each query to each key")
    table = rows.operand(0, (farthest + 1, heads))
    return build.apply(ops.DistanceBias(), build.rearrange(table, build.places(table.shape).T))
