"""The results of a calibration so far, as a file for each stop of its walk. Runs in the child process."""

import errno
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from gguf2ir.calibrate.importance import Rounded
from gguf2ir.errors import OutputError
from gguf2ir.folder.held_files import replace_patiently
from gguf2ir.weights import Job, Quantized


class Journal:
    """Without a folder it keeps nothing. A file that is cut short or damaged counts as missing."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder

    def holds(self, stop: int) -> bool:
        with suppress(OSError, EOFError, ValueError, RuntimeError, zipfile.BadZipFile):
            if self._folder:
                with zipfile.ZipFile(self._path(stop)) as archive:
                    return archive.testzip() is None
        return False

    def read(self, stop: int, jobs: Sequence[Job]) -> Iterator[Rounded]:
        with zipfile.ZipFile(self._path(stop)) as archive:
            for name in archive.namelist():
                number, start = map(int, name.split("-"))
                job = jobs[number]
                with archive.open(name) as file:
                    codes, *rest = (np.lib.format.read_array(file) for _ in range(2 if job.layout.symmetric else 3))
                yield job, start, Quantized(_unpacked(codes) if job.layout.bits == 4 else codes, *rest)

    def recording(self, stop: int, jobs: Sequence[Job], results: Iterable[Rounded]) -> Iterator[Rounded]:
        """Passes the results on. The file gets its name after the last."""
        if not self._folder:
            yield from results
            return
        try:
            yield from self._written(self._folder / "unfinished", jobs, results)
            replace_patiently(self._folder / "unfinished", self._path(stop))
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise
            cause = f"Cannot write {self._folder}: {error.strerror}"
            raise OutputError(cause, "make room, or choose another disk") from error

    def _written(self, path: Path, jobs: Sequence[Job], results: Iterable[Rounded]) -> Iterator[Rounded]:
        with zipfile.ZipFile(path, "w") as archive:
            for job, start, quantized in results:
                codes = _packed(quantized.codes) if job.layout.bits == 4 else quantized.codes
                with archive.open(f"{jobs.index(job)}-{start}", "w") as file:
                    for array in (codes, quantized.scales, quantized.zero_points):
                        if array is not None:
                            np.lib.format.write_array(file, array)
                yield job, start, quantized

    def _path(self, stop: int) -> Path:
        assert self._folder
        return self._folder / f"{stop}.zip"


def _packed(codes: np.ndarray) -> np.ndarray:
    """The two halves of a row share its bytes. The type stays, and tells whether the codes have a sign."""
    low, high = np.hsplit(codes, 2)
    return high * 16 | low & 15


def _unpacked(packed: np.ndarray) -> np.ndarray:
    return np.hstack([packed * 16 >> 4, packed >> 4])
