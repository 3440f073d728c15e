"""OpenVINO in a process of its own.

A compiled model takes gigabytes, maps the folder's files, does not heed Ctrl-C and may crash in a driver. All of that
ends with the process.
"""

import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, ParamSpec, TypeVar

import psutil

from gguf2ir.errors import VerificationError

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_BOOTSTRAP = (
    "import pickle, sys; sys.path[:] = pickle.load(sys.stdin.buffer); "
    "from gguf2ir.verification.worker import serve; serve()"
)
_LEAST_FREE_BYTES = 200 * 2**20
_OUT_OF_MEMORY, _KILLED = 75, -9  # exit statuses; the second is how Linux ends a process that exceeds its limit


class RunError(VerificationError):
    """OpenVINO raised an error, or crashed. The message is only the cause."""


@contextmanager
def started(
    function: Callable[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs
) -> Iterator[Callable[[], Result]]:
    """Start a module-level function, and give the means to wait for it. That raises `RunError` or `MemoryError`."""
    pipe = subprocess.PIPE
    worker = subprocess.Popen([sys.executable, "-P", "-c", _BOOTSTRAP], stdin=pipe, stdout=pipe, stderr=pipe)

    def result() -> Result:
        reply, complaints = worker.communicate()
        if worker.returncode in (_OUT_OF_MEMORY, _KILLED):
            raise MemoryError
        if worker.returncode:
            # OpenVINO puts the cause after the places in its source that the error passed.
            last_words = complaints.decode(errors="replace").strip().rpartition("\n")[2].strip().rstrip(".")
            raise RunError(last_words or f"it crashed with status {worker.returncode}")
        return pickle.loads(reply)

    with worker:
        try:
            assert worker.stdin
            with suppress(OSError):  # A worker that has died is noticed by its status.
                worker.stdin.write(pickle.dumps(sys.path) + pickle.dumps((os.getpid(), function, args, kwargs)))
                worker.stdin.flush()
            yield result
        finally:
            worker.kill()
            worker.wait()


def run(function: Callable[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
    with started(function, *args, **kwargs) as result:
        return result()


def serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C ends the process at once, in the middle of C++ too.
    reply = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # Whatever a plugin prints must not reach the reply.
    parent, function, args, kwargs = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_leave_when_needed, args=(parent,), daemon=True).start()
    result: Any = None
    try:
        result = function(*args, **kwargs)
    except Exception as error:
        if isinstance(error, MemoryError) or any(sign in str(error) for sign in ("bad_alloc", "Failed to allocate")):
            os._exit(_OUT_OF_MEMORY)
        raise
    pickle.dump(result, reply, pickle.HIGHEST_PROTOCOL)
    reply.flush()
    os._exit(0)  # Taking a compiled model apart is slow, and the system does it anyway.


def _leave_when_needed(parent: int) -> None:
    """Before the machine starts to swap, or once nobody waits for the result."""
    while psutil.pid_exists(parent) and psutil.virtual_memory().available > _LEAST_FREE_BYTES:
        time.sleep(0.1)
    os._exit(_OUT_OF_MEMORY)
