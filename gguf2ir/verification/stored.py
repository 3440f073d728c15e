"""An export's matrices, read back as rows of the source's tensors.

The llama.cpp process imports this module, so it does without OpenVINO.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self
from xml.etree import ElementTree

import numpy as np

from gguf2ir import late
from gguf2ir.reference.rounding import LOOKED_UP, Rounding
from gguf2ir.results import TensorRecord
from gguf2ir.runtime.export import Export, rounding_of
from gguf2ir.source import GgufModel

_DTYPES = {"f32": "<f4", "f16": "<f2", "i8": "i1", "u8": "u1"}
_PAIRS = np.stack([np.arange(256) & 15, np.arange(256) >> 4], 1).astype(np.float32)
_NIBBLES = {"u4": _PAIRS, "i4": np.where(_PAIRS < 8, _PAIRS, _PAIRS - 16)}  # the two codes of each byte
_SAMPLED_ROWS = 16
# Calibration moves weights further than the nearest code. Unrelated rows lie twice their squared size apart.
_TIMES_THE_ROUNDING, _SHARE_OF_SIZE = 10, 0.5


@dataclass(frozen=True)
class StoredFile:
    """Another IR of the folder, such as the image encoder, with the records of its matrices."""

    model_path: Path
    tensors: list[TensorRecord]

    @classmethod
    def holding(cls, model_path: Path, tensors: Sequence[TensorRecord]) -> Self:
        """With those of the `tensors` that the file has."""
        constants = _constants(model_path)
        return cls(model_path, [each for each in tensors if each["name"] in constants])

    @property
    def files(self) -> dict[Path, list[TensorRecord]]:
        return {self.model_path: self.tensors}


@dataclass(frozen=True)
class _Constant:
    element: str
    offset: int
    width: int  # numbers in a row

    def rows(self, file: np.ndarray, indices: np.ndarray) -> np.ndarray:
        data = file[self.offset :]
        if self.element in _DTYPES:
            dtype = np.dtype(_DTYPES[self.element])
            return _byte_rows(data, self.width * dtype.itemsize, indices).view(dtype).astype(np.float32)
        table = _NIBBLES[self.element]
        if self.width % 2 == 0:
            return table.take(_byte_rows(data, self.width // 2, indices), 0).reshape(-1, self.width)
        places = indices[:, None] * self.width + np.arange(self.width)  # Neighbouring rows share a byte.
        return table[data[places // 2], places % 2]


def _byte_rows(data: np.ndarray, size: int, indices: np.ndarray) -> np.ndarray:
    return data[: len(data) // size * size].reshape(-1, size)[indices]


@dataclass(frozen=True)
class _Piece:
    """What one of the IR's matrices holds of a tensor. In a stack, each matrix has its rows in the same places."""

    places: np.ndarray  # for each of the tensor's rows, or -1
    height: int
    codes: _Constant
    scales: _Constant | None
    zero_points: _Constant | None
    offsets: _Constant | None

    def overwrite(self, file: np.ndarray, numbers: np.ndarray, rows: np.ndarray) -> None:
        matrices, wanted = np.divmod(numbers, len(self.places))
        is_held = self.places[wanted] >= 0
        if not is_held.any():
            return
        indices = (matrices * self.height + self.places[wanted])[is_held]
        values = self.codes.rows(file, indices)
        if self.scales:
            groups = values.reshape(len(indices), self.scales.width, -1)
            if self.zero_points:
                groups -= self.zero_points.rows(file, indices)[..., None]
            groups *= self.scales.rows(file, indices)[..., None]
            if self.offsets:
                groups += self.offsets.rows(file, indices)[..., None]
        rows[is_held] = values


@dataclass
class StoredTensor:
    path: Path
    pieces: list[_Piece]
    _file: np.ndarray | None = None

    def overwrite(self, first: int, rows: np.ndarray) -> None:
        """Replace those of the tensor's rows, from number `first` on, that the export has rounded."""
        if self._file is None:
            self._file = np.asarray(np.memmap(self.path, np.uint8, "r"))
        for piece in self.pieces:
            piece.overwrite(self._file, np.arange(first, first + len(rows)), rows)


def stored_tensors(model: GgufModel, export: Export | StoredFile) -> dict[str, StoredTensor] | None:
    """The rounded ones. None if the IR was edited, or if it holds one row twice, rounded in two ways."""
    stored: dict[str, StoredTensor] = {}
    for path, entries in export.files.items():
        if (found := _stored_in(path, entries, model)) is None:
            return None
        # A tied embedding is in two files, each with a rounding of its own.
        stored |= {tensor + LOOKED_UP * (tensor in stored): each for tensor, each in found.items()}
    rounded = {name.removesuffix(LOOKED_UP) for name, each in stored.items() if each.pieces}
    return {name: each for name, each in stored.items() if name.removesuffix(LOOKED_UP) in rounded}


