"""Write the GGUF files that llama.cpp is given in place of the source: an edited copy, or a preview."""

import ctypes
import math
import re
import struct
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from gguf2ir.errors import SourceError
from gguf2ir.ggml.types import type_traits
from gguf2ir.progress import Reporter
from gguf2ir.source.header import DEFAULT_ALIGNMENT, MAGIC, TensorInfo, encode_string, encode_value, parse_header
from gguf2ir.source.model import GgufModel

_STEP = 16 * 2**20
_MAX_TABLE_BYTES = 2**16
_MAX_TABLES = 8
_FSCTL_SET_SPARSE = 0x900C4


@dataclass(frozen=True)
class NewTensor:
    """A tensor of the copy. Nothing is read until it is written."""

    shape: tuple[int, ...]
    type_id: int
    chunks: Callable[[], Iterator[np.ndarray]]

    @property
    def nbytes(self) -> int:
        traits = type_traits(self.type_id)
        return math.prod(self.shape) // traits.block_size * traits.block_bytes


class _Stored(NamedTuple):
    """The value that the source has under `key`. It is copied as bytes, and so keeps its type."""

    key: str


class Rewrite:
    """Edits to the metadata and tensors of `model`. In a key, `{}` stands for the architecture."""

    def __init__(self, model: GgufModel) -> None:
        self.model = model
        self.architecture = model.architecture
        kept = (key for key in model.metadata if not key.startswith(("general.alignment", "split.")))
        self.values: dict[str, Any] = {key: _Stored(key) for key in kept}
        self.tensors = {
            name: NewTensor(tensor.shape, tensor.type_id, partial(_chunks, model, name, tensor.nbytes))
            for name, tensor in model.tensors.items()
        }
        self._first_keys, self._first_tensors = len(self.values), dict(self.tensors)

    @property
    def changes_metadata(self) -> bool:
        is_same = (isinstance(value, _Stored) and value.key == key for key, value in self.values.items())
        return len(self.values) != self._first_keys or not all(is_same)

    @property
    def changes_tensors(self) -> bool:
        return self.tensors != self._first_tensors

    def get(self, key: str, kind: type = object) -> Any:
        """The value, if there is one of that kind."""
        value = self.values.get(self._whole(key))
        value = self.model.metadata[value.key] if isinstance(value, _Stored) else value
        return value if isinstance(value, kind) else None

    def has(self, *keys: str) -> bool:
        return any(self._whole(key) in self.values for key in keys)

    def set(self, key: str, value: Any) -> None:
        self.values[self._whole(key)] = value

    def set_default(self, key: str, value: Any) -> None:
        if value is not None:
            self.values.setdefault(self._whole(key), value)

    def remove(self, key: str) -> None:
        self.values.pop(self._whole(key), None)

    def rename_keys(self, names: Mapping[str, str]) -> None:
        """A value that is already there under the new name wins."""
        for old, new in names.items():
            self.set_default(new, self.values.pop(self._whole(old), None))

    def rename_architecture(self, name: str) -> None:
        prefix = f"{self.architecture}."
        self.rename_keys({key: f"{name}.{key.removeprefix(prefix)}" for key in self.values if key.startswith(prefix)})
        self.architecture = self.values["general.architecture"] = name

    def has_tensors(self, pattern: str) -> bool:
        return any(map(re.compile(pattern).search, self.tensors))

    def remove_tensors(self, pattern: str) -> None:
        self.tensors = {name: tensor for name, tensor in self.tensors.items() if not re.search(pattern, name)}

    def rename_tensors(self, replacements: Mapping[str, str]) -> None:
        """Apply regular expressions to the names, in order."""
        for pattern, replacement in replacements.items():
            renamed = {re.sub(pattern, replacement, name): tensor for name, tensor in self.tensors.items()}
            if len(renamed) < len(self.tensors):
                raise self.damaged("it has one tensor under two names")
            self.tensors = renamed

    def size(self, name: str, axis: int) -> int | None:
        """Of the tensor along an axis that is counted from the end, if it has both."""
        tensor = self.tensors.get(name)
        return tensor.shape[axis] if tensor and len(tensor.shape) >= -axis else None

    def keep_rows(self, name: str, count: int) -> None:
        """Cut a matrix that is still the source's to its first rows."""
        cut = replace(self.tensors[name], shape=(count, self.tensors[name].shape[-1]))
        self.tensors[name] = replace(cut, chunks=partial(_chunks, self.model, name, cut.nbytes))

    def stack(self, names: Sequence[str], stacked_name: str) -> None:
        parts = [self.tensors.pop(name) for name in names]
        shape, type_id = parts[0].shape, parts[0].type_id
        if len(shape) != 2 or any((part.shape, part.type_id) != (shape, type_id) for part in parts):
            raise self.damaged(f"the matrices of {stacked_name} differ in shape or type")
        self.tensors[stacked_name] = NewTensor(
            (len(parts), *shape), type_id, lambda: (chunk for part in parts for chunk in part.chunks())
        )

    def damaged(self, cause: str) -> SourceError:
        return SourceError(f"{self.model.origin} is damaged: {cause}; get the file again.")

    def write(self, target: Path, reporter: Reporter, *, preview: bool) -> None:
        """One file, with the usual alignment. A preview has holes for the matrices."""
        header, size = self._header_and_size()
        if preview:
            write_preview(target, header, size, lambda table: b"".join(map(bytes, self.tensors[table.name].chunks())))
            return
        with target.open("wb") as file:
            file.write(header)
            for tensor in self.tensors.values():
                for chunk in tensor.chunks():
                    file.write(chunk.data)
                    reporter.progress("Copying the model for llama.cpp", file.tell(), size)
                file.write(_padding(tensor.nbytes))

    def _header_and_size(self) -> tuple[bytes, int]:
        pieces = [MAGIC, struct.pack("<IQQ", self.model.header.version, len(self.tensors), len(self.values))]
        for key, value in self.values.items():
            pieces.append(encode_string(key))
            if isinstance(value, _Stored):
                span = self.model.header.spans[value.key]
                stored = self.model.files[0].read(span.start, len(span)).tobytes()
                pieces.append(stored[8 + int.from_bytes(stored[:8], "little") :])
            elif isinstance(value, int) and not 0 <= value < 2**32:
                raise self.damaged(f"{key} would be {value}")
            else:
                pieces.append(encode_value(value))
        offset = 0
        for name, tensor in self.tensors.items():
            rank = len(tensor.shape)
            pieces += (
                encode_string(name),
                struct.pack(f"<I{rank}QIQ", rank, *tensor.shape[::-1], tensor.type_id, offset),
            )
            offset += tensor.nbytes + len(_padding(tensor.nbytes))
        header = b"".join(pieces)
        header += _padding(len(header))
        return header, len(header) + offset

    def _whole(self, key: str) -> str:
        return self.architecture + key[2:] if key.startswith("{}") else key


