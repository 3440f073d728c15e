"""Attention, lifted together with the cache that it reads and the ops that fill that cache."""

import math

from gguf2ir.ggml import params
from gguf2ir.graph import build, ops
from gguf2ir.graph.nodes import Node
from gguf2ir.lift.blocks import cached_rows
from gguf2ir.lift.compressed import compressed_attention
from gguf2ir.lift.geometry import UntranslatableError
from gguf2ir.lift.masks import explain_mask
from gguf2ir.lift.site import Site, rule
from gguf2ir.trace.traces import Leaf


@rule("FLASH_ATTN_EXT")
def _flash_attention(site: Site) -> Node:
    scale, max_bias, softcap = site.params(params.FlashAttention)
    sinks = site.operand(4) if site.has(4) else None
    if site.source(3).origin.op == "CONCAT":
        query, key_values, compressed, mask = compressed_attention(site)
        return _attend(query, key_values, sinks, compressed, mask, scale, softcap or None, max_bias)
    mask, bias = explain_mask(site.source(3))
    key_values = _key_values(site.source(1), site.source(2), values_transposed=False)
    query = _by_head(site.source(0), transposed=False)
    return _attend(query, key_values, sinks, bias, mask, scale, softcap or None, max_bias)


def is_spelled_out_attention(product: Site) -> bool:
    return product.source(1).op == "SOFT_MAX" and product.source(1).has(1)


def spelled_out_attention(product: Site) -> Node:
    """MUL_MAT(values, SOFT_MAX(scores, mask)), where the scores are MUL_MAT(keys, queries), scaled and capped."""
    softmax = product.source(1)
    scale, max_bias = softmax.params(params.Softmax)
    softcap = None
    scores = softmax.source(0)
    while scores.op != "MUL_MAT":
        if scores.op == "SCALE" and not scores.params(params.Scale).bias:
            scale *= scores.params(params.Scale).scale
        elif scores.op == "TANH" and softcap is None:
            softcap = scale
        else:
            raise scores.refusal("it changes attention scores in a way that gguf2ir does not know")
        scores = scores.source(0)
    mask, bias = explain_mask(softmax.source(1))
    sinks = softmax.operand(2) if softmax.has(2) else None
    key_values = _key_values(scores.source(0), product.source(0), values_transposed=True)
    return _attend(
        _by_head(scores.source(1), transposed=False), key_values, sinks, bias, mask, scale, softcap, max_bias
    )


def _attend(
    query: Node,
    key_values: Node,
    sinks: Node | None,
    extra: Node | None,
    mask: ops.Mask,
    scale: float,
    softcap: float | None,
    max_bias: float,
) -> Node:
    heads = query.shape[0]
    if sinks and sinks.per_token:
        raise UntranslatableError("its sinks differ from token to token")
    slopes = _alibi_slopes(heads, max_bias) if mask.holds_distance else None
    inputs = filter(None, (query, key_values, extra, sinks and build.reshape(sinks, (heads,))))
    return build.apply(ops.Attention(scale, mask, softcap, slopes), *inputs, shape=(heads, key_values.shape[1]))


def _alibi_slopes(heads: int, max_bias: float) -> tuple[float, ...]:
    whole = 2 ** int(math.log2(heads))
    exponents = [head + 1 if head < whole else head - whole + 0.5 for head in range(heads)]
    return tuple(2 ** (-max_bias * exponent / whole) for exponent in exponents)


def _key_values(keys: Site, values: Site, values_transposed: bool) -> Node:
    """One node for each pair of caches, so that layers that share a cache in llama.cpp share it here."""
    identity = tuple((site.root.index, site.tensor.sizes, site.strided) for site in (keys, values))
    shared = keys.lifter.shared
    if identity not in shared:
        key, value = _all_tokens(keys, transposed=False), _all_tokens(values, values_transposed)
        shared[identity] = build.apply(ops.KeyValues(), key, value, shape=value.shape)
    node: Node = shared[identity]
    return node


def _by_head(site: Site, transposed: bool) -> Node:
    value, geometry = site.value(), site.geometry
    if geometry.token_axis != (3 if transposed else 2) or geometry.sizes[0] * geometry.sizes[geometry.token_axis] > 1:
        raise UntranslatableError("it attends along an axis that is not the tokens'")
    return build.reshape(value, (geometry.sizes[1], value.size // geometry.sizes[1]))


def _before_padding(view: Site) -> Node:
    """With no cache, llama.cpp pads keys and values to whole blocks of tokens; the mask hides what it adds."""
    pad = view.root
    size, heads, cells, _ = pad.tensor.sizes
    by_head = view.tensor.sizes[:3] == (size, cells, heads) and view.tensor.strides[1:3] == (size * heads, size)
    at_end = params.Pad(((0, 0), (0, 0), (0, cells - pad.source(0).tensor.sizes[2]), (0, 0)), circular=False)
    if not by_head or pad.source(0).geometry.token_axis != 1 or pad.params(params.Pad) != at_end:
        raise pad.refusal("it pads something other than the end of the tokens")
    return pad.operand(0, (heads, size))


def _all_tokens(site: Site, transposed: bool) -> Node:
    """What one token adds to these keys or values, as [heads, size]."""
    if site.op == "CONT" and site.source(0).op == "TRANSPOSE":
        return _all_tokens(site.source(0).source(0), not transposed)
    if site.op == "CPY" and site.source(0).root.op == "PAD":
        return _before_padding(site.source(0))
    if site.root.op == "PAD":
        return _before_padding(site)
    cache = site.root
    if cache.op != Leaf.CACHE:
        if site.lifter.model.task == "text-generation":
            raise UntranslatableError(f"its keys come from {cache.describe()} and not from a cache")
        return _by_head(site, transposed)
    return cached_rows(site, *((1, 3, 2) if transposed else (1, 2, 3)))
