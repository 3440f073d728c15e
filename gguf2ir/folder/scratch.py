"""A place for files that are needed only while a command runs."""

import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

from gguf2ir.errors import OutputError
from gguf2ir.system.resources import format_bytes


class Scratch:
    def __init__(self, folder: Path, output: Path) -> None:
        self.scratch, self.output = folder, output
        self._kept: list[Path] = []
        self._numbers = count()

    def new_folder(self) -> Path:
        (folder := self.scratch / str(next(self._numbers))).mkdir()
        return folder

    def keep(self, paths: Iterable[Path]) -> None:
        """Never remove these, whatever a manifest says."""
        self._kept += [form for path in paths for form in (path.resolve(), path.parent.resolve() / path.name)]

    def room(self) -> int:
        return shutil.disk_usage(self.scratch).free

    def require_room(self, size: int) -> None:
        free = self.room()
        if size > free:
            raise OutputError(
                f"The export needs {format_bytes(size)}, and the disk of {self.output} has {format_bytes(free)} free",
                "make room, or choose another disk",
            )


@contextmanager
def temporary_scratch() -> Iterator[Scratch]:
    with TemporaryDirectory(prefix="gguf2ir-", ignore_cleanup_errors=True) as folder:
        yield Scratch(Path(folder), Path(folder))
