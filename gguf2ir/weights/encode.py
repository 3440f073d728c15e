"""Turn a range of rows into the bytes of a layout's parts."""

from dataclasses import dataclass

import numpy as np

from gguf2ir.weights.bits import HALF_MAX, HALF_MIN_NORMAL, from_half, pack_nibbles, to_half
from gguf2ir.weights.blocks import BlockFormat
from gguf2ir.weights.layout import FLOAT_ELEMENTS, Choice, Layout, Shift, source_format
from gguf2ir.weights.quantize import Quantized, quantize
from gguf2ir.weights.rows import Rows

_INFINITY_BITS = {"f16": 0x7C00, "bf16": 0x7F80}
# Weights in a step: few enough to stay in the cache, and enough that threads seldom wait for the interpreter.
_STEP_AS_BYTES, _STEP_AS_FLOATS = 1 << 21, 1 << 18


class BeyondHalfError(Exception):
    """f16 cannot hold this matrix's numbers; it needs the widened layout."""


@dataclass(frozen=True)
class Encoded:
    parts: list[np.ndarray]  # contiguous, in the order of Layout.parts
    peak: float = 0  # the largest number that was rounded to f16 with a loss


def step_rows(rows: Rows, choice: Choice) -> int:
    """How many rows to encode at a time. The number is even, so that 4-bit zero points fill whole bytes."""
    source = source_format(rows)
    as_bytes = _is_copy(rows, choice.layout) or (choice.exact and choice.layout.group and source and source.codes)
    return max(1, (_STEP_AS_BYTES if as_bytes else _STEP_AS_FLOATS) // rows.columns // 2) * 2


def encode(rows: Rows, choice: Choice, start: int, stop: int) -> Encoded:
    layout, source = choice.layout, source_format(rows)
    if not layout.group:
        return _floats(rows, layout, start, stop)
    if choice.exact and source is not None:
        return _carried_over(rows, source, layout, start, stop)
    return encode_quantized(rows, layout, quantize(rows.values(start, stop), layout))


def encode_quantized(rows: Rows, layout: Layout, quantized: Quantized) -> Encoded:
    scales = np.ascontiguousarray(quantized.scales, np.float32)
    peak = rows.peak(scales)
    parts = [_packed(quantized.codes, layout), _narrowed(scales, peak * max(map(abs, layout.code_range)), layout)]
    if quantized.zero_points is not None:
        parts.append(_packed(quantized.zero_points, layout))
    return Encoded(parts, peak)


def _is_copy(rows: Rows, layout: Layout) -> bool:
    return FLOAT_ELEMENTS.get(rows.type_name) == layout.element


def _floats(rows: Rows, layout: Layout, start: int, stop: int) -> Encoded:
    if layout.element == "f32":
        return Encoded([rows.values(start, stop)])
    if _is_copy(rows, layout):
        words = rows.blocks(start, stop).reshape(-1).view(np.uint16)
        # As signed numbers the positive floats are the greatest, and as unsigned ones the negative floats.
        if max(words.view(np.int16).max(), words.max() & 0x7FFF) >= _INFINITY_BITS[layout.element]:
            raise rows.not_finite()
        return Encoded([words])
    values = rows.values(start, stop)
    peak = rows.peak(values)
    return Encoded([_narrowed(values, peak, layout)], peak)


def _carried_over(rows: Rows, source: BlockFormat, layout: Layout, start: int, stop: int) -> Encoded:
    blocks = rows.blocks(start, stop)
    scales, offsets = source.scales(blocks)
    scales = scales.reshape(stop - start, -1)
    offsets = None if offsets is None else offsets.reshape(scales.shape)
    largest = rows.peak(scales) * max(source.high, -source.low) + (0 if offsets is None else rows.peak(offsets))
    if largest > np.finfo(np.float32).max:
        rows.values(start, stop)  # refuses the tensor if any weight does overflow
    if layout.element == "f4e2m1" and source.fp4:
        codes, scales = source.fp4(blocks), 2 * scales
    elif layout.shift is Shift.float_zero_point and offsets is not None:
        codes, scales, offsets = _with_zero_points(rows, source, layout, blocks, scales, offsets)
    elif layout.bits == 4 and source.nibbles:
        codes = source.nibbles(blocks)
        codes ^= 0x88
    else:
        codes = _packed(_codes(rows, source, blocks, scales, offsets), layout)
    if layout.scale_element == "f16":
        _require_precision(scales, codes)
    if source.group != layout.group:
        scales = scales.repeat(source.group // layout.group)
    scales = scales if layout.stores_f32_scales else _narrowed(scales, largest, layout)
    return Encoded([codes, scales, *([] if offsets is None else [_narrowed(offsets, largest, layout)])])


def _codes(
    rows: Rows, source: BlockFormat, blocks: np.ndarray, scales: np.ndarray, offsets: np.ndarray | None
) -> np.ndarray:
    if source.codes:
        return source.codes(blocks).view(np.uint8)
    codes = rows.dequantize(blocks).reshape(-1, source.group)
    if offsets is not None:
        codes -= offsets.reshape(-1, 1)
    codes /= np.where(scales, scales, 1).reshape(-1, 1)
    return np.rint(codes, out=codes).astype(np.int8).view(np.uint8)


def _with_zero_points(
    rows: Rows, source: BlockFormat, layout: Layout, blocks: np.ndarray, scales: np.ndarray, offsets: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Unsigned codes, scales and float zero points that give the same weights."""
    if layout.bits == 4 and source.nibbles:
        codes = source.nibbles(blocks)
    else:
        codes = _packed(_codes(rows, source, blocks, scales, offsets) + -source.low, layout)
    # A group may be all offset, with a scale that is zero or next to it. Its offset then becomes the scale.
    flat = np.abs(scales) * (HALF_MAX / 2) <= np.abs(offsets)
    zero_points = -source.low - offsets / np.where(flat, 1, scales)
    if flat.any():
        codes.reshape(flat.size, -1)[flat.reshape(-1)] = 0
        scales, zero_points = np.where(flat, -offsets, scales), np.where(flat, 1, zero_points)
    return codes, scales, zero_points


def _require_precision(scales: np.ndarray, codes: np.ndarray) -> None:
    """Raises if a row has only scales that are too small for f16 to keep."""
    if (np.abs(scales[:, 0]) >= HALF_MIN_NORMAL).all():
        return
    faint = np.abs(scales).max(1) < HALF_MIN_NORMAL
    if faint.any():
        changed = from_half(to_half(scales[faint])) != scales[faint]
        if (changed & codes.reshape(*scales.shape, -1)[faint].any(2)).any():
            raise BeyondHalfError


def _packed(codes: np.ndarray, layout: Layout) -> np.ndarray:
    return pack_nibbles(codes) if layout.bits == 4 else np.ascontiguousarray(codes)


def _narrowed(numbers: np.ndarray, largest_weight: float, layout: Layout) -> np.ndarray:
    """The weights are multiplied out in the type of their scales, so they too must fit it."""
    if layout.scale_element == "f32":
        return numbers
    if largest_weight > HALF_MAX:
        raise BeyondHalfError
    return to_half(numbers)
