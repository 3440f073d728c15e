"""The driver, and a rule for each op of an encoder that computes. Elementwise ops and norms take the usual rules."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import cast, get_args

import numpy as np

from gguf2ir.errors import UnsupportedModelError
from gguf2ir.ggml import params
from gguf2ir.graph import build, ops
from gguf2ir.graph.nodes import Graph, Node
from gguf2ir.lift import rules  # noqa: F401  (registers them)
from gguf2ir.lift.geometry import UntranslatableError
from gguf2ir.lift.image.layout import MOVES, Layout, Rows
from gguf2ir.lift.image.positions import rotate, value_for_each_patch
from gguf2ir.lift.image.site import ImageSite, TracedEncoder
from gguf2ir.lift.site import RULES, Site
from gguf2ir.trace.images import ImageProbe, ImageTrace
from gguf2ir.trace.traces import Leaf, TracedTensor

PATCHES = "patches"
_POSITIONS_COMPARED = 4096


def lift_encoder(
    probes: Sequence[ImageProbe],
    traces: Sequence[ImageTrace],
    read_weight: Callable[[str], np.ndarray],
) -> Graph:
    """The graph takes `PATCHES`, and the probes' coordinates and masks. Several probes make it one for any size."""
    if len({tuple((tensor.op, tensor.sources) for tensor in trace.tensors) for trace in traces}) > 1:
        raise UnsupportedModelError("Cannot translate the projector: llama.cpp builds another graph for another size.")
    encoder = TracedEncoder(probes, traces, read_weight)
    site = ImageSite(encoder, 0)
    try:
        for index in range(len(traces[0].tensors)):
            site = ImageSite(encoder, index)
            if layout := _lift(site):
                layout.node.name = layout.node.name or site.tensor.name
                encoder.layouts[index] = layout
        return Graph({"embeddings": _in_output_order(site.rows(), probes)}, "embedding")
    except UntranslatableError as error:
        raise UnsupportedModelError(
            f"Cannot translate op {site.op} {site.tensor.name!r} of the projector: {error}; "
            "the text model still exports without --mmproj."
        ) from None


def _lift(site: ImageSite) -> Layout | None:
    """None for a tensor that is only read through those that use it."""
    if site.op == Leaf.INPUT:
        return _image(site)
    sources = [site.source(slot) for slot in range(len(site.tensor.sources)) if site.has(slot)]
    if site.op in MOVES or not any(source.sees_image for source in sources):
        return None
    if site.op not in _RULES:
        raise UntranslatableError("gguf2ir has no rule for this op yet")
    if site.tensor.base is not None:
        raise UntranslatableError("it changes a tensor in place")
    if len({version.params for version in site.versions}) > 1:
        raise UntranslatableError("its parameters change with the size of the image")
    return _RULES[site.op](site)


def _in_output_order(rows: Rows, probes: Sequence[ImageProbe]) -> Node:
    for probe, order in zip(probes, rows.orders, strict=True):
        if not np.array_equal(order, np.arange(len(order)) if probe.output_order is None else probe.output_order):
            if len(probes) > 1:
                raise UntranslatableError("its tokens are not in the order that GenAI expects")
            return build.apply(ops.Regroup(order), rows.node)
    return rows.node


def _image(site: ImageSite) -> Layout | None:
    """The input that holds the probes' pixels, normalized as GenAI will normalize them."""
    probes, places = site.encoder.probes, []
    for probe, seen in zip(probes, site.input_values(), strict=True):
        if seen.shape != (1, *probe.normalized.shape) or not np.allclose(seen[0], probe.normalized, 1e-5, 1e-5):
            return None
        place = np.full(seen.size, -1, np.int32)
        place[probe.patches.ravel()] = np.arange(probe.patches.size, dtype=np.int32)
        places.append(place)
    node = Node(ops.Input(PATCHES), (), probes[0].patches.shape[1:], per_token=True)
    return Layout(node, tuple(len(probe.patches) for probe in probes), lambda trace, at: places[trace][at])


def _shared_rule(site: ImageSite, *operands: Node) -> Node:
    """These rules ask a site only for its op, its parameters and its operands."""
    return RULES[site.op](cast("Site", replace(site, operands=operands)))


def _elementwise(site: ImageSite) -> Layout:
    layout = site.source(0).layout()
    return replace(layout, node=_shared_rule(site, layout.node))


def _along_rows(site: ImageSite) -> Layout:
    rows = site.source(0).rows()
    others = [rows.beside(site.source(1).rows())] if site.has(1) else []
    return rows.layout(_shared_rule(site, rows.node, *others))


def _binary(site: ImageSite) -> Layout:
    function, left, right = cast("ops.BinaryFunction", site.op.lower()), site.source(0), site.source(1)
    if right.sees_image:
        layout = left.layout()
        return replace(layout, node=build.binary(function, layout.node, _laid_out_alike(left, right)))
    rows = left.rows()
    if right.tensor.sizes in ((1, 1, 1, 1), (left.tensor.sizes[0], 1, 1, 1)):
        operand = build.constant(right.constant()[0])
    elif right.tensor.sizes == left.tensor.sizes and len(rows.node.shape) == 1:
        operand = value_for_each_patch(right, rows)
    else:
        raise UntranslatableError("it repeats its second operand in a way that gguf2ir does not know")
    return rows.layout(build.binary(function, rows.node, operand))


