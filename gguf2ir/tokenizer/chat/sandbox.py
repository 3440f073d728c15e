"""Check a template in a process of its own. Neither engine limits the time or memory that a template takes."""

import contextlib
import faulthandler
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from gguf2ir.errors import InstallationError
from gguf2ir.system.child import Child, ChildDiedError

CPU_SECONDS = 10  # Not by the clock, so that a busy machine does not fail a sound template.
MEMORY_BYTES = 2**30
_ORPHAN_SECONDS = 120


@dataclass(frozen=True)
class Request:
    source: str
    tokens: dict[str, str]
    add_bos: bool  # Every prompt must start with a BOS token.
    form: str | None = None  # Check this form of the source, instead of looking for the best.


@dataclass(frozen=True)
class Outcome:
    """`failures` gives a cause for each feature that GenAI renders wrongly from `form`."""

    form: str
    conversations: int = 0
    failures: dict[str, str] = field(default_factory=dict)
    unchecked: str | None = None  # The error that the template raises on every conversation.
    unusable: str | None = None  # Why it is no chat template at all, or must not be run.


class _LimitError(Exception):
    pass


def check_in_sandbox(request: Request, scratch: Path | None = None) -> Outcome:
    """The process works in a folder of its own inside `scratch`, by default the system's."""
    folder = tempfile.TemporaryDirectory(prefix="gguf2ir-", dir=scratch, ignore_cleanup_errors=True)
    with folder, Child(limit=_beyond_limits) as child:
        try:
            return child.call(_check, request, Path(folder.name))
        except _LimitError as excess:
            return Outcome(request.source, unusable=str(excess))
        except ChildDiedError:
            return Outcome(request.source, unusable="it crashes the template engine")
        except (ImportError, OSError) as error:
            raise InstallationError(f"Cannot check the chat template ({error}).") from error


def _beyond_limits(pid: int) -> _LimitError | None:
    with contextlib.suppress(psutil.NoSuchProcess):
        child = psutil.Process(pid)
        family = [*child.children(), child]  # On Windows the interpreter runs behind a launcher.
        if sum(sum(process.cpu_times()[:2]) for process in family) > CPU_SECONDS:
            return _LimitError(f"it takes more than {CPU_SECONDS} s")
        if sum(process.memory_info().rss for process in family) > MEMORY_BYTES:
            return _LimitError(f"it takes more than {MEMORY_BYTES >> 20} MiB")
    return None


def _check(request: Request, folder: Path) -> Outcome:
    from gguf2ir.tokenizer.chat.check import check_template

    # In case the parent is killed. A Python thread could not do this: minja never lets go of the interpreter's lock.
    faulthandler.dump_traceback_later(_ORPHAN_SECONDS, exit=True)
    try:
        return check_template(request, folder)
    except Exception as error:  # A template can provoke any error in the engines.
        return Outcome("", unusable=f"it causes {type(error).__name__}")
