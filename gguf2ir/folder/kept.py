"""Work that an export has finished before it stopped, from which the next export to that folder goes on.

Each piece is filed under a digest of all that it was made from, and there is at most one piece of each kind.
"""

import hashlib
import json
import zlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gguf2ir.folder.held_files import remove_patiently, replace_patiently
from gguf2ir.folder.manifest import MAIN_MODEL_NAMES
from gguf2ir.progress import Reporter
from gguf2ir.system.resources import format_bytes

_STEP = 2**22


class KeptWork:
    """Weights that wait for their check lie in the folder `staged` while an export runs, and here between two."""

    def __init__(self, folder: Path, staged: Path) -> None:
        self.folder, self.location = folder, folder.parent  # The second is what the user may delete.
        self.is_spent = False  # It goes as soon as the export is published.
        self._staged = [(staged / name).with_suffix(".bin") for name in MAIN_MODEL_NAMES]
        self._weights, self._label = folder / "weights.bin", folder / "weights.json"

    def size(self) -> int:
        return _size(self.folder.rglob("*"))

    def weight_bytes(self) -> int:
        return _size([self._weights])

    def holds(self, kind: str) -> bool:
        return any(self.folder.glob(f"{kind}.*/*"))

    def description(self) -> str:
        return f"The finished work ({format_bytes(self.size())}) is kept in {self.location}"

    def place(self, kind: str, key: str, reporter: Reporter) -> Path:
        """A folder for this kind of work, which holds what was done of it under the same key, if anything."""
        place = self.folder / f"{kind}.{key}"
        for other in set(self.folder.glob(f"{kind}.*")) - {place}:
            reporter.progress(f"The {kind} that was kept is of another source or other options, and is removed.")
            remove_patiently(other)
        place.mkdir(parents=True, exist_ok=True)
        return place

    def label_weights(self, file: Path, key: str, facts: dict[str, Any]) -> None:
        """Say that the staged `file` is whole. `facts` are what writing it has shown."""
        self.folder.mkdir(exist_ok=True)
        self._label.write_text(json.dumps({"key": key, "checksum": _checksum(file), "facts": facts}), "ascii")

    def take_weights(self, file: Path, key: Callable[[], str]) -> dict[str, Any] | None:
        """Move them to `file` and return their facts, if they have this key and are undamaged. Others are removed."""
        with suppress(FileNotFoundError, ValueError, LookupError, TypeError):
            label = json.loads(self._label.read_bytes())
            if label["key"] == key() and label["checksum"] == _checksum(self._weights):
                facts = label["facts"]
                replace_patiently(self._weights, file)
                return facts
        self.discard_weights()
        return None

    def discard_weights(self) -> None:
        self._label.unlink(missing_ok=True)
        self._weights.unlink(missing_ok=True)

    def discard(self) -> None:
        with suppress(OSError):  # There is none, or it is reported as kept.
            remove_patiently(self.folder)

    def settle(self) -> None:
        """Before the staged folder is removed: take whole weights out of it, and leave no empty folder here."""
        with suppress(OSError):
            if self._label.exists() and not self._weights.exists():
                if staged := next(filter(Path.exists, self._staged), None):
                    replace_patiently(staged, self._weights)
                else:
                    self._label.unlink()
        for folder in (*self.folder.glob("*/"), self.folder):
            with suppress(OSError):
                folder.rmdir()


@dataclass
class Keeping:
    """What one export keeps, and under which keys."""

    work: KeptWork
    identity: Callable[[], object]  # of the source's weights and the program; it may wait for the source to be hashed
    awaits_check: bool  # If not, the export is published as soon as it is written.
    has_room: bool = True  # for a second copy of the calibrated weights

    def key(self, *inputs: object) -> str:
        """The inputs count by their `repr`."""
        return hashlib.sha256(repr((self.identity(), inputs)).encode()).hexdigest()[:24]

    def place(self, kind: str, reporter: Reporter, *inputs: object) -> Path | None:
        return self.work.place(kind, self.key(*inputs), reporter) if self.has_room else None


def _size(paths: Iterable[Path]) -> int:
    return sum(path.stat().st_size for path in paths if path.is_file())


def _checksum(path: Path) -> int:
    """After a power cut, a file can have its full size and lack some of its content."""
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(_STEP):
            checksum = zlib.crc32(block, checksum)
    return checksum
