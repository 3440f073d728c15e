"""Mixtures of experts. They are written as if every expert ran, in two forms that the plugins turn sparse.

A block that fits neither form becomes grouped products on the CPU.
"""

from dataclasses import replace
from functools import partial

import numpy as np
import openvino.opset13 as opset
from openvino.opset17 import grouped_matmul

from gguf2ir.graph import ops
from gguf2ir.graph.nodes import Node
from gguf2ir.lower.backends import fuses_only_on_cpu
from gguf2ir.lower.context import Context, lower_op
from gguf2ir.lower.npu.routing import routed_blocks, through_known_router, with_spare_row
from gguf2ir.lower.rules.arithmetic import activate
from gguf2ir.lower.rules.matrices import into_tokens
from gguf2ir.lower.tensors import Value, cut, floats, ints, pick, repeat_to, reshape, size_along, transpose, unsqueeze
from gguf2ir.weights import Quirk, Role

# Stands for a zero that a pattern needs: the plugins remove the addition of a true one before they look.
_ALMOST_ZERO = 1e-30
_ALL_EXPERTS_RUN = (
    "On this device OpenVINO has no sparse form of this model's experts: all of them will run for every token, "
    "which is right but slow, and takes more memory."
)


@lower_op.register
def _experts(op: ops.Experts, node: Node, context: Context) -> Value:
    x, ids, weights = context.spread(node)
    width, slots = node.inputs[0].shape[-1], node.inputs[1].size
    one_row_a_token = op.summed and node.inputs[0].size == width
    if not one_row_a_token:  # Each slot becomes a token that chooses one expert.
        x = repeat_to(reshape(x, (0, 0, -1, width)), ints((1, 1, slots, 1)))
    ids, weights = (reshape(value, (-1, slots if one_row_a_token else 1)) for value in (ids, weights))
    rows = reshape(x, (-1, width))
    is_routed = node in routed_blocks(context)
    real_rows = row_count = size_along(rows, 0)
    if is_routed:
        rows, ids, weights = with_spare_row(unsqueeze(rows, 1), ids, weights)
        rows = reshape(rows, (-1, width))  # The CPU's sparse form begins with a Reshape.
        row_count = size_along(rows, 0)

    if context.has(Quirk.NPU_KNOWS_FEW_ROUTERS) and not (is_routed or context.npu_obstacle):
        context.notices.append(_ALL_EXPERTS_RUN)
    tiled = one_row_a_token or is_routed or not context.has(Quirk.NPU_UNROLLS_TILES)
    outputs = _run_all(op, _for_each_expert(rows, op.count, width, tiled), context, is_routed)
    zeros = opset.broadcast(floats(0), opset.concat([row_count, ints([op.count])], 0))
    # Only a ranking is sure to choose no expert twice.
    reduction = "none" if isinstance(node.inputs[1].op, ops.TopK) else "sum"
    routing = opset.scatter_elements_update(zeros, ids, weights, ints(1), reduction=reduction)
    if is_routed:
        name, chosen = op.down.tensor, slots if one_row_a_token else 1
        routing, factor = through_known_router(name, routing, ids, zeros, op.count, chosen)
    tokens = size_along(x, 0, 1) if one_row_a_token else opset.concat([size_along(x, 0), ints([-1])], 0)
    axes = ints([-1, 1]) if context.has(Quirk.NPU_SEARCHES_EXPERT_AXES) else tokens
    by_expert = opset.concat([ints([op.count]), axes], 0)
    routing = unsqueeze(opset.reshape(transpose(routing, (1, 0)), by_expert, special_zero=False), 3)
    outputs = opset.reshape(outputs, opset.concat([by_expert, ints(node.shape[-1:])], 0), special_zero=False)
    mixed = opset.reduce_sum(opset.multiply(outputs, routing), ints([0]), keep_dims=False)
    if is_routed:
        mixed = cut(opset.multiply(mixed, unsqueeze(factor, 2)), 0, 0, real_rows)
    if context.has(Quirk.NPU_SEARCHES_EXPERT_AXES):
        mixed = opset.reshape(mixed, opset.concat([tokens, ints(node.shape[-1:])], 0), special_zero=False)
    if one_row_a_token:
        return mixed
    by_slot = reshape(mixed, (0, -1, slots, node.shape[-1]))
    return opset.reduce_sum(by_slot, ints([2]), keep_dims=False) if op.summed else into_tokens(by_slot, node, x)


def _for_each_expert(rows: Value, count: int, width: int, tiled: bool) -> Value:
    """The sparse forms need the Tile."""
    if tiled:
        return reshape(opset.tile(rows, ints((count, 1))), (count, -1, width))
    return opset.concat([unsqueeze(rows, 0)] * count, 0)


