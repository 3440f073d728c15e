"""Runs a list of checks, with one guard on their memory."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gguf2ir.errors import OptionError
from gguf2ir.progress import Reporter
from gguf2ir.system import worker
from gguf2ir.system.resources import format_bytes, free_memory

_SPARE_BYTES = 2**29  # that a check must leave free beyond what it needs


class Problem(NamedTuple):
    cause: str  # It completes "The export fails, as ...".
    advice: str = ""


@dataclass(frozen=True)
class Check:
    stage: str
    run: Callable[[], Iterable[Problem]]
    memory: int = 0  # in bytes; an estimate that needs none of the folder's files


def require_memory(checks: Sequence[Check], advice: str) -> int:
    """Returns the bytes that they take."""
    needed, free = max(check.memory for check in checks) + _SPARE_BYTES, free_memory()
    if needed > free:
        cause = f"Checking this export takes {format_bytes(needed)} of memory, and {format_bytes(free)} is free"
        raise OptionError(cause, f"close other programs, or {advice}")
    return needed


def problems_found(checks: Sequence[Check], reporter: Reporter, advice: str) -> Iterator[Problem]:
    """Each check runs only when the problems before it have been taken. `advice` says how to need less memory."""
    for check in checks:
        reporter.progress(check.stage)
        try:
            yield from check.run()
        except worker.RunError as error:
            yield cannot_run(error)
        except MemoryError:
            raise OptionError("Memory ran out during the check", f"close other programs, or {advice}") from None


def cannot_run(error: Exception) -> Problem:
    return Problem(f"OpenVINO cannot run it ({error})")
