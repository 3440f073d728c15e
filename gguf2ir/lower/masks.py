"""Attention masks, to be added to the scores.

PagedAttention throws every mask away, and keeps only a window or ALiBi slopes that it finds in the shapes built here.
"""

import numpy as np
import openvino as ov
import openvino.opset13 as opset

from gguf2ir.graph import ops
from gguf2ir.lower.inputs import Inputs
from gguf2ir.lower.tensors import Value, floats, ints, repeat_to, reshape, unsqueeze

HIDDEN = float(np.finfo(np.float16).min)  # Finite on every device, so that no kernel subtracts infinities.


def build_mask(mask: ops.Mask, slopes: tuple[float, ...] | None, inputs: Inputs) -> Value:
    """[B, 1, T, N], or [B, heads, T, N] with slopes."""
    key_slot, query_slot = as_keys(inputs.slots), as_queries(inputs.slots, inputs)
    key, query = as_keys(inputs.tokens_so_far), as_queries(inputs.tokens_so_far, inputs)
    # Padding sees itself, so that no row is empty.
    real = opset.logical_or(opset.convert(as_keys(inputs.attention_mask), "boolean"), opset.equal(key_slot, query_slot))
    reached = opset.less_equal(key_slot, query_slot)
    if mask.two_way_images:  # PagedAttention does the same in each layer whose mask depends on `token_type_ids`.
        before_query, up_to_key = inputs.text_counts
        reached = opset.logical_or(reached, opset.equal(unsqueeze(before_query, (1, 3)), as_keys(up_to_key)))
    visible = opset.bitwise_and(reached, real) if mask.causal else real
    if mask.chunk:
        chunks = (
            opset.divide(opset.add(place, integer(mask.chunk - 1)), integer(mask.chunk)) for place in (key, query)
        )
        visible = opset.bitwise_and(visible, opset.greater_equal(*chunks))
    if mask.window:
        visible = within_window(mask, visible, key, query)
    if slopes is None:
        return opset.select(visible, floats(0), floats(HIDDEN))
    return opset.select(opset.logical_not(visible), floats(HIDDEN), alibi(slopes, key, query))


def within_window(mask: ops.Mask, visible: Value, key: Value, query: Value) -> Value:
    """PagedAttention looks for exactly four BitwiseAnds and a Broadcast between the comparison and the Select."""
    assert mask.window
    always = ov.op.Constant(np.array(True))
    ahead = always if mask.causal else opset.less(key, opset.add(query, integer(mask.window)))
    near = opset.bitwise_and(always, opset.greater(key, opset.add(query, integer(-mask.window))))
    near = opset.bitwise_and(opset.bitwise_and(always, opset.bitwise_and(near, ahead)), visible)
    return repeat_to(near, opset.shape_of(visible))


def alibi(slopes: tuple[float, ...], key: Value, query: Value) -> Value:
    """The distance is taken in integers, which stay exact. PagedAttention needs the slopes first, and both Reshapes."""
    closeness = opset.convert(opset.negative(opset.absolute(opset.subtract(query, key))), ov.Type.f32)
    bias = opset.multiply(floats(np.reshape(slopes, (1, -1, 1, 1))), closeness)
    return reshape(reshape(bias, (0, 0, 0, 0)), (0, 0, 0, 0))


def distances(inputs: Inputs) -> Value:
    """[B, 1, T, N]: how many positions each key lies before each query."""
    return opset.subtract(as_queries(inputs.tokens_so_far, inputs), as_keys(inputs.tokens_so_far))


def as_keys(by_slot: Value) -> Value:
    return unsqueeze(by_slot, (1, 2))


def as_queries(by_slot: Value, inputs: Inputs) -> Value:
    return unsqueeze(inputs.of_new_tokens(by_slot), (1, 3))


def integer(number: int) -> Value:
    return ints(np.full((1, 1, 1, 1), number))