def _run_all(op: ops.Experts, x: Value, context: Context, is_routed: bool) -> Value:
    """[experts, rows, in] -> [experts, rows, out]."""
    activation = op.activation
    if isinstance(activation, ops.ClampedSwish):
        if is_routed or not (fuses_only_on_cpu(op) and context.has(Quirk.ONE_KIND_OF_CLAMPED_SWISH)):
            return _with_joint_gate_and_up(op, replace(activation, shift=activation.shift or _ALMOST_ZERO), x, context)
        context.notices.append(_ALL_EXPERTS_RUN)
    project = partial(_project, gate=op.gate.tensor)
    gate, up = project(x, context, op.gate, bias=op.gate_bias), project(x, context, op.up, bias=op.up_bias)
    return project(activate(activation, gate, up), context, op.down, bias=op.down_bias)


def _with_joint_gate_and_up(op: ops.Experts, activation: ops.ClampedSwish, x: Value, context: Context) -> Value:
    outer, hidden = context.store.model.tensors[op.down.tensor].shape[1:]
    gate_bias, up_bias, down_bias = (
        np.full((op.count, size), _ALMOST_ZERO) if bias is None else bias
        for bias, size in ((op.gate_bias, hidden), (op.up_bias, hidden), (op.down_bias, outer))
    )
    both = _project(x, context, op.gate, op.up, bias=np.stack([gate_bias, up_bias], -1).reshape(op.count, -1))
    gate, up = (cut(both, 2, first, step=2) for first in (0, 1))
    return _project(activate(activation, gate, up), context, op.down, bias=down_bias, gate=op.gate.tensor)


def _project(
    x: Value, context: Context, *stacks: ops.Rows, bias: np.ndarray | None = None, gate: str | None = None
) -> Value:
    weights = context.store.stack(*(context.names.matrix(stack, Role.expert) for stack in stacks), gate=gate)
    product = opset.matmul(x, weights, False, True)
    product.set_friendly_name(context.names.product(stacks[0].tensor))
    return product if bias is None else opset.add(product, floats(bias[:, None]))


@lower_op.register
def _expert_linear(op: ops.ExpertLinear, node: Node, context: Context) -> Value:
    x, ids = context.spread(node)
    width = node.inputs[0].shape[-1]
    if not context.has(Quirk.NO_GROUPED_PRODUCT):
        return into_tokens(_grouped_product(op, node, x, ids, context), node, x)
    context.notices.append(_ALL_EXPERTS_RUN)
    rows = _for_each_expert(reshape(x, (-1, width)), op.count, width, tiled=not context.has(Quirk.NPU_UNROLLS_TILES))
    every = transpose(_project(rows, context, op.stack), (1, 0, 2))
    choices = reshape(ids, (-1, node.inputs[1].size * width // node.inputs[0].size))
    return into_tokens(pick(every, unsqueeze(choices, 2), 1), node, x)


def _grouped_product(op: ops.ExpertLinear, node: Node, x: Value, ids: Value, context: Context) -> Value:
    """[tokens · slots, out]. The rows are sorted by their expert, multiplied, and put back in order."""
    width, slots = node.inputs[0].shape[-1], node.inputs[1].size
    order, places, ends = context.once(
        (sorted_by_expert, node.inputs[1]), lambda: sorted_by_expert(reshape(ids, (-1,)), op.count)
    )
    sources = opset.divide(order, np.array([slots], np.int32)) if node.inputs[0].size == width else order
    rows = opset.gather(reshape(x, (-1, width)), sources, ints(0))
    product = grouped_matmul(rows, context.store.stack(context.names.matrix(op.stack, Role.expert)), ends)
    product.set_friendly_name(context.names.product(op.stack.tensor))
    return opset.gather(product, places, ints(0))


def sorted_by_expert(ids: Value, count: int) -> tuple[Value, Value, Value]:
    """The order that sorts the ids, its inverse, and where each expert's run ends."""
    size = opset.shape_of(ids, "i32")
    length = opset.squeeze(size, ints(0))
    order = opset.topk(ids, length, 0, "min", "value", "i32").output(1)
    numbers = opset.range(np.int32(0), length, np.int32(1), "i32")
    ones = opset.broadcast(np.int32(1), size)
    counts = opset.scatter_elements_update(np.zeros(count, np.int32), ids, ones, ints(0), reduction="sum")
    return order, opset.scatter_elements_update(numbers, order, numbers, ints(0)), opset.cum_sum(counts, ints(0))
