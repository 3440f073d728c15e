"""The time and the memory of a command that writes a folder, with all the processes that it starts."""

import compileall
import contextlib
import shutil
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

import gguf2ir
from gguf2ir.system.resources import private_memory

# From an empty folder to the command line that writes into it.
Command = Callable[[Path], Sequence[str | Path]]


@dataclass(frozen=True)
class Cost:
    seconds: float
    peak_bytes: int
    processor_seconds: float = 0  # if it was watched


class CommandError(RuntimeError):
    pass


def compare(commands: Sequence[Command], scratch: Path, rounds: int) -> list[Cost]:
    """Runs the commands in turn. Watching memory takes time, so it has a run of its own, which warms the caches."""
    compileall.compile_dir(Path(gguf2ir.__file__).parent, quiet=1)  # as pip has done for the peers
    peaks = [run(command, scratch, watch=True).peak_bytes for command in commands]
    times = [[run(command, scratch, watch=False).seconds for command in commands] for _ in range(rounds)]
    return [Cost(statistics.median(each), peak) for peak, *each in zip(peaks, *times, strict=True)]


def run(command: Command, scratch: Path, watch: bool, interval: float = 0.01) -> Cost:
    folder, peak, times = Path(tempfile.mkdtemp(dir=scratch)), 0, dict[int, float]()
    arguments = command(folder)
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        start = time.perf_counter()
        process = subprocess.Popen(arguments, stdout=log, stderr=log)
        while watch and process.poll() is None:
            peak = max(peak, _look(process.pid, times))
            time.sleep(interval)
        status, seconds = process.wait(), time.perf_counter() - start
        if status:
            log.seek(0)
            raise CommandError(f"{arguments} failed:\n{log.read()}")
    shutil.rmtree(folder)
    return Cost(seconds, peak, sum(times.values()))


def _look(pid: int, times: dict[int, float]) -> int:
    """Returns the anonymous bytes of all its processes, and notes the processor time of each."""
    total = 0
    with contextlib.suppress(psutil.NoSuchProcess):
        parent = psutil.Process(pid)
        for process in (parent, *parent.children(recursive=True)):
            total += private_memory(process.pid)
            times[process.pid] = sum(process.cpu_times()[:2])
    return total
