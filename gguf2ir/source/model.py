"""An open GGUF file, or the parts of a split one."""

import math
import os
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any, Self

import numpy as np

from gguf2ir.errors import SourceError
from gguf2ir.source.header import MAX_HEADER_BYTES, Header, TensorInfo, UnfinishedHeaderError, parse_header
from gguf2ir.source.layers import layer_of
from gguf2ir.source.names import CompanionKind, model_stem, part_names

MAX_NAME_LENGTH = 200
_FIRST_READ = 2**18
_LONGEST_GAP = 2**15  # bytes between two rows that are quicker to read than to skip


@dataclass(frozen=True)
class Companion:
    """A file that lies beside a model and belongs to it, such as its projector."""

    origin: str
    size: int
    fetch: Callable[[], Path]  # Downloads it if need be.


@dataclass(frozen=True)
class Provenance:
    files: "tuple[GgufFile, ...]"  # the user's own, even where a mended copy is exported
    known_digest: Callable[[Path], str | None] = lambda path: None  # a file's SHA-256, if its store has it
    revision: str | None = None  # the commit on the Hub
    pinned_origin: str | None = None  # the address at that commit


@dataclass(frozen=True)
class ChatSettings:
    """How the program that a model came from holds a chat, beyond what the file says."""

    system_prompt: str = ""  # for a conversation that has none
    examples: tuple[dict[str, str], ...] = ()  # messages that start each conversation
    has_template: bool = False  # The file has no template, and that program has one in another language.
    template: str | None = None  # its equivalent, without tools: the name of one of llama.cpp's formats, or Jinja
    has_tools: bool = False  # That program's template also describes tools.


@dataclass(eq=False)
class GgufModel:
    """Metadata and tensors. Reading a file that has changed raises `SourceError`, as does leaving a `with` block.

    The fields after `files` are filled in by the source that the model came from.
    """

    files: list["GgufFile"]
    origin: str  # in a form that `resolve` takes
    generation_overrides: dict[str, Any] = field(default_factory=dict)  # as keys of generation_config.json
    sampling_defaults: dict[str, float] = field(default_factory=dict)  # The file's own settings count before these.
    adapter_paths: tuple[Path, ...] = ()  # LoRA adapters that belong to the model
    chat: ChatSettings = field(default_factory=ChatSettings)
    default_context_length: int | None = None
    # The best match first. Listing them downloads nothing, and does not fail.
    companions: Callable[[CompanionKind], list[Companion]] = field(default=lambda kind: [])
    as_projector: Callable[[Path], Path] = field(default=lambda path: path)  # the file, or a copy that libmtmd reads
    load_advice: str = ""  # what to do if llama.cpp refuses the file, where its usual advice would not help
    provenance: Provenance = field(default_factory=lambda: Provenance(()))

    def __post_init__(self) -> None:
        if not self.provenance.files:
            self.provenance = Provenance(tuple(self.files))
        self._files = {file.path: file for file in self.files}
        self.paths: tuple[Path, ...] = tuple(self._files)
        self.header: Header = self.files[0].header
        self.metadata: Mapping[str, Any] = self.header.metadata
        self.tensors: Mapping[str, TensorInfo] = {
            name: tensor for file in self.files for name, tensor in file.header.tensors.items()
        }

    @property
    def architecture(self) -> str:
        return self.text("general.architecture")

    @property
    def name(self) -> str:
        return self.text("general.name").strip()[:MAX_NAME_LENGTH] or model_stem(Path(self.origin).name)

    @cached_property
    def main_type(self) -> str | None:
        """The tensor type that holds most of the layers' weights."""
        weights = Counter[str]()
        for name, tensor in self.tensors.items():
            if layer_of(name) is not None:
                weights[tensor.type_name] += math.prod(tensor.shape)
        return max(weights, key=weights.__getitem__, default=None)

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
        for file in self.files:
            file.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        """A change comes before any other failure, which it may well have caused: llama.cpp maps the files."""
        self.close()
        if kind is None or issubclass(kind, Exception):
            for file in self.files:
                file.require_unchanged()


