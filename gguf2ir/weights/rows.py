"""Read any range of a matrix's rows from the file."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from gguf2ir.errors import SourceError, UnsupportedModelError
from gguf2ir.ggml.types import type_traits
from gguf2ir.source import GgufModel
from gguf2ir.weights.bits import from_half
from gguf2ir.weights.blocks import dequantizer
from gguf2ir.weights.profile import Role

PLAIN_TYPES = {"F32": "<f4", "F64": "<f8", "I8": "i1", "I16": "<i2", "I32": "<i4", "I64": "<i8"}


@dataclass(frozen=True)
class Matrix:
    """A GGUF tensor [out, in] or a stack [E, out, in]. `rows` picks and orders the rows of each matrix."""

    tensor: str
    role: Role
    rows: tuple[int, ...] | None = None


class Delta(Protocol):
    """A change to a tensor's values."""

    def rows(self, indices: np.ndarray) -> np.ndarray:
        """What to add to these rows of the tensor, which count through all matrices of a stack."""


class Rows:
    """A tensor as one long matrix, in which the matrices of a stack follow one another.

    `order` picks the rows of each matrix; unless `stacked`, the whole tensor counts as one matrix.
    """

    def __init__(
        self,
        model: GgufModel,
        tensor: str,
        order: Sequence[int] | np.ndarray | None = None,
        *,
        stacked: bool = True,
        deltas: Sequence[Delta] = (),
    ) -> None:
        self.info = model.tensors[tensor]
        self.deltas = deltas
        # The type of `blocks`, or None where they are not the whole of the values.
        self.type_name = None if deltas else self.info.type_name
        self.from_f32 = self.info.type_name == "F32"
        self.main_type = model.main_type
        *outer, height, self.columns = (1, 1, *self.info.shape)
        self.matrices = math.prod(outer)
        if not stacked:
            self.matrices, height = 1, self.matrices * height
        self.height = height if order is None else len(order)
        self.count = self.matrices * self.height
        self._stored_height = height
        self._order = None if order is None else np.asarray(order, np.intp)
        self._model = model

    def blocks(self, start: int, stop: int) -> np.ndarray:
        """The rows as they are stored, without any delta: contiguous bytes, [blocks, bytes of a block]."""
        traits = type_traits(self.info.type_id)
        return self._model.tensor_rows(self.info.name, self.indices(start, stop)).reshape(-1, traits.block_bytes)

    def values(self, start: int, stop: int) -> np.ndarray:
        """The rows as f32, which may be read-only. They are all finite."""
        values = self.dequantize(self.blocks(start, stop)).reshape(-1, self.columns)
        for delta in self.deltas:
            values = values + delta.rows(self.indices(start, stop))
        self.peak(values)
        return values

    def dequantize(self, blocks: np.ndarray) -> np.ndarray:
        name = self.info.type_name
        if name in PLAIN_TYPES:
            with np.errstate(over="ignore"):
                return blocks.reshape(-1).view(PLAIN_TYPES[name]).astype(np.float32, copy=False)
        if name == "F16":
            return from_half(blocks.reshape(-1))
        dequantize = dequantizer(self.info.type_id)
        if dequantize is None:
            raise UnsupportedModelError(
                f"Tensor {self.info.name} has type {name}, which llama.cpp uses only for intermediate results."
            )
        return dequantize(blocks)

    def peak(self, numbers: np.ndarray) -> float:
        """The largest magnitude among numbers that come from this tensor. Refuses the tensor if any is not finite."""
        peak = float(np.maximum(numbers.max(), -numbers.min()))
        if not math.isfinite(peak):
            raise self.not_finite()
        return peak

    def not_finite(self) -> SourceError:
        return SourceError(
            f"Tensor {self.info.name} holds NaN or infinite weights; the file is damaged or was converted wrongly. "
            "Get it again, or choose another quantization."
        )

    def indices(self, start: int, stop: int) -> np.ndarray:
        """Where these rows lie in the tensor."""
        wanted = np.arange(start, min(stop, self.count))
        if self._order is None:
            return wanted
        matrix, row = np.divmod(wanted, self.height)
        return matrix * self._stored_height + self._order[row]


class InterleavedRows(Rows):
    """The rows of two stacks of one shape, taken in turn."""

    def __init__(self, first: Rows, second: Rows) -> None:
        assert (first.matrices, first.height, first.columns) == (second.matrices, second.height, second.columns)
        self.info, self.deltas = first.info, [*first.deltas, *second.deltas]
        self.type_name = first.type_name if first.type_name == second.type_name else None
        self.from_f32, self.main_type = first.from_f32 or second.from_f32, first.main_type
        self.matrices, self.columns = first.matrices, first.columns
        self.height, self.count = 2 * first.height, 2 * first.count
        self._halves = first, second

    def blocks(self, start: int, stop: int) -> np.ndarray:
        return self._interleave(Rows.blocks, start, stop)

    def values(self, start: int, stop: int) -> np.ndarray:
        return self._interleave(Rows.values, start, stop)

    def not_finite(self) -> SourceError:
        for half in self._halves:  # one of them refuses itself, by its own name
            for start in range(0, half.count, 256):
                half.values(start, start + 256)
        return super().not_finite()

    def _interleave(self, read: Callable[[Rows, int, int], np.ndarray], start: int, stop: int) -> np.ndarray:
        first, end = start // 2, (min(stop, self.count) + 1) // 2
        halves = [read(half, first, end) for half in self._halves]
        rows = np.stack([half.reshape(end - first, -1) for half in halves], 1).reshape(2 * (end - first), -1)
        return rows[start - 2 * first : stop - 2 * first].reshape(-1, halves[0].shape[1])


def read_matrix(
    model: GgufModel, matrices: Sequence[Matrix], deltas: Mapping[str, Sequence[Delta]], *, stacked: bool
) -> Rows:
    """The rows of one matrix, or of two interleaved."""
    first, *second = (Rows(model, m.tensor, m.rows, stacked=stacked, deltas=deltas.get(m.tensor, ())) for m in matrices)
    return InterleavedRows(first, *second) if second else first
