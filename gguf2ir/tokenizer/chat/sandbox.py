"""Prove a template in a process of its own. Neither engine limits the time or memory that a template takes."""

import contextlib
import faulthandler
import json
import subprocess
import sys
import tempfile
from dataclasses import asdict, dataclass, field
from pathlib import Path

import psutil

from gguf2ir.errors import InstallationError

CPU_SECONDS = 10  # Not by the clock, so that a busy machine does not fail a sound template.
MEMORY_BYTES = 2**30
_ORPHAN_SECONDS = 120
_BOOTSTRAP = "import sys; sys.path[:] = sys.argv[1:]; from gguf2ir.tokenizer.chat.sandbox import serve; serve()"


@dataclass(frozen=True)
class Request:
    source: str
    tokens: dict[str, str]
    add_bos: bool  # Every prompt must start with a BOS token.
    form: str | None = None  # Judge this form of the source, instead of looking for the best.


@dataclass(frozen=True)
class Verdict:
    """`failures` gives a cause for each feature that GenAI renders wrongly from `form`."""

    form: str
    conversations: int = 0
    failures: dict[str, str] = field(default_factory=dict)
    unproved: str | None = None  # What the template answers to every conversation.
    unusable: str | None = None  # Why it is no chat template at all, or must not be run.


def prove_in_sandbox(request: Request, scratch: Path | None = None) -> Verdict:
    """The process works in a folder of its own inside `scratch`, by default the system's."""
    with tempfile.TemporaryDirectory(prefix="gguf2ir-", dir=scratch, ignore_cleanup_errors=True) as name:
        inbox, outbox, log = (Path(name, part) for part in ("request", "reply", "log"))
        inbox.write_text(json.dumps([asdict(request), name]))
        with inbox.open() as stdin, outbox.open("w") as stdout, log.open("w") as stderr:
            command = [sys.executable, "-P", "-c", _BOOTSTRAP, *sys.path]
            child = subprocess.Popen(command, stdin=stdin, stdout=stdout, stderr=stderr)
        excess = None
        while child.returncode is None:
            try:
                child.wait(0.1)
            except subprocess.TimeoutExpired:
                excess = excess or _stop_if_beyond_limits(child.pid)
        if not excess and child.returncode == 1:  # Python's status for an exception, which leaves only the imports.
            cause = log.read_text(errors="replace").strip().rpartition("\n")[2]
            raise InstallationError(f"Cannot check the chat template ({cause}).")
        if child.returncode:
            return Verdict(request.source, unusable=excess or "it crashes the template engine")
        return Verdict(**json.loads(outbox.read_text()))


def _stop_if_beyond_limits(pid: int) -> str | None:
    excess = None
    with contextlib.suppress(psutil.NoSuchProcess):
        child = psutil.Process(pid)
        family = [*child.children(), child]  # On Windows the interpreter runs behind a launcher.
        if sum(sum(process.cpu_times()[:2]) for process in family) > CPU_SECONDS:
            excess = f"it takes more than {CPU_SECONDS} s"
        elif sum(process.memory_info().rss for process in family) > MEMORY_BYTES:
            excess = f"it takes more than {MEMORY_BYTES >> 20} MiB"
        for process in family if excess else ():
            process.kill()
    return excess


def serve() -> None:
    from gguf2ir.tokenizer.chat.proof import prove

    # In case the parent is killed. A Python thread could not do this: minja never lets go of the interpreter's lock.
    faulthandler.dump_traceback_later(_ORPHAN_SECONDS, exit=True)
    request, folder = json.load(sys.stdin)
    try:
        verdict = prove(Request(**request), Path(folder))
    except Exception as error:  # A template can provoke any error in the engines.
        verdict = Verdict("", unusable=f"it causes {type(error).__name__}")
    print(json.dumps(asdict(verdict)))
