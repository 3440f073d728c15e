"""Gathers a mixture of experts into one node, in a form for which the plugins run only the chosen experts.

    Σ slots  weight · ExpertLinear(activation(ExpertLinear(x), ExpertLinear(x)))  ->  Experts(x, ids, weights)

A block that fits no form keeps its `ExpertLinear` nodes, which only the CPU runs sparsely.
"""

import math
from collections import Counter
from dataclasses import dataclass, replace

import numpy as np

from gguf2ir.graph import build, ops
from gguf2ir.graph.nodes import Graph, Node, count_readers

_MULTIPLY, _ADD = ops.Binary("mul"), ops.Binary("add")
_GATES_THAT_FUSE = ("silu", "gelu", "gelu_erf")


@dataclass(frozen=True)
class _Projection:
    """ExpertLinear(x, ids) · scale + bias."""

    rows: ops.Rows
    x: Node
    ids: Node
    scale: Node | None = None
    bias: np.ndarray | None = None


def fuse_experts(graph: Graph) -> None:
    if not any(isinstance(node.op, ops.ExpertLinear) for node in graph.nodes()):
        return
    for rewrite in (_cancel_overflow_guard, _gather_block, _absorb_following):
        readers = count_readers(graph.nodes())
        for node in graph.nodes():
            if (replacement := rewrite(node, readers)) is not None:
                node.become(replacement)


def _cancel_overflow_guard(node: Node, readers: Counter[Node]) -> Node | None:
    """ExpertLinear(h / s) · s -> ExpertLinear(h): llama.cpp rescales for kernels that round h to float16."""
    if node.op != _MULTIPLY or not isinstance(node.inputs[0].op, ops.ExpertLinear):
        return None
    product, factor = node.inputs
    scaled, ids = product.inputs
    if scaled.op == ops.Binary("div") and scaled.inputs[1] is factor and factor.shape[-1] == 1:
        return build.apply(product.op, scaled.inputs[0], ids, shape=node.shape)
    return None


