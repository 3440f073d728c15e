"""The exports that `chat` and `serve` keep in the user's cache. Each is a folder, with a record beside it."""

import hashlib
import json
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path, PureWindowsPath
from typing import Any, Self

import filelock
import platformdirs

from gguf2ir import late
from gguf2ir.errors import OutputError
from gguf2ir.folder.held_files import remove_patiently, replace_patiently
from gguf2ir.folder.manifest import MANIFEST_NAME
from gguf2ir.source import ollama
from gguf2ir.source.identity import plain_path
from gguf2ir.source.names import model_stem
from gguf2ir.system.arguments import user_path

VARIABLE = "GGUF2IR_STORE"
_RECORD_SUFFIX = ".stored.json"
# Only what has such a name, and a record, is ever removed: the store may be a folder that holds other things too.
_NAME = re.compile(r"[A-Za-z0-9][\w.-]*-[0-9a-f]{6}", re.ASCII)
_LONGEST_STEM = 48  # Windows limits the whole path.


@dataclass(frozen=True)
class Record:
    origin: str = ""
    device: str = ""
    stamp: str | None = None  # the source's; None while the export is unfinished, or known to be out of date
    aliases: list[str] = field(default_factory=list)  # what has been typed for it, which only the Hub can resolve
    chosen_among: list[str] | None = None  # the devices that were present, if `auto` chose this one
    reason: str = ""  # why it did


@dataclass(frozen=True)
class Entry:
    name: str
    record: Record

    @classmethod
    def of(cls, origin: str, device: str) -> Self:
        """Whether or not it exists."""
        stem = re.sub(r"[^\w.]+", "-", model_stem(PureWindowsPath(origin).name), flags=re.ASCII).strip("-._")
        digest = hashlib.sha256(json.dumps([origin, device]).encode()).hexdigest()[:6]
        entry = cls.named(f"{stem[:_LONGEST_STEM] or 'model'}-{device.lower()}-{digest}")
        is_its_own = (entry.record.origin, entry.record.device) == (origin, device)
        return entry if is_its_own else replace(entry, record=Record(origin, device))

    @classmethod
    def named(cls, name: str) -> Self:
        """A record that cannot be read is that of an unfinished export."""
        try:
            text = (store_folder() / f"{name}{_RECORD_SUFFIX}").read_bytes()
            return cls(name, late.pydantic.TypeAdapter(Record).validate_json(text))
        except (OSError, ValueError):
            return cls(name, Record())

    @property
    def folder(self) -> Path:
        return store_folder() / self.name

    @property
    def last_used(self) -> float:
        with suppress(OSError):
            return self._record_path.stat().st_mtime
        return 0

    def size(self) -> int:
        total = 0
        for folder in filter(_is_own, self._folders):
            for parent, _, names in os.walk(folder):
                with suppress(OSError):  # An export is at work there.
                    total += sum(Path(parent, name).lstat().st_size for name in names)
        return total

    def updated(self, **changes: Any) -> Self:
        """It also marks the entry as used."""
        record, new = replace(self.record, **changes), store_folder() / f".{self.name}.new"
        with _explained(f"write to {store_folder()}", f"set {VARIABLE} to a folder that you may write to"):
            new.write_bytes(json.dumps(asdict(record), indent=2).encode())
            replace_patiently(new, self._record_path)
        return replace(self, record=record)

    @contextmanager
    def locked(self, meanwhile: Callable[[], None]) -> Iterator[None]:
        """`meanwhile` is called while another process has the entry. The system frees the lock of a killed one."""
        with _explained(f"write to {store_folder()}", f"set {VARIABLE} to a folder that you may write to"):
            (locks := store_folder() / ".locks").mkdir(parents=True, exist_ok=True)
            lock = filelock.FileLock(locks / self.name)
            while not lock.is_locked:
                try:
                    lock.acquire(timeout=0.5)
                except filelock.Timeout:
                    meanwhile()
        try:
            yield
        finally:
            lock.release()

    def clear(self) -> None:
        """Remove the export, but not the work that an interrupted one can go on from."""
        self._remove(self.folder)

    def remove(self) -> None:
        """The record goes last, so that what could not be removed is still listed."""
        self._remove(*self._folders, self._record_path)

    def _remove(self, *paths: Path) -> None:
        """Of a link, only the link goes."""
        self.updated(stamp=None)
        with _explained(f"remove {self.folder}", "close any program that has the model loaded, and try again"):
            for path in filter(os.path.lexists, paths):
                remove_patiently(path) if _is_own(path) else path.unlink()

    @property
    def is_finished(self) -> bool:
        return self.record.stamp is not None and (self.folder / MANIFEST_NAME).is_file()

    @property
    def _record_path(self) -> Path:
        return store_folder() / f"{self.name}{_RECORD_SUFFIX}"

    @property
    def _folders(self) -> tuple[Path, Path]:
        """The second is what an interrupted export leaves."""
        return self.folder, store_folder() / f".{self.name}.gguf2ir-work"


def store_folder() -> Path:
    if chosen := os.environ.get(VARIABLE):
        return Path(os.path.realpath(user_path(chosen)))
    return Path(os.path.realpath(platformdirs.user_cache_path("gguf2ir", appauthor=False) / "models"))


def entries() -> list[Entry]:
    """The last used first."""
    names = (path.name.removesuffix(_RECORD_SUFFIX) for path in store_folder().glob(f"*{_RECORD_SUFFIX}"))
    return sorted(map(Entry.named, filter(_NAME.fullmatch, names)), key=lambda entry: -entry.last_used)


def entries_of(source: str) -> list[Entry]:
    """Those that this name has led to. The source is not looked for."""
    is_ollama = source.startswith(ollama.PREFIX)
    spellings = {source, ollama.full_name(source) if is_ollama else os.fspath(plain_path(user_path(source)))} - {""}
    return [entry for entry in entries() if spellings & {entry.record.origin, *entry.record.aliases}]


def _is_own(path: Path) -> bool:
    """False for a link, and for a junction on Windows."""
    return not path.is_symlink() and Path(os.path.realpath(path)) == path


@contextmanager
def _explained(action: str, advice: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OutputError(f"Cannot {action}: {error.strerror or error}", advice) from error
