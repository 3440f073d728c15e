"""An open GGUF file, or the parts of a split one."""

import mmap
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np

from gguf2ir.errors import SourceError
from gguf2ir.source.header import Header, TensorInfo, parse_header
from gguf2ir.source.parts import model_stem, part_names

MAX_NAME_LENGTH = 200


class GgufModel:
    """Metadata and tensors. The files are mapped, so that reading them costs no memory of the process's own."""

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
        self._maps = {part.path: part.data for part in parts}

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

    def tensor_bytes(self, name: str) -> np.ndarray:
        """The tensor as it is stored: a flat, read-only array of uint8."""
        tensor = self.tensors[name]
        return np.frombuffer(self._maps[tensor.path], np.uint8, tensor.nbytes, tensor.offset)

    def close(self) -> None:
        """Let go of the files. Each is unmapped as soon as no array from `tensor_bytes` refers to it."""
        self._maps.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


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
        self.data = _map_file(path)
        self.header = parse_header(self.data, path)
        self.index = self._split_number("split.no")
        self.count = max(self._split_number("split.count"), 1)  # a merged file may keep a count of 0

    def _split_number(self, key: str) -> int:
        value = self.header.metadata.get(key, 0)
        if type(value) is not int:
            raise SourceError(f"{self.path} is damaged: {key} is not an integer; get the file again.")
        return value


def _map_file(path: Path) -> mmap.mmap | bytes:
    try:
        if path.exists() and not path.is_file():
            raise SourceError(f"{path} is not an ordinary file; give the path of a .gguf file.")
        with path.open("rb") as file:
            # An empty file cannot be mapped.
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if os.fstat(file.fileno()).st_size else b""
    except OSError as error:
        raise SourceError(f"Cannot read {path}: {error.strerror}; check the path and its permissions.") from error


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