def _laid_out_alike(left: ImageSite, right: ImageSite) -> Node:
    first, second = left.layout(), right.layout()
    for trace, (one, other) in enumerate(zip(left.versions, right.versions, strict=True)):
        at = np.random.default_rng(0).integers(math.prod(one.sizes), size=_POSITIONS_COMPARED)
        is_alike = (one.sizes, first.counts, first.node.size) == (other.sizes, second.counts, second.node.size)
        if not is_alike or not np.array_equal(first.locate(trace, at), second.locate(trace, at)):
            raise UntranslatableError("its operands hold their patches in different places")
    return build.reshape(second.node, first.node.shape)


def _product(site: ImageSite) -> Layout:
    """A convolution has the patches first and the kernel second, which transposes its result."""
    transposed = site.source(0).sees_image
    weight, rows = site.source(transposed), site.source(not transposed).rows()
    columns, height, *outer = weight.tensor.sizes
    if outer != [1, 1] or rows.node.shape != (columns,) or (transposed and site.tensor.sizes[2:] != (1, 1)):
        raise UntranslatableError("it is no product of each patch with one matrix")
    if weight.op == Leaf.WEIGHT:
        product = build.apply(ops.Linear(ops.Rows(weight.tensor.name)), rows.node, shape=(height,))
    else:
        product = build.apply(ops.MatMul(), rows.node, build.constant(weight.constant()), shape=(height,))
    return rows.layout(product, transposed)


def _concat(site: ImageSite) -> Layout:
    first, second, axis = site.source(0), site.source(1), site.params(params.Concat).axis
    rows = (first if first.sees_image else second).rows()
    if axis == 0 and first.sees_image:
        return rows.layout(build.concat([rows.node, rows.beside(second.rows())], -1))
    if axis != 1 or len(rows.orders) > 1 or site.tensor.sizes[2:] != (1, 1):
        raise UntranslatableError("it joins its operands along an axis that gguf2ir does not know")
    added, [order] = (second if first.sees_image else first).constant(), rows.orders
    parts = [order, len(order) + np.arange(len(added))]
    longer = Rows(
        build.apply(ops.AppendTokens(added), rows.node), (np.concatenate(parts[:: 1 if first.sees_image else -1]),)
    )
    return longer.layout(longer.node)


def _pool(site: ImageSite) -> Layout:
    is_average, window, strides, padding = site.params(params.Pool2d)
    if any(padding) or site.tensor.sizes[3] > 1:
        raise UntranslatableError("it pools with padding, or several images")

    def windows(source: TracedTensor) -> tuple[np.ndarray, np.ndarray]:
        width, height, channels, _ = source.sizes
        tops, lefts = (np.arange(0, side - window[axis] + 1, strides[axis]) for axis, side in ((1, height), (0, width)))
        within = np.add.outer(np.arange(window[1]) * width, np.arange(window[0])).ravel()
        return np.add.outer(tops * width, lefts).ravel(), np.add.outer(within, np.arange(channels) * width * height)

    rows = site.source(0).rows(windows)
    pooled = build.reduce(ops.Reduce("mean" if is_average else "max", 0), rows.node)
    return rows.layout(build.reshape(pooled, pooled.shape[1:]), transposed=True)


def _attention(site: ImageSite) -> Layout:
    scale, max_bias, softcap = site.params(params.FlashAttention)

    def by_head(source: TracedTensor) -> tuple[np.ndarray, np.ndarray]:
        size, tokens, heads, _ = source.sizes
        return np.arange(tokens) * size, np.add.outer(np.arange(heads) * tokens * size, np.arange(size))

    queries, *others = (site.source(slot).rows(by_head) for slot in range(3))
    keys, values = map(queries.beside, others)
    if max_bias or softcap or site.has(4) or site.tensor.sizes[3] > 1 or keys.shape != queries.node.shape:
        raise UntranslatableError("it has ALiBi, a cap, sinks, a batch, or fewer heads for its keys")
    op = ops.PatchAttention(scale, _mask(site, queries))
    return queries.layout(build.apply(op, queries.node, keys, values, shape=values.shape))


def _mask(site: ImageSite, rows: Rows) -> str | None:
    """The first given mask that is libmtmd's. Even one that hides nothing here keeps several images apart."""
    probes = site.encoder.probes
    if not site.has(3) and not probes[0].masks:
        return None
    seen = site.source(3).input_values() if site.has(3) else [np.zeros(1)] * len(probes)
    for name in probes[0].masks:
        groups = (probe.masks[name][order] for probe, order in zip(probes, rows.orders, strict=True))
        given = (np.where(group[:, None] == group, 0, -np.inf) for group in groups)
        if all((ours == theirs).all() for ours, theirs in zip(given, seen, strict=True)):
            return name
    raise UntranslatableError("its mask is none of those that GenAI gives")


_RULES: dict[str, Callable[[ImageSite], Layout]] = {
    **dict.fromkeys((*map(str.upper, get_args(ops.UnaryFunction)), "SCALE", "CLAMP", "LEAKY_RELU"), _elementwise),
    **dict.fromkeys(("NORM", "RMS_NORM", "L2_NORM"), _along_rows),
    **dict.fromkeys(("SWIGLU", "SWIGLU_CLAMP", "GEGLU", "GEGLU_ERF", "GEGLU_QUICK", "REGLU"), _along_rows),
    **dict.fromkeys(("ADD", "SUB", "MUL", "DIV"), _binary),
    "CONCAT": _concat,
    "FLASH_ATTN_EXT": _attention,
    "MUL_MAT": _product,
    "POOL_2D": _pool,
    "ROPE": rotate,
}
