"""How far a child process has got, while the pipe to it waits for the result."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from gguf2ir.progress import Reporter

_FULL = 100


@dataclass(frozen=True)
class Gauge:
    """The reading is the length of a file, so neither side needs a lock."""

    path: Path

    def set(self, done: int, total: int) -> None:
        os.truncate(self.path, _FULL * min(done, total) // total)

    def report(self, reporter: Reporter, stage: str) -> None:
        reporter.progress(stage, self.path.stat().st_size, _FULL)


@contextmanager
def new_gauge() -> Iterator[Gauge]:
    with tempfile.TemporaryDirectory(prefix="gguf2ir-", ignore_cleanup_errors=True) as folder:
        (path := Path(folder, "gauge")).touch()
        yield Gauge(path)
