"""Parse a GGUF header in bounded time and memory, whatever the file claims."""

import math
import struct
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from gguf2ir.errors import SourceError, UnsupportedModelError
from gguf2ir.ggml.types import is_known, type_traits
from gguf2ir.source.kinds import UPGRADE_ADVICE, describe_non_model, describe_other_format, describe_unknown_type

MAGIC = b"GGUF"
VERSIONS = (2, 3)
DEFAULT_ALIGNMENT = 32

# Each is several times what the largest published model needs.
MAX_HEADER_BYTES = 256 * 2**20
MAX_KEYS = 2**16
MAX_KEY_BYTES = 2**16 - 1
MAX_TENSORS = 2**18
MAX_STRING_BYTES = 64 * 2**20
MAX_ARRAY_STRINGS = 2**22  # in all arrays together
# ggml's own limits.
MAX_TENSOR_NAME_BYTES = 63
MAX_DIMENSIONS = 4
# Programs for images and video raise those two. Past these, the file is taken to be damaged.
_ANY_TENSOR_NAME_BYTES = 1024
_ANY_DIMENSIONS = 8

_STRING, _ARRAY = 8, 9
_NUMBERS = {
    code: np.dtype(name)
    for code, name in {
        0: "u1", 1: "i1", 2: "<u2", 3: "<i2", 4: "<u4", 5: "<i4", 6: "<f4", 7: "?", 10: "<u8", 11: "<i8", 12: "<f8",
    }.items()
}  # fmt: skip
_CODES = {dtype: code for code, dtype in _NUMBERS.items()}
_U32, _U64 = struct.Struct("<I"), struct.Struct("<Q")


@dataclass(frozen=True, slots=True)
class TensorInfo:
    name: str
    type_name: str
    type_id: int
    shape: tuple[int, ...]  # NumPy order: the last axis is the one that ggml quantizes
    path: Path
    offset: int  # from the start of the file
    nbytes: int


@dataclass(frozen=True, slots=True)
class _PackedStrings:
    """An array of strings as the file stores it."""

    data: bytes

    def decode(self) -> list[str]:
        data, position, strings, read_length = self.data, 0, [], _U64.unpack_from
        while position < len(data):
            start = position + 8
            position = start + read_length(data, position)[0]
            # Some vocabularies hold raw bytes; `surrogateescape` lets a caller get them back.
            strings.append(data[start:position].decode("utf-8", "surrogateescape"))
        return strings


class Metadata(Mapping[str, Any]):
    """Numbers and strings are Python values, numeric arrays are NumPy, and string arrays are lists."""

    def __init__(self, values: dict[str, Any]) -> None:
        self._values = values

    def __getitem__(self, key: str) -> Any:
        value = self._values[key]
        if isinstance(value, _PackedStrings):
            value = self._values[key] = value.decode()
        return value

    def __contains__(self, key: object) -> bool:
        return key in self._values

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)


@dataclass(frozen=True)
class Header:
    version: int
    metadata: Metadata
    tensors: dict[str, TensorInfo]
    spans: dict[str, range]  # where in the file each key lies, with its value


class UnfinishedHeaderError(SourceError):
    """The bytes end before the header does."""


class NotAModelError(SourceError):
    """A sound GGUF file of another kind. `description` completes the sentence "It is ..."."""

    def __init__(self, origin: object, description: str) -> None:
        super().__init__(str(origin), description)
        self.description = description

    def __str__(self) -> str:
        return f"{self.args[0]} is {self.description}."


def encode_string(text: str) -> bytes:
    data = text.encode("utf-8", "surrogateescape")
    return _U64.pack(len(data)) + data


def encode_value(value: str | bool | int | float | list[str] | np.ndarray) -> bytes:
    """With its type code. Numbers get 32 bits, as llama.cpp expects of nearly every key."""
    if isinstance(value, str):
        return _U32.pack(_STRING) + encode_string(value)
    if isinstance(value, list):
        return struct.pack("<IIQ", _ARRAY, _STRING, len(value)) + b"".join(map(encode_string, value))
    if isinstance(value, np.ndarray):
        return struct.pack("<IIQ", _ARRAY, _CODES[value.dtype], len(value)) + value.tobytes()
    number = np.array(value, {bool: "?", int: "<u4", float: "<f4"}[type(value)])
    return _U32.pack(_CODES[number.dtype]) + number.tobytes()


def parse_header(data: bytes, path: Path, file_size: int | None = None) -> Header:
    """Read the header of the file at `path`. `data` is all of it, or its start if `file_size` is given."""
    return _Parser(data, path, len(data) if file_size is None else file_size).header()


