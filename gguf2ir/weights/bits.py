"""Bit work on whole arrays.

NumPy is fast only along a long, contiguous axis, and a block's fields are a few bytes long. So fields are first
gathered into planes, which hold one field of every block, and are woven back into order when the arithmetic is done.
"""

from collections.abc import Sequence

import numpy as np

HALF_MAX = 65504.0
HALF_MIN_NORMAL = 2.0**-14
HALF_STEP = 2.0**-24

_HALVES = np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)
_MIN_NORMAL_BITS = np.float32(HALF_MIN_NORMAL).view(np.uint32)


def planes(blocks: np.ndarray, start: int, count: int, width: int) -> np.ndarray:
    """`count` adjacent fields of `width` bytes, from byte `start` of each block: [count, blocks, width]."""
    fields = blocks[:, start : start + count * width].view(f"V{width}")
    return fields.T.copy().view(np.uint8).reshape(count, -1, width)


def field(blocks: np.ndarray, start: int, width: int) -> np.ndarray:
    """One field of each block, contiguous: [blocks, width]."""
    return planes(blocks, start, 1, width)[0]


def weave(parts: Sequence[np.ndarray], width: int) -> np.ndarray:
    """Bytes taken from each of the contiguous `parts` in turn, `width` at a time."""
    unit = f"V{width}"
    woven = np.empty((parts[0].nbytes // width, len(parts)), unit)
    for index, part in enumerate(parts):
        woven[:, index] = part.reshape(-1).view(unit)
    return woven.view(np.uint8)


def bits(data: np.ndarray, start: int, count: int, to: int = 0) -> np.ndarray:
    """`count` bits of every byte, from bit `start`, moved to bit `to`."""
    mask = ((1 << count) - 1) << to
    if start == to:
        return data & mask
    # Shifts of single bytes are slow; what a wider shift carries into the next byte is masked away.
    words = data.view(np.uint16) if data.shape[-1] % 2 == 0 else data
    moved = (words >> (start - to) if start > to else words << (to - start)).view(np.uint8)
    moved &= mask
    return moved


def pack_nibbles(codes: np.ndarray) -> np.ndarray:
    """The low four bits of each byte, two to a byte, the first in the low half: OpenVINO's order."""
    flat = np.ascontiguousarray(codes).reshape(-1).view(np.uint8)
    if len(flat) % 2:
        flat = np.append(flat, np.uint8(0))
    pairs = flat.view(np.uint16) & 0x0F0F
    pairs |= pairs >> 4
    return pairs.astype(np.uint8)


def repack_nibbles(data: np.ndarray, run: int) -> np.ndarray:
    """From ggml's order, where `run` bytes hold `run` codes in their low halves and then `run` in their high ones."""
    words = data.reshape(-1).view(np.uint16)
    swap = words >> 4
    swap ^= words
    swap &= 0x00F0
    swap *= 0x11
    swap ^= words  # the two middle nibbles of each word have changed places
    low = swap.astype(np.uint8)
    swap >>= 8
    return weave([low, swap.astype(np.uint8)], run // 2)


def from_half(data: np.ndarray) -> np.ndarray:
    """f16 values, given as any contiguous array, as f32."""
    return _HALVES.take(data.view(np.uint16))


def to_half(values: np.ndarray) -> np.ndarray:
    """`values.astype(float16)` for f32 values within HALF_MAX, several times faster."""
    magnitude = np.abs(values)
    exponent = magnitude.view(np.uint32) & 0x7F800000
    np.maximum(exponent, _MIN_NORMAL_BITS, out=exponent)
    # Adding a number 2^13 times as large makes the processor round to f16's precision.
    large = exponent + (13 << 23)
    magnitude += large.view(np.float32)
    half = magnitude.view(np.uint32)
    half -= large
    exponent -= _MIN_NORMAL_BITS
    exponent >>= 13
    half += exponent
    sign = np.right_shift(values.view(np.uint32), 16, out=large)
    sign &= 0x8000
    half |= sign
    return half.astype(np.uint16).view(np.float16)
