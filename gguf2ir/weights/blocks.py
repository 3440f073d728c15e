"""ggml's block formats, each read as `weight = scale * code + offset`, with one scale and offset a group.

Every function takes blocks as bytes, [blocks, bytes of a block], and gives its results in the order of the weights.
The byte layouts are those of ggml-common.h.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np

from gguf2ir.ggml.types import type_traits
from gguf2ir.weights.bits import bits, field, from_half, planes, repack_nibbles, weave

Reader = Callable[[np.ndarray], np.ndarray]
ScaleReader = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray | None]]


@dataclass(frozen=True)
class BlockFormat:
    group: int
    low: int  # the range of the codes
    high: int
    scales: ScaleReader  # f32 scales and offsets
    codes: Reader | None = None  # as bytes; None where they index one of ggml's grids, which ggml then looks up
    nibbles: Reader | None = None  # a shortcut to `code + 8`, packed in OpenVINO's order
    fp4: Reader | None = None  # the codes as packed E2M1 numbers, which are half the integer codes
    has_offsets: bool = False


@cache
def dequantizer(type_id: int) -> Reader | None:
    """ggml's own routine from contiguous blocks to flat f32 values, if the type has one."""
    traits = type_traits(type_id)
    if not (to_float := traits.to_float):
        return None

    def dequantize(blocks: np.ndarray) -> np.ndarray:
        values = np.empty(blocks.size // traits.block_bytes * traits.block_size, np.float32)
        to_float(blocks.ctypes.data, values.ctypes.data, values.size)
        return values

    return dequantize


def _half(blocks: np.ndarray, start: int) -> np.ndarray:
    return from_half(field(blocks, start, 2))


def _times(factors: np.ndarray, scale: np.ndarray) -> np.ndarray:
    product = factors.astype(np.float32)
    product *= scale
    return product


def _one_scale(start: int) -> ScaleReader:
    return lambda blocks: (_half(blocks, start), None)


def _scale_and_minimum(bias: int) -> ScaleReader:
    def read(blocks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        scales = _half(blocks, 0)
        return scales, bias * scales + _half(blocks, 2)

    return read


def _split_nibbles(data: np.ndarray, run: int) -> np.ndarray:
    return weave([bits(data, 0, 4), bits(data, 4, 4)], run)


def _four_bits(start: int, size: int, run: int) -> Reader:
    return lambda blocks: _split_nibbles(field(blocks, start, size), run) - 8


def _repacked(start: int, size: int, run: int) -> Reader:
    return lambda blocks: repack_nibbles(field(blocks, start, size), run)


def _looked_up(start: int, size: int, run: int, table: list[int]) -> Reader:
    single = np.array(table, np.int8)
    pairs = np.stack([np.tile(single, 16), single.repeat(16)], 1).view(np.uint16).reshape(-1)
    return lambda blocks: pairs.take(repack_nibbles(field(blocks, start, size), run))


def _five_bits(start: int) -> Reader:
    """Q5_0 and Q5_1: four bytes of fifth bits, then sixteen of nibbles."""

    def read(blocks: np.ndarray) -> np.ndarray:
        codes = _split_nibbles(field(blocks, start + 4, 16), 16).reshape(-1)
        codes |= bits(np.unpackbits(field(blocks, start, 4).reshape(-1), bitorder="little"), 0, 1, to=4)
        codes -= 16
        return codes

    return read


def _two_bit_planes(blocks: np.ndarray, start: int) -> list[np.ndarray]:
    """Two runs of 32 bytes, each of which holds four runs of 32 codes."""
    return [bits(half, shift, 2) for half in planes(blocks, start, 2, 32) for shift in (0, 2, 4, 6)]


def _q2_k_scales(blocks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    packed = field(blocks, 0, 16)
    return _times(bits(packed, 0, 4), _half(blocks, 80)), _times(bits(packed, 4, 4), -_half(blocks, 82))


def _q3_k_scales(blocks: np.ndarray) -> tuple[np.ndarray, None]:
    first, second, high = planes(blocks, 96, 3, 4)
    low = [bits(first, 0, 4), bits(second, 0, 4), bits(first, 4, 4), bits(second, 4, 4)]
    factors = weave([part | bits(high, 2 * index, 2, to=4) for index, part in enumerate(low)], 4) - 32
    return _times(factors.view(np.int8), _half(blocks, 108)), None


def _q3_k_codes(blocks: np.ndarray) -> np.ndarray:
    high = field(blocks, 0, 32)
    return weave([low | bits(high, index, 1, to=2) for index, low in enumerate(_two_bit_planes(blocks, 32))], 32) - 4


def _six_bit_scales(bias: int) -> ScaleReader:
    """Q4_K and Q5_K: two f16 factors, then twelve bytes that hold eight scales and eight minimums."""

    def read(blocks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        scale_bytes, minimum_bytes, rest = planes(blocks, 4, 3, 4)
        factors = weave([bits(scale_bytes, 0, 6), bits(rest, 0, 4) | bits(scale_bytes, 6, 2, to=4)], 4)
        minimums = weave([bits(minimum_bytes, 0, 6), bits(rest, 4, 4) | bits(minimum_bytes, 6, 2, to=4)], 4)
        scales = _times(factors, _half(blocks, 0))
        offsets = bias * scales
        offsets -= _times(minimums, _half(blocks, 2))
        return scales, offsets

    return read


def _q5_k_codes(blocks: np.ndarray) -> np.ndarray:
    high, *low = planes(blocks, 16, 5, 32)
    codes = weave([bits(low[run // 2], run % 2 * 4, 4) | bits(high, run, 1, to=4) for run in range(8)], 32)
    codes -= 16
    return codes


def _q6_k_scales(blocks: np.ndarray) -> tuple[np.ndarray, None]:
    return _times(field(blocks, 192, 16).view(np.int8), _half(blocks, 208)), None


def _q6_k_codes(blocks: np.ndarray) -> np.ndarray:
    data, runs = planes(blocks, 0, 6, 32), []
    for half in range(2):
        for run in range(4):
            codes = bits(data[2 * half + run % 2], run // 2 * 4, 4)
            codes |= bits(data[4 + half], 2 * run, 2, to=4)
            codes -= 32
            runs.append(codes)
    return weave(runs, 32)


def _odd_scales(factors: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """The IQ types store `n` for a group's factor `2n + 1`."""
    return _times(2 * factors + 1, scale)


def _nibble_scales(start: int, size: int, unit: float) -> ScaleReader:
    def read(blocks: np.ndarray) -> tuple[np.ndarray, None]:
        factors = _split_nibbles(field(blocks, start, size), 1).reshape(len(blocks), -1)
        return _odd_scales(factors, unit * _half(blocks, 0)), None

    return read


def _top_nibble_scales(first: int, step: int, unit: float) -> ScaleReader:
    return lambda blocks: (_odd_scales(blocks[:, first::step] >> 4, unit * _half(blocks, 0)), None)


def _iq3_s_scales(blocks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    # The grid holds the odd numbers from -15 to 15, which are `2 * code + 1`.
    unit, _ = _nibble_scales(106, 4, 1)(blocks)
    return 2 * unit, unit


def _iq1_s_scales(blocks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    top = blocks[:, 35::2]
    scales = _odd_scales(top >> 4 & 7, _half(blocks, 0))
    return scales, np.where(top >> 7, -scales, scales) / 8


def _iq1_m_scales(blocks: np.ndarray) -> tuple[np.ndarray, None]:
    # Four words each hold four 3-bit factors, and on top a nibble of the block's f16 scale.
    words = field(blocks, 48, 8).view(np.uint16)
    steps = np.arange(4, dtype=np.uint16)
    scale = from_half(np.bitwise_or.reduce(words >> 12 << 4 * steps, axis=1, keepdims=True))
    return _odd_scales((words[:, :, None] >> 3 * steps & 7).reshape(-1, 16), scale / 8), None


def _iq4_xs_scales(blocks: np.ndarray) -> tuple[np.ndarray, None]:
    high = field(blocks, 2, 2)
    factors = _split_nibbles(field(blocks, 4, 4), 1).reshape(-1, 8)
    factors |= weave([bits(high, shift, 2, to=4) for shift in (0, 2, 4, 6)], 1).reshape(-1, 8)
    return _times((factors - 32).view(np.int8), _half(blocks, 0)), None


def _table_scales(size: int, table: np.ndarray) -> ScaleReader:
    single = table.astype(np.float32)
    return lambda blocks: (single.take(field(blocks, 0, size)), None)


_BYTES = np.arange(256)
_IQ4_CODES = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113]
_FP4_CODES = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12]
_HALF_E8M0 = 2.0 ** (_BYTES - 128)
_HALF_E4M3 = (_BYTES % 8 + 8 * (_BYTES % 128 > 7)) * 2.0 ** (np.maximum(_BYTES % 128 // 8, 1) - 11) * (_BYTES != 127)

FORMATS: dict[str, BlockFormat] = {
    "Q4_0": BlockFormat(32, -8, 7, _one_scale(0), _four_bits(2, 16, 16), _repacked(2, 16, 16)),
    "Q4_1": BlockFormat(
        32, -8, 7, _scale_and_minimum(8), _four_bits(4, 16, 16), _repacked(4, 16, 16), has_offsets=True
    ),
    "Q5_0": BlockFormat(32, -16, 15, _one_scale(0), _five_bits(2)),
    "Q5_1": BlockFormat(32, -16, 15, _scale_and_minimum(16), _five_bits(4), has_offsets=True),
    "Q8_0": BlockFormat(32, -128, 127, _one_scale(0), lambda blocks: field(blocks, 2, 32)),
    "Q2_K": BlockFormat(
        16, 0, 3, _q2_k_scales, lambda blocks: weave(_two_bit_planes(blocks, 16), 32), has_offsets=True
    ),
    "Q3_K": BlockFormat(16, -4, 3, _q3_k_scales, _q3_k_codes),
    "Q4_K": BlockFormat(
        32, -8, 7, _six_bit_scales(8), _four_bits(16, 128, 32), _repacked(16, 128, 32), has_offsets=True
    ),
    "Q5_K": BlockFormat(32, -16, 15, _six_bit_scales(16), _q5_k_codes, has_offsets=True),
    "Q6_K": BlockFormat(16, -32, 31, _q6_k_scales, _q6_k_codes),
    "IQ1_S": BlockFormat(32, -1, 1, _iq1_s_scales, has_offsets=True),
    "IQ1_M": BlockFormat(16, -9, 9, _iq1_m_scales),
    "IQ2_XXS": BlockFormat(32, -43, 43, _top_nibble_scales(9, 8, 1 / 8)),
    "IQ2_XS": BlockFormat(16, -43, 43, _nibble_scales(66, 8, 1 / 8)),
    "IQ2_S": BlockFormat(16, -43, 43, _nibble_scales(74, 8, 1 / 8)),
    "IQ3_XXS": BlockFormat(32, -62, 62, _top_nibble_scales(69, 4, 1 / 4)),
    "IQ3_S": BlockFormat(32, -8, 7, _iq3_s_scales, has_offsets=True),
    "IQ4_NL": BlockFormat(32, -127, 113, _one_scale(0), _looked_up(2, 16, 16, _IQ4_CODES)),
    "IQ4_XS": BlockFormat(32, -127, 113, _iq4_xs_scales, _looked_up(8, 128, 16, _IQ4_CODES)),
    "TQ1_0": BlockFormat(256, -1, 1, _one_scale(52)),
    "TQ2_0": BlockFormat(256, -1, 2, _one_scale(64), lambda blocks: weave(_two_bit_planes(blocks, 0), 32) - 1),
    "Q1_0": BlockFormat(128, -1, 1, _one_scale(0)),
    "Q2_0": BlockFormat(64, -1, 2, _one_scale(0)),
    "MXFP4": BlockFormat(
        32, -12, 12, _table_scales(1, _HALF_E8M0), _looked_up(1, 16, 16, _FP4_CODES), fp4=_repacked(1, 16, 16)
    ),
    "NVFP4": BlockFormat(
        16, -12, 12, _table_scales(4, _HALF_E4M3), _looked_up(4, 32, 8, _FP4_CODES), fp4=_repacked(4, 32, 8)
    ),
}