def _chunks(model: GgufModel, name: str, nbytes: int) -> Iterator[np.ndarray]:
    return (model.tensor_bytes(name, start, min(start + _STEP, nbytes)) for start in range(0, nbytes, _STEP))


def _padding(size: int) -> bytes:
    return bytes(-size % DEFAULT_ALIGNMENT)


def write_preview(path: Path, start: bytes, size: int, read_tensor: Callable[[TensorInfo], bytes]) -> None:
    """Write a sparse file of `size` bytes that begins with `start`, the header, and has holes for the matrices.

    llama.cpp builds the same graph from it, so a model can be inspected without being downloaded or copied.
    """
    tensors = parse_header(start, path, size).tensors.values()
    # The few small tensors outside the layers, such as RoPE's factors, decide what the graph computes.
    tables = [each for each in tensors if 0 < each.nbytes <= _MAX_TABLE_BYTES and not each.name.startswith("blk.")]
    with path.open("wb") as file:
        _make_sparse(file)
        file.write(start)
        for table in tables[:_MAX_TABLES]:
            file.seek(table.offset)
            file.write(read_tensor(table))
        if file.seek(0, 2) < size:
            file.seek(size - 1)  # On Windows, `truncate` would write all the zeros.
            file.write(b"\0")


def _make_sparse(file: BinaryIO) -> None:
    """NTFS leaves holes only in files that ask for them."""
    if sys.platform == "win32":
        import msvcrt

        handle, returned = ctypes.c_void_p(msvcrt.get_osfhandle(file.fileno())), ctypes.c_ulong()
        ctypes.windll.kernel32.DeviceIoControl(
            handle, _FSCTL_SET_SPARSE, None, 0, None, 0, ctypes.byref(returned), None
        )
