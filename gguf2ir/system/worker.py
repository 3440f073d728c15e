"""OpenVINO in a child process: a compiled model takes gigabytes, maps the folder's files and does not heed Ctrl-C."""

import pickle
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from gguf2ir.errors import Gguf2irError, VerificationError
from gguf2ir.system.child import Arguments, Child, ChildDiedError, Result, last_line, wait_for
from gguf2ir.system.resources import free_memory

_LEAST_FREE_BYTES = 200 * 2**20


class RunError(VerificationError):
    """OpenVINO raised an error, or crashed. The message is only the cause."""


@contextmanager
def started(
    function: Callable[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs
) -> Iterator[Callable[..., Result]]:
    """Start a module-level function, and give the means to wait for it. That raises `RunError` or `MemoryError`.

    It takes a function to call now and then while it waits.
    """
    with Child(limit=_before_the_machine_swaps) as child:
        call = child.start(_run, pickle.dumps((function, args, kwargs)))

        def result(meanwhile: Callable[[], None] = lambda: None) -> Result:
            try:
                return wait_for(call, meanwhile)
            except ChildDiedError as death:
                if death.was_killed:
                    raise MemoryError from None
                raise RunError(death.last_words.rstrip(".") or f"it crashed with status {death.status}") from None

        yield result


def run(function: Callable[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
    with started(function, *args, **kwargs) as result:
        return result()


def _before_the_machine_swaps(_child: int) -> MemoryError | None:
    return MemoryError() if free_memory() < _LEAST_FREE_BYTES else None


def _run(request: bytes) -> Any:
    """Unpickles here, since that imports OpenVINO, which may fail too."""
    try:
        function, args, kwargs = pickle.loads(request)
        return function(*args, **kwargs)
    except Gguf2irError:
        raise
    except Exception as error:
        if isinstance(error, MemoryError) or any(sign in str(error) for sign in ("bad_alloc", "Failed to allocate")):
            raise MemoryError from None
        # OpenVINO puts the cause after the places in its source that the error passed.
        raise RunError(last_line("".join(traceback.format_exception_only(error))).rstrip(".")) from None
