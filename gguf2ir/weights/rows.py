"""Read any range of a matrix's rows from the mapped file."""

import math
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from gguf2ir.errors import SourceError, UnsupportedModelError
from gguf2ir.llama import ggml
from gguf2ir.source import GgufModel
from gguf2ir.weights.bits import from_half
from gguf2ir.weights.blocks import dequantizer

PLAIN_TYPES = {"F32": "<f4", "F64": "<f8", "I8": "i1", "I16": "<i2", "I32": "<i4", "I64": "<i8"}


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
        *outer, height, self.columns = (1, 1, *self.info.shape)
        self.matrices = math.prod(outer)
        self._stored_count = self.matrices * height
        if not stacked:
            self.matrices, height = 1, self._stored_count
        self.height = height if order is None else len(order)
        self.count = self.matrices * self.height
        self._stored_height = height
        self._order = None if order is None else np.asarray(order, np.intp)
        self._model = model

    def blocks(self, start: int, stop: int) -> np.ndarray:
        """The rows as they are stored, without any delta: contiguous bytes, [blocks, bytes of a block]."""
        traits = ggml.type_traits(self.info.type_id)
        assert traits is not None
        stored = self._model.tensor_bytes(self.info.name).reshape(self._stored_count, -1)
        chosen = stored[start:stop] if self._order is None else stored[self._indices(start, stop)]
        return chosen.reshape(-1, traits.block_bytes)

    def values(self, start: int, stop: int) -> np.ndarray:
        """The rows as f32, which may be a read-only view of the file. They are all finite."""
        values = self.dequantize(self.blocks(start, stop)).reshape(-1, self.columns)
        for delta in self.deltas:
            values = values + delta.rows(self._indices(start, stop))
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

    def _indices(self, start: int, stop: int) -> np.ndarray:
        wanted = np.arange(start, min(stop, self.count))
        if self._order is None:
            return wanted
        matrix, row = np.divmod(wanted, self.height)
        return matrix * self._stored_height + self._order[row]
