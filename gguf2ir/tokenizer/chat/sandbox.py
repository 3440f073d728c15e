"""Check a template in a process of its own, since it may crash minja or never end.

A template is blamed only for what it does itself: its steps, its memory, a crash. Else the machine may be at fault.
"""

import contextlib
import signal
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import TypeVar

import psutil

from gguf2ir import late
from gguf2ir.errors import Gguf2irError, InstallationError
from gguf2ir.system.child import Child, ChildDiedError
from gguf2ir.tokenizer.chat.markup.syntax import Syntax
from gguf2ir.tokenizer.chat.request import Outcome, Request, Written

MEMORY_BYTES = 2**30
# For work that the count of steps does not see. Polls are counted, ten a second, since clocks jump in a suspended
# laptop and Wine misreports processor time.
WAIT_POLLS = 3000
_WINDOWS_CRASHES = (0xC0000005, 0xC00000FD, 0xC0000094, 0xC0000409)  # Bad access, stack overflow, division by 0, abort.
_CRASHES = (*_WINDOWS_CRASHES, -signal.SIGSEGV, -signal.SIGABRT, -signal.SIGFPE, -getattr(signal, "SIGBUS", 11))
_Given = TypeVar("_Given")
_Result = TypeVar("_Result")


class _MemoryLimitError(Exception):
    pass


class UnusableError(Exception):
    """Says what the template does."""


def check_in_sandbox(request: Request, scratch: Path | None = None) -> Outcome:
    """The process works in a folder of its own inside `scratch`, by default the system's."""
    try:
        return _in_sandbox(_check, request, scratch)
    except UnusableError as error:
        return Outcome(request.source, unusable=str(error))


def learn_in_sandbox(written: Written) -> Syntax:
    """Raises UnusableError."""
    return _in_sandbox(_learn, written, None)


def _in_sandbox(work: Callable[[_Given, Path], _Result], given: _Given, scratch: Path | None) -> _Result:
    folder = tempfile.TemporaryDirectory(prefix="gguf2ir-", dir=scratch, ignore_cleanup_errors=True)
    limits = _Limits()
    with folder, Child(limit=limits.breach) as child:
        try:
            limits.bytes_at_start = child.call(_start)
            return child.call(work, given, Path(folder.name))
        except _MemoryLimitError:
            raise UnusableError(f"it takes more than {MEMORY_BYTES >> 20} MiB") from None
        except ChildDiedError as death:
            if limits.bytes_at_start is not None and death.status in _CRASHES:
                raise UnusableError("it crashes the template engine") from None
            raise _interrupted("its process was killed" if death.was_killed else death.last_words) from None
        except MemoryError:
            raise _interrupted("memory ran out") from None
        except (ImportError, OSError) as error:
            raise InstallationError(f"Cannot check the chat template ({error}).") from error


def _interrupted(cause: str) -> Gguf2irError:
    return Gguf2irError(
        f"The check of the chat template did not finish ({cause or 'its process ended'}); close other programs and "
        "try again, or pass another template with --chat-template FILE."
    )


@dataclass
class _Limits:
    """Only this process's growth counts: Windows reuses ids, so another program may look like its child."""

    polls: int = 0
    bytes_at_start: int | None = None

    def breach(self, pid: int) -> Exception | None:
        self.polls += 1
        if self.polls > WAIT_POLLS:
            return _interrupted(f"it was stopped after {WAIT_POLLS // 10} s")
        with contextlib.suppress(psutil.Error):
            if self.bytes_at_start and psutil.Process(pid).memory_info().rss > self.bytes_at_start + MEMORY_BYTES:
                return _MemoryLimitError()
        return None


def _start() -> int:
    """A crash in loading the libraries is not the template's, and nor is their memory."""
    import_module("gguf2ir.tokenizer.chat.check")
    return int(psutil.Process().memory_info().rss)


def _check(request: Request, folder: Path) -> Outcome:
    return late.check.check_template(request, folder)


def _learn(written: Written, folder: Path) -> Syntax:
    return late.check.learn(written, folder)