def _stored_in(path: Path, entries: list[TensorRecord], model: GgufModel) -> dict[str, StoredTensor] | None:
    constants = _constants(path)
    pieces, uses = defaultdict(list), defaultdict(list)
    try:
        for entry in entries:
            for tensor, places in _places(entry, model):
                uses[tensor].append(places >= 0)
                if not entry["exact"]:
                    pieces[tensor].append(_Piece(places, entry["shape"][-2], *_parts(entry, constants)))
        if any(np.sum(uses[tensor], 0).max() > 1 for tensor in pieces):
            return None
    except (LookupError, ValueError):
        return None
    return {tensor: StoredTensor(path.with_suffix(".bin"), pieces[tensor]) for tensor in uses}


def mismatched_tensors(model: GgufModel, export: Export | StoredFile) -> list[str]:
    """Those with a row that rounding the source does not explain. A sample is read, with a row of every expert."""
    mismatched = []
    for path, entries in export.files.items():
        constants, file = _constants(path), np.asarray(np.memmap(path.with_suffix(".bin"), np.uint8, "r"))
        for entry in entries:
            with suppress(LookupError, ValueError):  # The IR was edited, or the source is another model.
                for tensor, places in _places(entry, model):
                    piece = _Piece(places, entry["shape"][-2], *_parts(entry, constants))
                    if _is_mismatched(piece, file, model, tensor, rounding_of(entry)):
                        mismatched.append(tensor)
    return list(dict.fromkeys(mismatched))


def _is_mismatched(piece: _Piece, file: np.ndarray, model: GgufModel, tensor: str, layout: Rounding) -> bool:
    held, matrices = np.flatnonzero(piece.places >= 0), late.weights.Rows(model, tensor).count // len(piece.places)
    held = held[:: -(-len(held) * matrices // _SAMPLED_ROWS)]
    numbers = (np.arange(matrices)[:, None] * len(piece.places) + held).ravel()
    right = late.weights.Rows(model, tensor, numbers, stacked=False).values(0, len(numbers))
    found = right.copy()
    piece.overwrite(file, numbers, found)
    differences = (found - right, layout.apply(right.copy()) - right, right)
    lost, explained, sizes = (np.square(rows, dtype=float).sum(1) for rows in differences)
    return bool((lost > _TIMES_THE_ROUNDING * explained + _SHARE_OF_SIZE * np.maximum(sizes, sizes.mean())).any())


def _constants(path: Path) -> dict[str, dict[str, str]]:
    return {
        layer.get("name", ""): data.attrib
        for layer in ElementTree.parse(path).iterfind("layers/layer[@type='Const']")
        for data in layer.iterfind("data")
    }


def _places(entry: TensorRecord, model: GgufModel) -> Iterator[tuple[str, np.ndarray]]:
    *stack, height, columns = entry["shape"]
    origins = entry["made_of"]
    for turn, origin in enumerate(origins):
        count = math.prod(model.tensors[origin["tensor"]].shape) // math.prod([*stack, columns])
        places = np.full(count, -1, np.int32)
        ranges = late.weights.plan.parse_rows(origin["rows"]) if origin["rows"] else [range(count)]
        places[np.concatenate([np.arange(x.start, x.stop, x.step) for x in ranges])] = range(turn, height, len(origins))
        yield origin["tensor"], places


def _parts(
    entry: TensorRecord, constants: Mapping[str, Mapping[str, str]]
) -> tuple[_Constant, _Constant | None, _Constant | None, _Constant | None]:
    name, rows = entry["name"], entry["shape"][:-1]
    scales, shifts = (
        _constant(constants[part], rows) if part in constants else None for part in (f"{name}/scales", f"{name}/shifts")
    )
    zero_points, offsets = (None, shifts) if entry["has_offsets"] else (shifts, None)
    return _constant(constants[name], rows), scales, zero_points, offsets


def _constant(data: Mapping[str, str], rows: Sequence[int]) -> _Constant:
    if (element := data["element_type"]) not in _DTYPES | _NIBBLES:
        raise ValueError(element)
    return _Constant(element, int(data["offset"]), math.prod(map(int, data["shape"].split(","))) // math.prod(rows))