def open_gguf(path: str | os.PathLike[str]) -> GgufModel:
    """Open a GGUF file of any kind. Of a split file, any one part opens them all."""
    given = GgufFile(Path(path).absolute())
    if given.count == 1:
        return GgufModel([given], str(given.path))
    parts = [given if sibling == given.path else GgufFile(sibling) for sibling in _find_parts(given)]
    model = GgufModel(parts, str(parts[0].path))
    for index, part in enumerate(parts):
        if (part.index, part.count) != (index, len(parts)):
            raise SourceError(f"{part.path} is not the part that its name says; download all parts again.")
    stored = sum(len(part.header.tensors) for part in parts)
    if not stored == len(model.tensors) == model.integer("split.tensors.count"):
        raise SourceError(f"The parts of {parts[0].path} do not belong to one model; download all parts again.")
    return model


class GgufFile:
    """One file. It is read and never mapped, as a mapped file that shrinks kills its reader with a bus error."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            if path.exists() and not path.is_file():
                raise SourceError(f"{path} is not an ordinary file; give the path of a .gguf file.")
            self._file = path.open("rb", buffering=0)
            self.close = weakref.finalize(self, self._file.close)
            self._opened, self._named = os.fstat(self._file.fileno()), path.stat()
        except OSError as error:
            raise self._unreadable(error) from error
        self.size = self._opened.st_size
        self._lock = threading.Lock()  # Windows has no read that takes its own position.
        try:
            self.header = self._read_header()
        except BaseException:
            self.close()  # The traceback would keep it open, and on Windows that locks it.
            raise
        self.index = self._split_number("split.no")
        self.count = max(self._split_number("split.count"), 1)  # a merged file may keep a count of 0

    def read(self, offset: int, size: int) -> np.ndarray:
        """A read-only array of uint8."""
        data, filled = np.empty(size, np.uint8), 0
        try:
            with self._lock:
                self._file.seek(offset)
                while filled < size and (count := self._file.readinto(data[filled:].data)):
                    filled += count
            is_intact = filled == size and _version(os.fstat(self._file.fileno())) == _version(self._opened)
        except OSError as error:
            raise self._unreadable(error) from error
        if not is_intact:
            raise self._changed()
        data.flags.writeable = False
        return data

    def require_unchanged(self) -> None:
        """llama.cpp opens the path by itself, so another file under that name counts as a change too."""
        try:
            is_intact = _version(self.path.stat()) == _version(self._named)
        except OSError:  # It was renamed or deleted, and open handles still read the same bytes.
            is_intact = True
        if not is_intact:
            raise self._changed()

    def _read_header(self) -> Header:
        """A header does not state its length, so ever more of the file is tried."""
        size, limit = _FIRST_READ, min(self.size, MAX_HEADER_BYTES)
        while size < limit:
            with suppress(UnfinishedHeaderError):
                return parse_header(self.read(0, size).tobytes(), self.path, self.size)
            size *= 8
        return parse_header(self.read(0, limit).tobytes(), self.path, self.size)

    def _split_number(self, key: str) -> int:
        value = self.header.metadata.get(key, 0)
        if type(value) is not int:
            raise SourceError(f"{self.path} is damaged: {key} is not an integer; get the file again.")
        return value

    def _changed(self) -> SourceError:
        return SourceError(
            f"{self.path} changed while it was being read; wait until nothing writes to it, then try again."
        )

    def _unreadable(self, error: OSError) -> SourceError:
        return SourceError(f"Cannot read {self.path}: {error.strerror}; check the path and its permissions.")


def _version(status: os.stat_result) -> tuple[int, int]:
    """Inode numbers are left out, as some network drives give a file a new one at any time."""
    return status.st_size, status.st_mtime_ns


def _find_parts(given: GgufFile) -> list[Path]:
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
