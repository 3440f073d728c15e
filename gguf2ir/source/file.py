"""A file that must stay as it was when it was opened."""

import os
import threading
import weakref
from pathlib import Path

import numpy as np

from gguf2ir.errors import SourceError


class SourceFile:
    """It is read, and never mapped: a process that touches the lost end of a mapped file dies of a bus error."""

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
        except OSError:  # It has lost its name, and those who have it open still read the same bytes.
            is_intact = True
        if not is_intact:
            raise self._changed()

    def _changed(self) -> SourceError:
        return SourceError(
            f"{self.path} changed while it was being read; wait until nothing writes to it, then try again."
        )

    def _unreadable(self, error: OSError) -> SourceError:
        return SourceError(f"Cannot read {self.path}: {error.strerror}; check the path and its permissions.")


def _version(status: os.stat_result) -> tuple[int, int]:
    """Inode numbers are left out, as some network drives give a file a new one at any time."""
    return status.st_size, status.st_mtime_ns
