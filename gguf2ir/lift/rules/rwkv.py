"""RWKV's recurrences, and its shift of each token's input to the next token."""

from dataclasses import replace

import numpy as np

from gguf2ir.ggml import params
from gguf2ir.graph import build, ops
from gguf2ir.graph.nodes import Node
from gguf2ir.lift.geometry import UntranslatableError
from gguf2ir.lift.rules.recurrent import elements, require_appended_state, state_cache
from gguf2ir.lift.site import Site, rule
from gguf2ir.trace.traces import Leaf


@rule("RWKV_WKV6")
def _wkv6(site: Site) -> Node:
    """A token reads the earlier ones from the state, and itself with a learned bonus."""
    key, value, read, decay = _operands(site, 0, 1, 2, 4, state=5)
    bonus = build.binary("mul", build.binary("mul", read, key), site.operand(3, key.shape))
    own = build.binary("mul", value, build.reduce(ops.Reduce("sum"), bonus))
    return build.binary("add", build.apply(ops.Wkv(reads_first=True), read, key, value, decay), own)


@rule("RWKV_WKV7")
def _wkv7(site: Site) -> Node:
    return build.apply(ops.Wkv(), *_operands(site, 0, 2, 3, 1, 4, 5, state=6))


@rule("GATED_LINEAR_ATTN")
def _gated_linear_attention(site: Site) -> Node:
    key, value, query, decay = _operands(site, 0, 1, 2, 3, state=4)
    read = build.affine(query, site.params(params.GatedLinearAttention).scale)
    return build.apply(ops.Wkv(), read, key, value, decay)


def _operands(site: Site, *slots: int, state: int) -> list[Node]:
    heads, size = site.source(0).geometry.sizes[2:]
    require_appended_state(site, site.source(state), heads * size, heads * size * size)
    return [site.operand(slot, (heads, size)) for slot in slots]


def token_shift(concat: Site) -> Node:
    """CONCAT(state, x of all tokens but the last), where the last one's is the next state."""
    state, earlier = (replace(concat, delay=0).source(slot) for slot in (0, 1))
    x, count = earlier.root, concat.lifter.counts[0]
    value, cache = x.value(), state_cache(state)
    all_but_last, last = np.split(np.arange(count * value.size), [(count - 1) * value.size])
    if cache.op != Leaf.CACHE or x.geometry.token_axis != 2 or not np.array_equal(elements(earlier), all_but_last):
        raise UntranslatableError("it joins tokens to something other than a state")
    row = cache.tensor.sizes[0]
    for writer in (writer for writer in cache.writers() if writer.op == "CPY"):
        places = elements(writer.source(1)) % row
        parts = _joined_parts(writer.source(0))
        ends = np.cumsum([len(elements(part)) for part in parts])
        for part, written in zip(parts, np.split(places, ends[:-1]), strict=True):
            if (
                part.root == x
                and np.array_equal(elements(part), last)
                and np.array_equal(written, elements(state) % row)
            ):
                return build.delayed(value, concat.delay + 1)
    raise UntranslatableError("its next state is not stored where the last one is read")


def _joined_parts(site: Site) -> list[Site]:
    """The runs of elements that this tensor consists of, in order."""
    root = site.root
    if root.op != "CONCAT":
        return [site]
    is_outermost = set(root.tensor.sizes[root.params(params.Concat).axis + 1 :]) <= {1}
    if not is_outermost or not np.array_equal(elements(site), elements(root)):
        return [site]
    return [root.source(0), root.source(1)]