class _Parser:
    def __init__(self, data: bytes, path: Path, file_size: int) -> None:
        self._data, self._path, self._file_size = data, path, file_size
        self._position = 0
        self._end = min(len(data), MAX_HEADER_BYTES)
        self._strings_left = MAX_ARRAY_STRINGS

    def header(self) -> Header:
        version = self._version()
        tensor_count = self._count("tensors", MAX_TENSORS)
        key_count = self._count("metadata keys", MAX_KEYS)
        values: dict[str, Any] = {}
        spans = {}
        for _ in range(key_count):
            start = self._position
            key = self._string("bytes in a metadata key", MAX_KEY_BYTES)
            if key in values:
                self._damaged(f"it has the key {key[:80]!r} twice")
            values[key] = self._value(key)
            spans[key] = range(start, self._position)
        alignment = values.get("general.alignment", DEFAULT_ALIGNMENT)
        if type(alignment) is not int or not 0 < alignment <= MAX_HEADER_BYTES or alignment.bit_count() != 1:
            self._damaged("general.alignment is not a sensible power of two")
        metadata = Metadata(values)
        return Header(version, metadata, self._tensors(tensor_count, alignment, metadata), spans)

    def _version(self) -> int:
        if self._data[:4] != MAGIC:
            raise SourceError(f"{self._path} {describe_other_format(self._data[:512])}.")
        self._take(4)
        version = self._u32()
        if version and not version & 0xFFFF:
            raise SourceError(
                f"{self._path} is a big-endian GGUF, made for IBM Z; get the ordinary, little-endian one."
            )
        if version == 1:
            raise SourceError(f"{self._path} is GGUF version 1, which llama.cpp no longer reads; get a newer file.")
        if version == 0:
            self._damaged("its version is 0")
        if version not in VERSIONS:
            raise UnsupportedModelError(
                f"{self._path} is GGUF version {version}, and 3 is the newest known; {UPGRADE_ADVICE}."
            )
        return version

    def _value(self, key: str) -> Any:
        kind = self._u32()
        if kind == _STRING:
            return self._string("bytes in one string", MAX_STRING_BYTES)
        if kind != _ARRAY:
            return self._numbers(key, kind, 1).item()
        kind = self._u32()
        if kind == _ARRAY:
            self._damaged(f"the key {key[:80]!r} holds nested arrays, which llama.cpp does not read")
        if kind == _STRING:
            return self._packed_strings()
        return self._numbers(key, kind, self._count("elements in one array", MAX_HEADER_BYTES))

    def _numbers(self, key: str, kind: int, count: int) -> np.ndarray:
        if kind not in _NUMBERS:
            self._damaged(f"the key {key[:80]!r} has the unknown value type {kind}")
        return np.frombuffer(self._take(count * _NUMBERS[kind].itemsize), _NUMBERS[kind])

    def _packed_strings(self) -> _PackedStrings:
        count = self._count("more strings in an array", self._strings_left)
        self._strings_left -= count
        data, position, last, read_length = self._data, self._position, self._end - 8, _U64.unpack_from
        for _ in range(count):
            if position > last:
                self._overrun(position + 8)
            position += 8 + read_length(data, position)[0]
        return _PackedStrings(self._take(position - self._position))

    def _tensors(self, count: int, alignment: int, metadata: Metadata) -> dict[str, TensorInfo]:
        entries = [self._tensor_entry(metadata) for _ in range(count)]
        start = self._position + -self._position % alignment
        tensors = {}
        for name, shape, type_id, offset in entries:
            if name in tensors:
                self._damaged(f"it has the tensor {name!r} twice")
            tensors[name] = self._tensor_info(name, shape, type_id, start + offset)
        needed = max((tensor.offset + tensor.nbytes for tensor in tensors.values()), default=0)
        if needed > self._file_size:
            raise SourceError(
                f"{self._path} is cut short: it has {self._file_size:,} of the {needed:,} bytes that its tensors need; "
                "download it again."
            )
        return tensors

    def _tensor_entry(self, metadata: Metadata) -> tuple[str, tuple[int, ...], int, int]:
        raw_name = self._take(self._count("bytes in a tensor's name", _ANY_TENSOR_NAME_BYTES))
        name, rank = raw_name.decode("utf-8", "replace"), self._u32()
        if rank > _ANY_DIMENSIONS:
            self._damaged(f"the tensor {name[:80]!r} claims {rank:,} dimensions, and the limit is {MAX_DIMENSIONS}")
        if len(raw_name) > MAX_TENSOR_NAME_BYTES or rank > MAX_DIMENSIONS:
            raise NotAModelError(
                self._path,
                describe_non_model(metadata, [name])
                or "made for a program other than llama.cpp, such as stable-diffusion.cpp: the tensor "
                f"{name[:80]!r} has a longer name or more dimensions than llama.cpp allows; give a language model",
            )
        *sizes, type_id, offset = struct.unpack(f"<{rank}QIQ", self._take(8 * rank + 12))
        if math.prod(max(size, 1) for size in sizes) >= 2**63:  # An empty tensor fits any file, whatever its shape.
            self._damaged(f"the tensor {name!r} claims a shape that is too large to count")
        return name, tuple(reversed(sizes)) or (1,), type_id, offset

    def _tensor_info(self, name: str, shape: tuple[int, ...], type_id: int, offset: int) -> TensorInfo:
        if not is_known(type_id):
            raise UnsupportedModelError(f"The tensor {name!r} in {self._path} has {describe_unknown_type(type_id)}.")
        traits = type_traits(type_id)
        if shape[-1] % traits.block_size:
            self._damaged(f"the rows of {name!r} are not whole {traits.name} blocks")
        nbytes = math.prod(shape) // traits.block_size * traits.block_bytes
        return TensorInfo(name, traits.name, type_id, shape, self._path, offset, nbytes)

    def _string(self, what: str, limit: int) -> str:
        return self._take(self._count(what, limit)).decode("utf-8", "replace")

    def _count(self, what: str, limit: int) -> int:
        (count,) = _U64.unpack(self._take(8))
        if count > limit:
            self._damaged(f"it claims {count:,} {what}, and the limit is {limit:,}")
        return count

    def _u32(self) -> int:
        return _U32.unpack(self._take(4))[0]

    def _take(self, size: int) -> bytes:
        start, self._position = self._position, self._position + size
        if self._position > self._end:
            self._overrun(self._position)
        return self._data[start : self._position]

    def _overrun(self, position: int) -> NoReturn:
        if position > MAX_HEADER_BYTES:
            self._damaged(f"its header claims to be longer than the limit of {MAX_HEADER_BYTES // 2**20} MiB")
        raise UnfinishedHeaderError(f"{self._path} is cut short: it ends inside its header; download it again.")

    def _damaged(self, cause: str) -> NoReturn:
        raise SourceError(f"{self._path} is damaged: {cause}; get the file again.")
