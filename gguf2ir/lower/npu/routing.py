"""The spelling with which the NPU pipeline runs only the experts that a token chose.

It learns how many those are from a router that it knows, so the ops of one such router follow the model's own.
"""

import numpy as np
import openvino.opset13 as opset

from gguf2ir.graph import ops
from gguf2ir.graph.nodes import Node
from gguf2ir.lower.context import Context
from gguf2ir.lower.tensors import Value, cut, floats, ints, size_along
from gguf2ir.weights import Quirk, Role

# Ends the name of the MatMul that begins such a router. Without ".router" in a name, the pipeline seeks no experts.
KNOWN_ROUTER = ".router/known"
# Of the largest weight. The pipeline takes a weight of 1e-6 for no choice, and 16 bits lose those below 6e-5.
LEAST_WEIGHT = 1e-4
_LEAST_BLOCKS = 6  # Fewer do not become a part of their own.


def routed_blocks(context: Context) -> set[Node]:
    blocks: set[Node] = context.once(_routed_blocks, lambda: _routed_blocks(context))
    return blocks


def _routed_blocks(context: Context) -> set[Node]:
    """The pipeline finds every block whose matrices have one scale a row, and fails unless those are all alike."""
    if not context.has(Quirk.NPU_KNOWS_FEW_ROUTERS) or context.npu_obstacle:
        return set()
    kinds = {}
    for node in context.nodes:
        if isinstance(op := node.op, ops.Experts):
            stacks = [context.names.matrix(stack, Role.expert) for stack in (op.gate, op.up, op.down)]
            forms = tuple(map(context.store.form_of_stack, stacks))
            if all(layout.symmetric and layout.group == shape[-1] for layout, shape in forms):
                kinds[node] = (forms, op.activation, op.summed, *(source.size for source in node.inputs))
    return set(kinds) if len(kinds) >= _LEAST_BLOCKS and len(set(kinds.values())) == 1 else set()


def unlike_queries(keys: Value) -> Value:
    """The same values, from an op that is like no other, and so stays in one part with the cache's output.

    Beside routed experts the pipeline keeps smaller parts, and it fails on one that ends just before that output.
    """
    return opset.reshape(keys, np.zeros(4, np.int32), special_zero=True)


def with_spare_row(*values: Value) -> list[Value]:
    """One row stays one, and more get a copy of the last.

    The pipeline finds the axis of the tokens by its size, so a chunk of 128 must not meet 128 experts.
    """
    last = opset.subtract(opset.squeeze(size_along(values[0], 0), ints(0)), ints(1))
    count = opset.add(opset.add(last, ints(1)), opset.minimum(last, ints(1)))
    places = opset.minimum(opset.range(ints(0), count, ints(1), "i64"), last)
    return [opset.gather(value, places, ints(0)) for value in values]


def through_known_router(
    name: str, by_expert: Value, ids: Value, zeros: Value, count: int, slots: int
) -> tuple[Value, Value]:
    """The weights [rows, count] again, with exactly `slots` in a row that are not zero, and the factor that they lack.

    The router ranks the `ids` [rows, slots] first. Its shares are then scaled to the model's weights, of any sign.
    """
    marks = opset.scatter_elements_update(zeros, ids, opset.broadcast(floats(1), size_along(ids, 0, 1)), ints(1))
    logits = opset.matmul(marks, floats(np.eye(count)), False, True)
    logits.set_friendly_name(name + KNOWN_ROUTER)
    top = opset.topk(opset.softmax(logits, 1), ints(slots), 1, "max", "value", "i64")
    shares = opset.divide(top.output(0), opset.reduce_sum(top.output(0), ints([1]), keep_dims=True))

    chosen, least = opset.gather_elements(by_expert, top.output(1), 1), floats(LEAST_WEIGHT, rank=2)
    factor = opset.maximum(opset.reduce_max(opset.absolute(chosen), ints([1]), keep_dims=True), least)
    relative = opset.divide(chosen, factor)
    raised = opset.select(opset.less(opset.absolute(relative), least), least, relative)
    # The pattern has a Gather and a Slice here. These change nothing.
    scales = opset.gather(opset.divide(raised, shares), ints(range(slots)), ints(1))
    weights = cut(opset.multiply(shares, scales), 1, 0, slots)
    return opset.scatter_elements_update(zeros, top.output(1), weights, ints(1)), factor
