"""Causal masks made of sums and products.

The NPU compares and selects on its slow vector cores, where a mask of tokens × slots costs as much as six layers.
Here, whatever has that size is either constant once shapes are static, or arithmetic that its matrix engine does.
"""

import numpy as np
import openvino as ov
import openvino.opset13 as opset

from gguf2ir.graph import ops
from gguf2ir.lower.inputs import Inputs
from gguf2ir.lower.masks import alibi, as_keys, as_queries, integer, within_window
from gguf2ir.lower.tensors import Value, cut, floats, reshape, size_along, unsqueeze

_HIDDEN = -30_000  # A key may be hidden for two reasons, and the sum must fit 16 bits.
_BASE = 256  # Every 16-bit float holds the integers up to this.


def build_mask(mask: ops.Mask, slopes: tuple[float, ...] | None, inputs: Inputs) -> Value:
    """[B, 1, T, N], or [B, heads, T, N] with slopes."""
    key_slot, query_slot = as_keys(inputs.slots), as_queries(inputs.slots, inputs)
    later, earlier = (
        opset.select(compare(key_slot, query_slot), floats(_HIDDEN), floats(0))
        for compare in (opset.greater, opset.less)
    )
    if mask.two_way_images:
        before_query, up_to_key = inputs.text_counts
        text_between = opset.negative(_difference(unsqueeze(before_query, (1, 3)), as_keys(up_to_key), unit=1))
        later = opset.multiply(later, opset.clamp(text_between, 0, 1))
    # Padding sees itself, so that no row is empty.
    is_padding = opset.subtract(floats(1, rank=4), opset.convert(as_keys(inputs.attention_mask), ov.Type.f32))
    added = opset.add(later, opset.multiply(earlier, is_padding))
    key, query = as_keys(inputs.tokens_so_far), as_queries(inputs.tokens_so_far, inputs)
    if mask.window or mask.chunk:
        first = _first_visible(mask, query)
        # Only the sign matters, so the keys are brought close to the new tokens, where the arithmetic is exact.
        near = opset.minimum(opset.maximum(key, opset.subtract(cut(first, 2, 0, 1), integer(1))), cut(first, 2, -1))
        is_too_old = opset.clamp(_difference(first, near, unit=1), 0, 1)
        added = opset.add(added, opset.multiply(is_too_old, floats(_HIDDEN, rank=4)))
    if slopes is not None:
        distances = opset.relu(_difference(query, key, unit=_BASE))
        added = opset.add(added, opset.multiply(distances, floats(np.reshape(slopes, (1, -1, 1, 1)) * -_BASE)))
    return _labelled(added, mask, slopes, inputs)


def one_after(masks: list[Value], inputs: Inputs) -> Value:
    """[B, T, 1]: ones that can be had only once the masks are made, so that what they multiply is computed later.

    The compiler moves the addition of a mask up to the scores, and fails if the mask is made in between.
    This is spelled as a padding gate, which PagedAttention removes.
    """
    # The last token sees itself, so each corner is zero.
    corners = [cut(reshape(mask, (0, 1, -1)), 2, -1) for mask in masks]
    real = opset.convert(unsqueeze(inputs.of_new_tokens(inputs.attention_mask), 2), ov.Type.f32)
    zero = corners[0] if len(corners) == 1 else opset.reduce_sum(opset.concat(corners, 2), [2], keep_dims=True)
    return opset.add(opset.multiply(real, floats(0, rank=3)), opset.add(floats(1, rank=3), zero))


def _first_visible(mask: ops.Mask, query: Value) -> Value:
    """[B, 1, T, 1], counted from one like `query`."""
    limits = [opset.subtract(query, integer(mask.window - 1))] if mask.window else []
    if mask.chunk:
        number = opset.divide(opset.add(query, integer(mask.chunk - 1)), integer(mask.chunk))
        limits.append(opset.subtract(opset.multiply(number, integer(mask.chunk)), integer(mask.chunk - 1)))
    return opset.maximum(*limits) if len(limits) > 1 else limits[0]


def _difference(rising: Value, keys: Value, unit: int) -> Value:
    """(`rising` [B, 1, T, 1] - `keys` [B, 1, 1, N]) / unit, in floats.

    Positions do not fit 16 bits. So they are counted back from the last, in two digits that are subtracted apart.
    """
    last = cut(rising, 2, -1)
    (query_high, query_low), (key_high, key_low) = (_digits(opset.subtract(last, x)) for x in (rising, keys))
    high, low = (
        opset.add(opset.multiply(key, floats(scale, rank=4)), opset.multiply(query, floats(-scale, rank=4)))
        for key, query, scale in ((key_high, query_high, _BASE / unit), (key_low, query_low, 1 / unit))
    )
    return opset.add(high, low)


def _digits(number: Value) -> list[Value]:
    high = opset.divide(number, integer(_BASE))
    return [opset.convert(x, ov.Type.f32) for x in (high, opset.subtract(number, opset.multiply(high, integer(_BASE))))]


def _labelled(added: Value, mask: ops.Mask, slopes: tuple[float, ...] | None, inputs: Inputs) -> Value:
    """The same values, under a Select in which PagedAttention finds the window or the slopes.

    Its condition is one constant truth, so the other backends remove it.
    """
    size = unsqueeze(size_along(inputs.new_tokens, 1), (0, 1, 2))
    always = opset.equal(size, size)
    if slopes is not None:
        return opset.select(always, added, alibi(slopes, size, size))
    if mask.window:
        return opset.select(within_window(mask, always, size, size), added, floats(_HIDDEN))
    return added
