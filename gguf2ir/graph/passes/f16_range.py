"""Keeps large activations within the range of f16, in which GPUs and NPUs compute.

    Normalize(x + Linear(h))  ->  Normalize(x / d + Linear(h / d)), with epsilon / d²

A region of ops that are linear in one operand holds its values divided by a power of two, which loses no bits. A norm
undoes that for nothing; any other reader gets the value multiplied back.
"""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

from gguf2ir.graph import build, ops
from gguf2ir.graph.nodes import Graph, Node

F16_MAX = 65504.0
# Other text gives other peaks, so a value counts as large well before it overflows, and is brought well below that.
_LARGE, _TARGET = F16_MAX / 4, F16_MAX / 8
_SUMS = (ops.Binary("add"), ops.Binary("sub"))
_PRODUCTS = ops.Linear | ops.HeadLinear | ops.Gated


def keep_within_f16(graph: Graph, peaks: Mapping[str, float]) -> dict[str, float]:
    """`peaks` are the largest magnitudes by place, as llama.cpp's observer names them.

    Returns what the value is divided by, for each place where its whole size no longer occurs.
    """
    nodes = graph.nodes()
    places = _nodes_by_place(nodes)
    large: dict[Node, float] = {}
    for place, peak in sorted(peaks.items(), key=lambda item: -item[1]):
        for node in places.get(place, ()) if peak > _LARGE else ():
            large.setdefault(node, peak)
    divisors = _find_regions(graph, large)
    if not divisors:
        return {}
    least = dict(divisors)
    for node in nodes:
        if node in divisors or any(source in divisors for source in node.inputs):
            _rescale(node, divisors, least)
    by_place = {place: min(least.get(node, 1) for node in found) for place, found in places.items()}
    return {place: divisor for place, divisor in by_place.items() if divisor > 1 and place in peaks}


def _nodes_by_place(nodes: list[Node]) -> dict[str, list[Node]]:
    places = defaultdict(list)
    for node in nodes:
        places[node.name].append(node)
        if isinstance(node.op, ops.Linear | ops.HeadLinear):
            tensor = (node.op.matrix if isinstance(node.op, ops.Linear) else node.op.stack).tensor
            places[f"the input of {tensor}"].append(node.inputs[0])
            places[f"the product with {tensor}"].append(node)
    return places


def _carriers(node: Node) -> tuple[int, ...]:
    """The operands which, divided together, divide the node's value."""
    if not node.per_token or node.integer:
        return ()
    if node.op in _SUMS or isinstance(node.op, ops.Concat):
        return tuple(range(len(node.inputs)))
    if isinstance(node.op, ops.Gated):
        return (1,)
    if node.op == ops.Binary("mul"):
        first = node.inputs[0]
        return (int(not first.per_token or isinstance(first.op, ops.Unary)),)
    is_linear = isinstance(node.op, _PRODUCTS | ops.Affine | ops.Reshape | ops.Rearrange | ops.Regroup | ops.Reduce)
    return (0,) if is_linear else ()


def _find_regions(graph: Graph, large: Mapping[Node, float]) -> dict[Node, float]:
    """From each large node, the largest first: on as far as its value is carried, and back to the last product."""
    carried_to = defaultdict(list)
    for node in graph.nodes():
        for slot in _carriers(node):
            carried_to[node.inputs[slot]].append(node)
    divisors: dict[Node, float] = {}
    for seed, peak in large.items():
        pending, divisor = [seed], 2.0 ** math.ceil(math.log2(peak / _TARGET))
        while pending:
            node = pending.pop()
            if node in divisors or node in graph.outputs.values() or not _carriers(node):
                continue
            divisors[node] = divisor
            sources = [node.inputs[slot] for slot in _carriers(node)]
            pending += [source for source in sources if source in large or not isinstance(node.op, _PRODUCTS)]
            pending += carried_to[node]
    return divisors


def _rescale(node: Node, divisors: Mapping[Node, float], least: dict[Node, float]) -> None:
    """Give the node its operands at the scales that it needs. `least` notes how far each is multiplied back."""
    own, held = divisors.get(node, 1), [divisors.get(source, 1) for source in node.inputs]
    wanted = [own if slot in _carriers(node) else 1 for slot in range(len(held))]
    if isinstance(node.op, ops.Normalize):
        node.op = replace(node.op, epsilon=node.op.epsilon / held[0] ** (1 if node.op.kind == "l2" else 2))
        return
    if isinstance(node.op, ops.Affine):
        node.op = ops.Affine(node.op.scale * held[0] / own, node.op.bias / own)
        return
    if node.op == ops.Binary("mul"):
        for slot, other in ((0, 1), (1, 0)):
            if isinstance(node.inputs[other].op, ops.Constant):  # It takes the factor at no cost.
                wanted[slot], wanted[other] = held[slot], own / held[slot]
    for source, divisor in zip(node.inputs, wanted, strict=True):
        if source in least:
            least[source] = min(least[source], divisor)
    node.inputs = tuple(
        build.affine(source, have / want) for source, have, want in zip(node.inputs, held, wanted, strict=True)
    )
