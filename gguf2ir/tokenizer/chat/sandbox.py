"""Prove a template in a process of its own. Neither engine limits the time or memory that a template takes."""

import contextlib
import json
import subprocess
import sys
import tempfile
from dataclasses import asdict, dataclass, field
from pathlib import Path

import psutil

from gguf2ir.errors import InstallationError

CPU_SECONDS = 15
MEMORY_BYTES = 2**30
_BOOTSTRAP = (
    "import json, sys; sys.path[:] = json.loads(input()); from gguf2ir.tokenizer.chat.sandbox import serve; serve()"
)


@dataclass(frozen=True)
class Request:
    """With `add_bos`, every prompt must start with one BOS token."""

    source: str
    tokens: dict[str, str]
    add_bos: bool


@dataclass(frozen=True)
class Verdict:
    """The best form of a template. `failures` gives a cause for each feature that GenAI renders wrongly."""

    source: str
    failures: dict[str, str] = field(default_factory=dict)
    unproved: str | None = None  # What the template answers to every conversation.
    unusable: str | None = None  # Why it is no chat template at all.


class RunawayError(Exception):
    """The template had to be stopped, or brought down its engine."""


def prove_in_sandbox(request: Request) -> Verdict:
    with tempfile.TemporaryDirectory(prefix="gguf2ir-", ignore_cleanup_errors=True) as folder:
        message: bytes | None = f"{json.dumps(sys.path)}\n{json.dumps([asdict(request), folder])}\n".encode()
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        with psutil.Popen([sys.executable, "-P", "-c", _BOOTSTRAP], **pipes) as child:
            while True:
                try:
                    reply, complaints = child.communicate(message, timeout=0.05)
                    break
                except subprocess.TimeoutExpired:
                    message = None
                    _enforce_limits(child)
    if child.returncode == 1:  # Python's status for an exception.
        raise InstallationError(
            f"Cannot check the chat template ({complaints.decode(errors='replace').splitlines()[-1]})."
        )
    if child.returncode:
        raise RunawayError("crashes the template engine")
    return Verdict(**json.loads(reply))


def _enforce_limits(child: psutil.Process) -> None:
    with contextlib.suppress(psutil.NoSuchProcess):
        family = [child, *child.children()]  # On Windows the interpreter runs behind a launcher.
        too_slow = sum(sum(process.cpu_times()[:2]) for process in family) > CPU_SECONDS
        if too_slow or sum(process.memory_info().rss for process in family) > MEMORY_BYTES:
            for process in reversed(family):
                process.kill()
            raise RunawayError(
                f"takes more than {CPU_SECONDS} s" if too_slow else f"takes over {MEMORY_BYTES >> 20} MiB"
            )


def serve() -> None:
    from gguf2ir.tokenizer.chat.proof import prove

    request, folder = json.loads(input())
    print(json.dumps(asdict(prove(Request(**request), Path(folder)))))
