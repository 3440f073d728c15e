"""Steers how the NPU pipeline cuts a model into parts.

It makes a part of each block that repeats five times or more, and then joins the other ops until ten parts are left.
In a shallow model that stops early, at arbitrary places, and the pipeline fails on many of them: on a cut just before
a cache's output, for one. Ten tiny repeated blocks use up the ten, so that the rest is joined as far as it goes.
"""

from collections import Counter, defaultdict
from functools import cached_property, reduce

import openvino as ov
import openvino.opset13 as opset

from gguf2ir.graph import ops
from gguf2ir.graph.nodes import Node
from gguf2ir.lower.tensors import Value, floats, unsqueeze

_PARTS, REPEATS = 10, 5
_HOSTED_WIDTH = 2048
# A repeated block needs ten ops, or the pipeline drops it. These keep a zero, and no two are alike.
_FILLING = ("relu", "tanh", "negative", "absolute", "sqrt", "sin", "floor", "erf", "hswish")


class Layers:
    """What the NPU pipeline will make of a model's layers. Each fact is worked out when a rule first asks for it."""

    def __init__(self, nodes: list[Node], readers: Counter[Node]) -> None:
        self._nodes, self._readers = nodes, readers

    @cached_property
    def attention(self) -> dict[Node, ops.Attention]:
        return {node: node.op for node in self._nodes if isinstance(node.op, ops.Attention)}

    @property
    def are_few(self) -> bool:
        """The first and the last layer join the ops before and after them, so they may not count as repeated."""
        return sum(isinstance(node.op, ops.Attention | ops.CausalConv) for node in self._nodes) < _PARTS + 2

    @cached_property
    def share_caches(self) -> bool:
        """Then layers of one kind differ, and the pipeline makes its parts of the small pieces that they all have."""
        return any(self._readers[node.inputs[1]] > 1 for node in self.attention)

    @cached_property
    def borrowers(self) -> set[Node]:
        """The attention nodes that read an earlier one's cache."""
        lenders = {node.inputs[1]: node for node in reversed(self.attention)}
        return self.attention.keys() - lenders.values()

    @cached_property
    def keys_like_queries(self) -> set[Node]:
        """Caches of a hybrid model. Its few attention layers do not repeat, but keys and queries together may."""
        is_hybrid = any(isinstance(node.op, ops.CausalConv) for node in self._nodes)
        operands = (node.inputs[:2] for node in self.attention if is_hybrid)
        return {cache for queries, cache in operands if queries.shape == cache.inputs[0].shape}

    @cached_property
    def lone_projections(self) -> set[Node]:
        """The borrowers' products for queries. No products for keys and values read the same input."""
        return set(map(_last_product, self.borrowers))

    @cached_property
    def lookups_on_the_device(self) -> list[Node]:
        """The pipeline takes each wide table's lookup to the host, but has room for one. The widest keeps it."""
        wide = [node for node in self._nodes if isinstance(node.op, ops.Lookup) and node.shape[-1] >= _HOSTED_WIDTH]
        by_token = [node for node in wide if isinstance(node.inputs[0].op, ops.Input)]
        return sorted(by_token, key=lambda node: node.shape[-1])[:-1]

    @cached_property
    def chunked_attention(self) -> set[Node]:
        """The layers that the pipeline may recognise. For a prompt in chunks it runs those on only the filled cache.

        It gives them all one mask and a cache each. And unless such a layer repeats, it is joined with the ops around
        it, which are then run as if they were attention too, with wrong results.
        """
        masks = [(op.mask, op.slopes) for op in self.attention.values()]
        widest = min(masks, key=lambda mask: bool(mask[0].window or mask[0].chunk), default=None)
        alike = defaultdict(list)
        for node, op in self.attention.items():
            _, cache, *extras = node.inputs
            has_bias = any(isinstance(extra.op, ops.DistanceBias) for extra in extras)
            if (op.mask, op.slopes) == widest and self._readers[cache] == 1 and not has_bias:
                alike[node.shape, *(source.shape for source in (*cache.inputs, *extras))].append(node)
        return {node for group in alike.values() if len(group) >= REPEATS for node in group}

    @cached_property
    def query_scales(self) -> dict[Node, float]:
        """The RoPE nodes whose tables can take attention's scale, which saves the NPU an op in each layer."""
        scales = {}
        for node, op in self.attention.items():
            queries = node.inputs[0]
            is_rotated = isinstance(queries.op, ops.Rope) and 2 * len(queries.op.frequencies) == queries.shape[-1]
            if is_rotated and op.softcap is None and self._readers[queries] == 1:
                scales[queries] = op.scale
        return scales


def _last_product(node: Node) -> Node:
    while node.inputs and not isinstance(node.op, ops.Linear):
        node = node.inputs[0]
    return node


def zeros_from_tiny_parts(positions: Value) -> Value:
    """[B, T, 1]. They come from an input, as the compiler rejects a part that is constant."""
    x = opset.convert(unsqueeze(positions, 2), ov.Type.f32)
    # The factors differ, or the copies would be merged.
    starts = (opset.multiply(x, floats(-2 - number, rank=3)) for number in range(_PARTS))
    zeros = [reduce(lambda value, op: getattr(opset, op)(value), _FILLING, start) for start in starts]
    return opset.reduce_sum(opset.concat(zeros, 2), [2], keep_dims=True)
