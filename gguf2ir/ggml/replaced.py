"""Other values for a weight of llama.cpp's graph, in types that ggml multiplies quickly."""

import numpy as np

from gguf2ir.ggml import types
from gguf2ir.ggml.abi import Tensor, base, tensor_at

_HALF_MAX = 65504
_Q6_K = np.dtype([("low", "V128"), ("high", "V64"), ("scales", "i1", 16), ("unit", "<f2")])
_TWO_BITS = np.uint64(0x0303030303030303)


class ReplacedWeight:
    """All zero at first. Q8_0 holds any values closely enough.

    `nibbles` says that all codes will have 4 bits. Those are then kept in Q6_K too, if that fits the rows. Its products
    take a third of the time, but round the activations in larger groups.
    """

    def __init__(self, weight: int, nibbles: bool = False) -> None:
        columns = tensor_at(weight).ne[0]
        self.tensor, self._rows = _zeros_like(weight, types.F32 if columns % 32 else types.Q8_0)
        self.quick: Tensor | None = None
        if nibbles and columns % 256 == 0:
            self.quick, self._quick_rows = _zeros_like(weight, types.Q6_K)

    def write(self, rows: np.ndarray, values: np.ndarray) -> None:
        """Set the rows with these indices, which count on through the matrices of a stack."""
        values = np.ascontiguousarray(values, np.float32)
        packed = np.empty((len(values), self._rows.shape[1]), np.uint8)
        base().ggml_quantize_chunk(self.tensor.type, values.ctypes.data, packed.ctypes.data, 0, *values.shape, None)
        self._rows[rows], self.quick = packed, None

    def write_codes(self, rows: np.ndarray, codes: np.ndarray, scales: np.ndarray) -> None:
        """Like `write`, for int8 codes times a scale for each group of a row. Mostly they can be taken as they are."""
        halves, group = scales.clip(-_HALF_MAX, _HALF_MAX).astype(np.float16), codes.shape[1] // scales.shape[1]
        if group % 32 or (halves != scales).any():
            self.write(rows, codes * scales.repeat(group, 1))
            return
        self._rows[rows] = _as_q8_0(codes, halves.repeat(group // 32, 1))
        if self.quick:
            self._quick_rows[rows] = _as_q6_k(codes, scales.repeat(group // 16, 1)).reshape(len(codes), -1)


def _zeros_like(weight: int, kind: int) -> tuple[Tensor, np.ndarray]:
    """The tensor, and the bytes of its rows."""
    tensor, traits = Tensor.from_buffer_copy(tensor_at(weight)), types.type_traits(kind)
    columns, rows, matrices, stacks = tensor.ne
    row_bytes = columns // traits.block_size * traits.block_bytes
    memory = np.zeros((rows * matrices * stacks, row_bytes), np.uint8)
    tensor.type, tensor.data = kind, memory.ctypes.data
    tensor.nb[:] = traits.block_bytes, row_bytes, row_bytes * rows, row_bytes * rows * matrices
    return tensor, memory


def _as_q8_0(codes: np.ndarray, scales: np.ndarray) -> np.ndarray:
    blocks = np.empty(scales.shape, [("scale", "<f2"), ("codes", "V32")])
    blocks["scale"], blocks["codes"] = scales, np.ascontiguousarray(codes).view("V32")
    return blocks.view(np.uint8)


def _as_q6_k(codes: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """Four times each code is its 6-bit one. The scales of a block become 8-bit multiples of its unit."""
    scales = scales.reshape(-1, 16) / 4
    blocks = np.empty(len(scales), _Q6_K)
    blocks["unit"] = np.nextafter((np.abs(scales).max(1) / 127).astype(np.float16), np.float16(np.inf))
    blocks["scales"] = np.rint(scales / blocks["unit"][:, None])
    # Each half of a block is four runs of 32 codes, which share their bytes. This moves eight codes at a time.
    runs = np.add(codes, 8, order="C").view("<u8").reshape(-1, 4, 4)
    low, high = (runs & _TWO_BITS) << 2, (runs >> 2) & _TWO_BITS
    blocks["low"] = (low[:, :2] | low[:, 2:] << 4).reshape(-1).view("V128")
    blocks["high"] = (high[:, 0] | high[:, 1] << 2 | high[:, 2] << 4 | high[:, 3] << 6).reshape(-1).view("V64")
    return blocks.view(np.uint8)
