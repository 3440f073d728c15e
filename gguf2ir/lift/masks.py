"""Which keys each query sees, and with what bias, read from the values that llama.cpp's masks hold under probing."""

from collections.abc import Iterator

import numpy as np

from gguf2ir.errors import UnsupportedModelError
from gguf2ir.ggml import params
from gguf2ir.graph import build, ops
from gguf2ir.graph.nodes import Node
from gguf2ir.lift.site import VIEW_OPS, Site
from gguf2ir.trace.model import TracedModel
from gguf2ir.trace.traces import Leaf, Probe

_SPARSE_KEYS = "attention.indexer.top_k"
_COPIES = VIEW_OPS | {"CPY", "CONT"}
_COMPUTED = "it computes an attention mask or bias, which gguf2ir cannot follow"


def explain_mask(site: Site) -> tuple[ops.Mask, Node | None]:
    """The mask, and the `DistanceBias` that is added to it, if there is one."""
    site = _original(site)
    if site.op == "ADD":
        bias = _distance_bias(site)
        return _plain_mask(site.source(1)), bias
    return _plain_mask(site), None


def _original(site: Site) -> Site:
    while site.op in _COPIES and site.tensor.sizes == site.source(0).tensor.sizes:
        site = site.source(0)
    return site


def _plain_mask(site: Site) -> ops.Mask:
    site = _original(site)
    if site.op == "TOP_K_MASK":
        return _with_every_key_chosen(site)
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


def _with_every_key_chosen(site: Site) -> ops.Mask:
    """Sparse attention keeps the best keys, or blocks of keys. In a short enough context, that is all of them."""
    model, cells = site.lifter.model, site.tensor.sizes[0]
    kept = model.settings.get(_SPARSE_KEYS)
    block = site.source(3).tensor.sizes[0] if site.has(3) else 1
    if not isinstance(kept, int) or site.source(1).tensor.sizes[0] != min(kept, cells) // block:
        raise site.refusal("it chooses keys in a way that gguf2ir cannot follow")
    if model.context_length > (longest := kept // block * block):
        raise site.refusal(f"sparse attention is only exact for {longest} tokens; pass --context-length {longest}")
    return _mask_of_all_blocks(site) if site.has(3) else _plain_mask(site.source(0))


def _mask_of_all_blocks(site: Site) -> ops.Mask:
    """The blocks that a query may choose, and the cells that it keeps anyway, must be its whole past."""
    base, scores = site.source(0), site.source(2)
    if base.op != "FILL" or base.params(params.Fill).value or scores.op != "LIGHTNING_INDEXER" or not site.has(4):
        raise site.refusal(_COMPUTED)
    inputs = (source.input_values() for source in (scores.source(3), site.source(3), site.source(4)))
    for trace, eligible, blocks, extra in zip(site.lifter.traces, *inputs, strict=True):
        for token in () if trace.probe.start else trace.probe.positions:
            cells = np.append(blocks[0, 0][eligible[0, 0, token] > -np.inf], extra[0, 0, token])
            if site.lifter.model.window or set(cells[cells < site.tensor.sizes[0]]) != set(range(token + 1)):
                raise site.refusal("its blocks of keys do not cover each token's past")
    return ops.Mask()


def _distance_bias(total: Site) -> Node:
    """ADD(GET_ROWS(each token's table, distances), mask), with the heads moved outwards in between."""
    views, rows = [], total.source(0)
    while rows.op in _COPIES:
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