def _gather_block(node: Node, readers: Counter[Node]) -> Node | None:
    if not isinstance(node.op, ops.ExpertLinear) or (parsed := _parse_activation(node.inputs[0])) is None:
        return None
    activation, gate_node, up_node, factor = parsed
    gate, up, ids = _parse_projection(gate_node), _parse_projection(up_node), node.inputs[1]
    if gate is None or up is None or gate.x is not up.x or not (gate.ids is up.ids is ids):
        return None
    has_bias = gate.bias is not None or up.bias is not None
    if isinstance(activation, ops.Gated) and has_bias:
        if activation.function != "silu":
            return None
        activation = ops.ClampedSwish(beta=1)
    x, weights = gate.x, build.constant(np.full(ids.shape, factor, np.float32))
    if gate.scale is not None or up.scale is not None:
        if gate.scale is None or up.scale is None or not _is_linear_in_up(activation, has_bias, gate_node is up_node):
            return None
        # The gate's scale goes on the input; that also scales the up projection, which the weight makes good.
        x = build.binary("mul", build.reshape(x, (x.size // x.shape[-1], x.shape[-1])), _column(gate.scale))
        weights = build.binary("mul", weights, build.reshape(build.binary("div", up.scale, gate.scale), ids.shape))
    op = ops.Experts(gate.rows, up.rows, node.op.stack, node.op.count, activation, gate.bias, up.bias)
    return build.apply(op, x, ids, weights, shape=node.shape)


def _is_linear_in_up(activation: ops.Gated | ops.ClampedSwish, has_bias: bool, same_projection: bool) -> bool:
    if isinstance(activation, ops.Gated) or (same_projection and not has_bias):
        return True
    return not has_bias and not activation.shift and activation.low in (0, -np.inf) and activation.high == np.inf


def _column(per_slot: Node) -> Node:
    return build.reshape(per_slot, (per_slot.size, 1))


def _parse_activation(node: Node) -> tuple[ops.Gated | ops.ClampedSwish, Node, Node, float] | None:
    """The hidden layer as factor · activation(gate, up)."""
    rectifier = ops.ClampedSwish(beta=0, low=0)  # sigmoid(0) is ½, so this is gate · relu(up) / 2.
    match node.op:
        case ops.Gated(function) if function in _GATES_THAT_FUSE:
            return node.op, node.inputs[0], node.inputs[1], 1
        case ops.ClampedSwish():
            return node.op, node.inputs[0], node.inputs[1], 1
        case ops.Gated("relu"):
            return rectifier, node.inputs[1], node.inputs[0], 2
        case ops.Unary("sqr") if node.inputs[0].op == ops.Unary("relu"):
            return rectifier, node.inputs[0].inputs[0], node.inputs[0].inputs[0], 2
        case ops.Binary("mul"):
            gate, up = node.inputs
            match gate.op, up.op:
                case ops.Clamp(floor, limit), ops.Clamp(low, high) if gate.inputs[0].op == ops.Unary("silu"):
                    activation = ops.ClampedSwish(1, _invert_silu(limit), low, high)
                    return (activation, gate.inputs[0].inputs[0], up.inputs[0], 1) if floor < -1 < 0 < limit else None
    return None


def _invert_silu(value: float) -> float:
    """SiLU rises above zero, so capping it at `value` is capping its argument here."""
    argument = value
    for _ in range(100):
        argument = value * (1 + math.exp(-argument)) / 2 + argument / 2
    return argument


def _parse_projection(node: Node) -> _Projection | None:
    if isinstance(node.op, ops.ExpertLinear):
        return _Projection(node.op.stack, x=node.inputs[0], ids=node.inputs[1])
    if not node.inputs or not isinstance(node.op, ops.Rearrange | ops.Binary):
        return None
    inner = _parse_projection(node.inputs[0])
    if inner is None:
        return None
    if isinstance(node.op, ops.Rearrange):
        width = node.inputs[0].shape[-1]
        rows = node.op.index.reshape(-1, node.shape[-1])[0]
        if rows.max() >= width or not np.array_equal(node.op.index, build.places(node.inputs[0].shape)[..., rows]):
            return None
        return replace(inner, rows=inner.rows.pick(rows), bias=None if inner.bias is None else inner.bias[:, rows])
    if inner.bias is None and node.op == _ADD and (bias := _expert_bias(node.inputs[1], inner.ids)) is not None:
        return replace(inner, bias=bias) if bias.shape[-1] == node.shape[-1] else None
    if inner.bias is None and inner.scale is None and node.op == _MULTIPLY and _is_per_slot(node.inputs[1], inner.ids):
        return replace(inner, scale=node.inputs[1])
    return None


def _expert_bias(node: Node, ids: Node) -> np.ndarray | None:
    """The table, if the node is its rows at `ids`."""
    if isinstance(node.op, ops.Reshape):
        node = node.inputs[0]
    if isinstance(node.op, ops.Take) and node.inputs[1] is ids and isinstance(node.inputs[0].op, ops.Constant):
        return node.inputs[0].op.values
    return None


def _is_per_slot(node: Node, ids: Node) -> bool:
    return node.shape[-1] == 1 and node.size == ids.size


def _absorb_following(node: Node, readers: Counter[Node]) -> Node | None:
    """Take in the bias, the weights and the sum over slots that follow a block."""
    if not isinstance(node.op, ops.Binary):
        return None
    block, other = node.inputs
    if isinstance(block.op, ops.Experts) and not block.op.summed and readers[block] == 1 and block.shape == node.shape:
        x, ids, weights = block.inputs
        unweighted = isinstance(weights.op, ops.Constant) and bool((weights.op.values == 1).all())
        if node.op == _MULTIPLY and _is_per_slot(other, ids):
            factor = build.reshape(other, ids.shape)
            weights = factor if unweighted else build.binary("mul", factor, weights)
            return build.apply(block.op, x, ids, weights, shape=node.shape)
        takes_bias = unweighted and isinstance(block.op.activation, ops.ClampedSwish) and block.op.down_bias is None
        bias = _expert_bias(other, ids) if node.op == _ADD and takes_bias else None
        if bias is not None and bias.shape[-1] == node.shape[-1]:
            return build.apply(replace(block.op, down_bias=bias), *block.inputs, shape=node.shape)
    return _sum_of_slots(node, readers)


def _sum_of_slots(node: Node, readers: Counter[Node]) -> Node | None:
    """slot 0 + slot 1 + ... of one block, which llama.cpp writes as a chain of views and additions."""
    terms, rest = [], node
    while rest.op == _ADD and isinstance(rest.inputs[1].op, ops.Rearrange):
        rest, term = rest.inputs
        terms.append(term)
    terms.append(rest)
    block = terms[0].inputs[0]
    if not isinstance(block.op, ops.Experts) or block.shape != (len(terms), node.size) or readers[block] != len(terms):
        return None
    slots = zip(reversed(terms), build.places(block.shape), strict=True)
    if all(
        isinstance(term.op, ops.Rearrange) and term.inputs[0] is block and np.array_equal(term.op.index, slot)
        for term, slot in slots
    ):
        return build.apply(replace(block.op, summed=True), *block.inputs, shape=node.shape)
    return None
