"""Attention over a window of the tokens' own keys and over a compressed cache, with a key for each block of tokens."""

from gguf2ir.ggml import params
from gguf2ir.graph import build, ops
from gguf2ir.graph.nodes import Node
from gguf2ir.lift.blocks import block_rows, cached_rows, sees_finished_blocks
from gguf2ir.lift.geometry import UntranslatableError
from gguf2ir.lift.masks import plain_mask
from gguf2ir.lift.selection import dropped_blocks, expect
from gguf2ir.lift.site import Site

_UNKNOWN = "it attends to two caches in a way that gguf2ir does not know"


def compressed_attention(attention: Site) -> tuple[Node, Node, Node, ops.Mask]:
    """The queries, `KeyValues`, `CompressedKeys` and the window's mask."""
    queries, keys, values, masks = (attention.source(slot) for slot in range(4))
    joined, masks = keys.origin, masks.origin
    size, heads = joined.tensor.sizes[:2]
    if joined.op != "CONCAT" or values.origin != joined or values.tensor.sizes != keys.tensor.sizes or heads != 1:
        raise UntranslatableError(_UNKNOWN)
    window, blocks, block_mask = joined.source(0), joined.source(1), masks.source(1).origin
    axes = joined.params(params.Concat).axis, masks.params(params.Concat).axis
    if axes != (2, 0) or window.tensor.sizes[2] != masks.source(0).tensor.sizes[0] or keys.tensor.sizes[0] != size:
        raise UntranslatableError(_UNKNOWN)
    chosen = None
    if block_mask.op == "TOP_K_MASK" and not block_mask.has(3):
        block_mask, chosen = block_mask.source(0), block_mask.source(1)
    elif block_mask.op == "GET_ROWS":  # Each token gets its own copy of the window, and of the rows that it chose.
        rows = expect(blocks, "GET_ROWS")
        if window.op != "REPEAT" or rows.source(1).origin != block_mask.source(1).origin:
            raise UntranslatableError(_UNKNOWN)
        window, blocks, block_mask, chosen = window.source(0), rows.source(0), block_mask.source(0), _unsorted(rows)
    periods = [each for each in attention.lifter.model.block_periods if sees_finished_blocks(block_mask.origin, each)]
    if len(periods) != 1:
        raise UntranslatableError(_UNKNOWN)
    [period] = periods
    dropped = dropped_blocks(chosen, period) if chosen else None
    compressed = build.apply(ops.CompressedKeys(period), *filter(None, (block_rows(blocks, period), dropped)))
    own = cached_rows(window, 2, 1, 3)
    query = build.reshape(queries.value(), (queries.tensor.sizes[2], size))
    return query, build.apply(ops.KeyValues(), own, own), compressed, plain_mask(masks.source(0).origin)


def _unsorted(rows: Site) -> Site:
    """The chosen rows, from GET_ROWS(cache, GET_ROWS(chosen, ARGSORT(chosen)))."""
    in_order = expect(rows.source(1), "GET_ROWS")
    if expect(in_order.source(1), "ARGSORT").source(0).origin != in_order.source(0).origin:
        raise UntranslatableError(_UNKNOWN)
    return in_order.source(0)
