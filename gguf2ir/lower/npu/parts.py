"""Steers how the NPU pipeline cuts a model into parts.

It makes a part of each block that repeats five times or more, and then joins the other ops until ten parts are left.
In a shallow model that stops early, at arbitrary places, and the pipeline fails on many of them: on a cut just before
a cache's output, for one. Ten tiny repeated blocks use up the ten, so that the rest is joined as far as it goes.
"""

from collections import defaultdict
from functools import reduce

import openvino as ov
import openvino.opset13 as opset

from gguf2ir.graph import ops
from gguf2ir.graph.nodes import Graph, Node
from gguf2ir.lower.tensors import Value, floats, unsqueeze

_PARTS, _REPEATS = 10, 5
# A repeated block needs ten ops, or the pipeline drops it. These keep a zero, and no two are alike.
_FILLING = (
    opset.relu,
    opset.tanh,
    opset.negative,
    opset.absolute,
    opset.sqrt,
    opset.sin,
    opset.floor,
    opset.erf,
    opset.hswish,
)


def is_shallow(graph: Graph) -> bool:
    """The first and the last layer join the ops before and after them, so they may not count as repeated."""
    layers = sum(isinstance(node.op, ops.Attention | ops.CausalConv) for node in graph.nodes())
    return layers < _PARTS + 2


def attention_for_chunks(graph: Graph) -> set[Node]:
    """The layers that the pipeline may recognise. For a prompt in chunks it runs those on only the filled cache.

    It gives them all one mask and a cache each. And unless such a layer repeats, it is joined with the ops around it,
    which are then run as if they were attention too, with wrong results.
    """
    layers = [(node, node.op) for node in graph.nodes() if isinstance(node.op, ops.Attention)]
    masks = [(op.mask, op.slopes) for _, op in layers]
    widest = min(masks, key=lambda mask: bool(mask[0].window or mask[0].chunk), default=None)
    readers, alike = graph.count_readers(), defaultdict(list)
    for node, op in layers:
        _, cache, *extras = node.inputs
        has_bias = any(isinstance(extra.op, ops.DistanceBias) for extra in extras)
        if (op.mask, op.slopes) == widest and readers[cache] == 1 and not has_bias:
            alike[node.shape, *(source.shape for source in (*cache.inputs, *extras))].append(node)
    return {node for group in alike.values() if len(group) >= _REPEATS for node in group}


def zeros_from_tiny_parts(positions: Value) -> Value:
    """[B, T, 1]. They come from an input, as the compiler rejects a part that is constant."""
    x = opset.convert(unsqueeze(positions, 2), ov.Type.f32)
    # The factors differ, or the copies would be merged.
    starts = (opset.multiply(x, floats(-2 - number, rank=3)) for number in range(_PARTS))
    zeros = [reduce(lambda value, op: op(value), _FILLING, start) for start in starts]
    return opset.reduce_sum(opset.concat(zeros, 2), [2], keep_dims=True)
