"""An open GGUF file, or the parts of a split one."""

import math
import os
from collections.abc import Mapping
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any, Self

import numpy as np

from gguf2ir.errors import SourceError
from gguf2ir.source.file import SourceFile
from gguf2ir.source.header import MAX_HEADER_BYTES, Header, TensorInfo, UnfinishedHeaderError, parse_header
from gguf2ir.source.parts import model_stem, part_names

MAX_NAME_LENGTH = 200
_FIRST_READ = 2**18
_LONGEST_GAP = 2**15  # bytes between two rows that are quicker to read than to skip


class GgufModel:
    """Metadata and tensors. Reading a file that has changed raises `SourceError`, as does leaving a `with` block."""

    def __init__(self, parts: list["_Part"]) -> None:
        self.paths: tuple[Path, ...] = tuple(part.path for part in parts)
        self.header: Header = parts[0].header
        self.metadata: Mapping[str, Any] = self.header.metadata
        self.tensors: Mapping[str, TensorInfo] = {
            name: tensor for part in parts for name, tensor in part.header.tensors.items()
        }
        self.origin: str = str(self.paths[0])  # where the model came from, in a form that `resolve` takes
        self.generation_overrides: dict[str, Any] = {}  # settings kept beside the file, as generation_config keys
        self.adapter_paths: tuple[Path, ...] = ()  # LoRA adapters that are kept beside it, and belong to it
        self._files = {part.path: part.file for part in parts}

    @property
    def architecture(self) -> str:
        return self.text("general.architecture")

    @property
    def name(self) -> str:
        return self.text("general.name").strip()[:MAX_NAME_LENGTH] or model_stem(Path(self.origin).name)

    def text(self, key: str) -> str:
        """The string stored under `key`; empty if there is none."""
        value = self.metadata.get(key)
        return value if isinstance(value, str) else ""

    def integer(self, key: str) -> int | None:
        """The integer stored under `key`, if there is one."""
        value = self.metadata.get(key)
        return value if type(value) is int else None

    def tensor_bytes(self, name: str, start: int = 0, stop: int | None = None) -> np.ndarray:
        """The tensor as it is stored, or a slice of that: a flat, read-only array of uint8."""
        tensor = self.tensors[name]
        span = range(tensor.nbytes)[start:stop]
        return self._files[tensor.path].read(tensor.offset + span.start, len(span))

    def tensor_rows(self, name: str, indices: np.ndarray) -> np.ndarray:
        """[indices, bytes of a row]. The indices count through all matrices of a stack."""
        tensor = self.tensors[name]
        width = tensor.nbytes // math.prod(tensor.shape[:-1])
        if len(indices) and (np.diff(indices) == 1).all():
            return self.tensor_bytes(name, int(indices[0]) * width, (int(indices[-1]) + 1) * width).reshape(-1, width)
        rows, order = np.empty((len(indices), width), np.uint8), np.argsort(indices)
        ascending = indices[order].astype(np.int64)
        starts = np.flatnonzero(np.diff(ascending, prepend=-np.inf) * width > _LONGEST_GAP + width)
        for start, stop in pairwise([*starts.tolist(), len(indices)]):
            first, last = int(ascending[start]), int(ascending[stop - 1])
            run = self.tensor_bytes(name, first * width, (last + 1) * width).reshape(-1, width)
            rows[order[start:stop]] = run[ascending[start:stop] - first]
        return rows

    def close(self) -> None:
        for file in self._files.values():
            file.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        """A change comes before any other failure, which it may well have caused: llama.cpp maps the files."""
        self.close()
        if kind is None or issubclass(kind, Exception):
            for file in self._files.values():
                file.require_unchanged()


def open_gguf(path: str | os.PathLike[str]) -> GgufModel:
    """Open a GGUF file of any kind. Of a split file, any one part opens them all."""
    given = _Part(Path(path).absolute())
    if given.count == 1:
        return GgufModel([given])
    parts = [given if sibling == given.path else _Part(sibling) for sibling in _find_parts(given)]
    model = GgufModel(parts)
    for index, part in enumerate(parts):
        if (part.index, part.count) != (index, len(parts)):
            raise SourceError(f"{part.path} is not the part that its name says; download all parts again.")
    stored = sum(len(part.header.tensors) for part in parts)
    if not stored == len(model.tensors) == model.integer("split.tensors.count"):
        raise SourceError(f"The parts of {parts[0].path} do not belong to one model; download all parts again.")
    return model


class _Part:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.file = SourceFile(path)
        try:
            self.header = _read_header(self.file)
        except BaseException:
            self.file.close()  # The traceback would keep it open, and on Windows that locks it.
            raise
        self.index = self._split_number("split.no")
        self.count = max(self._split_number("split.count"), 1)  # a merged file may keep a count of 0

    def _split_number(self, key: str) -> int:
        value = self.header.metadata.get(key, 0)
        if type(value) is not int:
            raise SourceError(f"{self.path} is damaged: {key} is not an integer; get the file again.")
        return value


def _read_header(file: SourceFile) -> Header:
    """Nothing tells how long a header is, so ever more of the file is tried."""
    size = _FIRST_READ
    while size < min(file.size, MAX_HEADER_BYTES):
        with suppress(UnfinishedHeaderError):
            return parse_header(file.read(0, size).tobytes(), file.path, file.size)
        size *= 8
    return parse_header(file.read(0, min(file.size, MAX_HEADER_BYTES)).tobytes(), file.path, file.size)


def _find_parts(given: _Part) -> list[Path]:
    # The parts may lie beside a link, as in the Hub's cache, or beside the file that it points to.
    candidates = [
        [place.with_name(name) for name in names]
        for place in (given.path, given.path.resolve())
        if len(names := part_names(place.name)) == given.count
    ]
    if not candidates:
        raise SourceError(
            f"{given.path} is part {given.index + 1} of {given.count}, but has been renamed; put all parts in one "
            f"folder, under their own names (NAME-00001-of-{given.count:05}.gguf and so on)."
        )
    missing = [[path.name for path in paths if not path.exists()] for paths in candidates]
    if [] in missing:
        return candidates[missing.index([])]
    listed = ", ".join(missing[0][:3]) + (f" and {len(missing[0]) - 3} more" if len(missing[0]) > 3 else "")
    raise SourceError(
        f"The model has {given.count} parts, and {candidates[0][0].parent} lacks {listed}; download all parts into it."
    )
