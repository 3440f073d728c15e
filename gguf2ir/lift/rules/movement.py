"""Leaves, and ops that move data without computing."""

from dataclasses import replace

import numpy as np

from gguf2ir.ggml import params
from gguf2ir.graph import build, ops
from gguf2ir.graph.nodes import Node
from gguf2ir.lift.geometry import Strided, UntranslatableError, contiguous_strides, map_view
from gguf2ir.lift.rules.recurrent import STATE_APPENDING_OPS, delayed_input
from gguf2ir.lift.rules.rwkv import token_shift
from gguf2ir.lift.site import VIEW_OPS, Site, rule
from gguf2ir.trace.traces import Leaf


@rule(Leaf.WEIGHT)
def _weight(site: Site) -> Node:
    return build.constant(site.lifter.model.read_weight(site.tensor.name))


@rule(Leaf.CACHE)
def _cache(site: Site) -> Node:
    if (values := site.lifter.traces[0].inputs.get(site.index)) is not None and not site.writers():
        with np.errstate(all="ignore"):
            if np.allclose(values[0, 0] @ values[0, 0].T, np.eye(values.shape[-1]), atol=1e-5):  # a fixed rotation
                return build.constant(values)
    raise UntranslatableError("it is used by something other than attention, a convolution or a known recurrence")


@rule(*VIEW_OPS)
def _view(site: Site) -> Node:
    root = site.root
    if root.op == Leaf.CACHE:
        root.value()  # This refuses all but a fixed matrix.
    if not is_contiguous(root):
        raise UntranslatableError("it views a tensor that is not contiguous")
    views = (
        Strided(view.strides[::-1], view.offset - base.offset)
        for view, base in zip(site.versions, root.versions, strict=True)
    )
    return _read(site, tuple(views), root)


@rule("CONT", "DUP", "CPY")
def _copy(site: Site) -> Node:
    """The source's elements in order, perhaps in another shape and type. Narrower floats are not imitated."""
    site.operand(0)
    views = (Strided(contiguous_strides(version.sizes[::-1]), 0) for version in site.versions)
    value = _read(site, tuple(views), site.source(0))
    integer = site.tensor.dtype in ("I32", "I64")
    return value if value.integer == integer else build.apply(ops.Cast(), value, integer=integer)


def is_contiguous(site: Site) -> bool:
    sizes = site.tensor.sizes[::-1]
    steps = zip(sizes, site.strided.strides, contiguous_strides(sizes), strict=True)
    return all(size == 1 or stride == expected for size, stride, expected in steps)


def _read(site: Site, views: tuple[Strided, ...], root: Site) -> Node:
    if 0 in site.tensor.sizes:
        raise UntranslatableError("it is empty")
    root.value()  # Its own refusal says more than a view's would.
    index, delay = map_view(site.lifter.counts, views, site.geometry, root.geometry, root.op not in STATE_APPENDING_OPS)
    return build.rearrange(replace(root, delay=site.delay + delay).value(), index)


@rule("CONCAT")
def _concat(site: Site) -> Node:
    axis = 3 - site.params(params.Concat).axis
    geometry = site.geometry
    if axis == geometry.token_axis:
        return delayed_input(site) if geometry.extra else token_shift(site)
    sources = [site.source(slot) for slot in (0, 1) if 0 not in site.source(slot).tensor.sizes]
    if len(sources) == 1:
        return sources[0].value()
    parts = [site.operand(slot, geometry.squeeze(site.source(slot).geometry.sizes)) for slot in (0, 1)]
    return build.concat(parts, sum(size != 1 for size in geometry.sizes[:axis]))


@rule("REPEAT")
def _repeat(site: Site) -> Node:
    require_same_tokens(site, site.source(0))
    return build.tile(site.operand(0, site.source(0).geometry.sizes), site.geometry.sizes)


@rule("FILL")
def _fill(site: Site) -> Node:
    if site.root.tensor.base is not None and site.source(0).root.op == Leaf.CACHE:
        raise UntranslatableError("it clears a cache")
    return build.constant(np.full(site.geometry.shape, site.params(params.Fill).value, np.float32))


@rule("ARANGE")
def _arange(site: Site) -> Node:
    start, _, step = site.params(params.Arange)
    return build.constant(start + step * np.arange(site.tensor.sizes[0], dtype=np.float32))


@rule("PAD")
def _pad(site: Site) -> Node:
    source = site.source(0).geometry
    pad = site.params(params.Pad)
    margins = np.array(pad.margins)[::-1]
    if pad.circular or (source.token_axis is not None and margins[source.token_axis].any()):
        raise UntranslatableError("its padding is circular, or along the token axis")
    value = site.operand(0, site.geometry.squeeze(source.sizes))
    for axis, (before, after) in enumerate(margins.tolist()):
        if before or after:
            kept = sum(size != 1 for size in site.geometry.sizes[:axis])
            head, tail = (np.zeros((*value.shape[:kept], n, *value.shape[kept + 1 :])) for n in (before, after))
            parts = [build.constant(head), value, build.constant(tail)]
            value = build.concat([part for part in parts if part.size], kept)
    return value


def require_same_tokens(site: Site, source: Site) -> None:
    """ggml repeats a smaller operand to fit; that must leave each token with its own values."""
    result, operand = site.geometry, source.geometry
    if operand.token_axis is None:
        fits = result.token_axis is None or result.sizes[result.token_axis] % operand.sizes[result.token_axis] == 0
    else:
        axis = operand.token_axis
        fits = (axis, operand.sizes[axis], operand.extra) == (result.token_axis, result.sizes[axis], result.extra)
    if not fits:
        raise UntranslatableError("its operands hold their tokens in different places")
