"""The ways in which an encoder tells a patch where it lies: learned tables, and rotations by its row and column."""

import math

import numpy as np

from gguf2ir.ggml import params
from gguf2ir.graph import build, ops
from gguf2ir.graph.nodes import Node
from gguf2ir.lift.geometry import UntranslatableError
from gguf2ir.lift.image.layout import Layout, Rows
from gguf2ir.lift.image.site import ImageSite
from gguf2ir.trace.traces import Leaf

MOST_PATCHES_ALONG_A_SIDE = 4096
_HALVES, _VISION = 2, 24  # modes of RoPE
_BILINEAR_WITH_ALIGNED_CORNERS = 1 | 1 << 8


def value_for_each_patch(site: ImageSite, rows: Rows) -> Node:
    """A tensor that does not depend on the pixels, and has a row for each of `rows`."""
    width = rows.node.size
    if len(rows.orders) == 1:
        return Node(ops.TokenConstants(site.constant()[np.argsort(rows.orders[0])]), (), (width,), per_token=True)
    places = [site.follow(trace, build.places((len(order), width))) for trace, order in enumerate(rows.orders)]
    if site.root.op == "UPSCALE":
        return _resized_table(site.root, rows, places)
    name = site.root.tensor.name
    is_table = site.root.op == Leaf.WEIGHT and site.root.tensor.sizes[0] == width
    if not is_table or not all((each == each[:, :1] // width * width + np.arange(width)).all() for each in places):
        raise UntranslatableError("it adds something to each patch that is no row of a table")
    first, height = int(places[0].min()) // width, site.root.tensor.sizes[1]
    ids = site.coordinate(rows, [each[:, 0] // width - first for each in places])
    table = ops.Rows(name).pick(np.arange(first, (first // height + 1) * height))
    return build.apply(ops.Lookup(table), build.reshape(ids, ()), shape=(width,))


def _resized_table(site: ImageSite, rows: Rows, places: list[np.ndarray]) -> Node:
    source, width = site.source(0), rows.node.size
    side = source.tensor.sizes[0]
    by_value = build.places((side * side, width)).T.ravel()
    is_square_table = source.root.op == Leaf.WEIGHT and math.prod(source.root.tensor.sizes) == by_value.size
    is_square_table = is_square_table and np.array_equal(source.follow(0, np.arange(by_value.size)), by_value)
    if not is_square_table or site.params(params.Upscale).mode != _BILINEAR_WITH_ALIGNED_CORNERS:
        raise UntranslatableError("it does not resize a square table bilinearly, from corner to corner")
    for probe, version, order, seen in zip(site.encoder.probes, site.versions, rows.orders, places, strict=True):
        row, column = (probe.coordinates[name][order, None] for name in ("row", "column"))
        columns, height = version.sizes[:2]
        fits = (height, columns) == (row.max() + 1, column.max() + 1)
        if not fits or (seen != (np.arange(width) * height + row) * columns + column).any():
            raise UntranslatableError("it does not give each patch its own place in the resized table")
    return Node(ops.ResizedTable(source.root.tensor.name), (), (width,), per_token=True)


def rotate(site: ImageSite) -> Layout:
    """Cosines and sines are looked up, since position times frequency is far off in the 16-bit floats of a GPU."""
    rope, rows = site.params(params.Rope), site.source(0).rows()
    is_plain = (rope.scale, rope.extrapolation, rope.magnitude) == (1, 0, 1) and not site.has(2)
    if rope.mode not in (_HALVES, _VISION) or not is_plain or len(rows.node.shape) != 2:
        raise UntranslatableError(f"it is scaled, or its mode {rope.mode} is not one for images")
    # Each section of the pairs turns by its own row of positions, and counts its frequencies from the start.
    pairs = rope.dimensions if rope.mode == _VISION else rope.dimensions // 2
    sections = np.diff(np.minimum(np.cumsum((0, *rope.sections)), pairs)) if rope.mode == _VISION else [pairs]
    if sum(sections) != pairs:
        raise UntranslatableError("its sections do not cover a head")
    seen = [each.reshape(len(sections), -1) for each in site.source(1).input_values()]
    turns = tuple(
        (site.coordinate(rows, [each[number] for each in seen]), int(count))
        for number, count in enumerate(sections)
        if count
    )
    cos, sin = (_wave(site, turns, rope.base ** (-2 / rope.dimensions), is_sine) for is_sine in (False, True))
    bounds = rope.offset + pairs * np.arange(3)
    before, first, second, after = np.split(build.places(rows.node.shape), bounds, axis=1)
    x = build.rearrange(rows.node, np.hstack([first, second]))
    swapped = build.concat([build.rearrange(rows.node, half) for half in (second, first)], -1)
    turned = build.binary("add", build.binary("mul", x, cos), build.binary("mul", swapped, sin))
    head, tail = ([build.rearrange(rows.node, part)] if part.size else [] for part in (before, after))
    return rows.layout(build.concat([*head, turned, *tail], -1) if head or tail else turned)


def _wave(site: ImageSite, turns: tuple[tuple[Node, int], ...], ratio: float, is_sine: bool) -> Node:
    """[1, 2 · pairs]: the factors of both halves, which all layers share."""
    key = turns, ratio, is_sine
    if key not in site.encoder.shared:
        parts = []
        for coordinate, count in turns:
            angles = np.outer(np.arange(MOST_PATCHES_ALONG_A_SIDE), ratio ** np.arange(count))
            table = build.constant(np.sin(angles) if is_sine else np.cos(angles))
            parts.append(build.apply(ops.Take(), table, coordinate, shape=(1, count)))
        site.encoder.shared[key] = build.concat(
            [build.affine(part, -1 if is_sine else 1) for part in parts] + parts, -1
        )
    return site.encoder.shared[key]
