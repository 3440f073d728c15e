"""End each failure that is not a bug with one sentence, and no traceback."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

from gguf2ir.cli.terminal import echo
from gguf2ir.errors import Aside, Gguf2irError
from gguf2ir.system.resources import address_space_limit, format_bytes

FAILURE, INTERRUPTED = 1, 130
# `kill`, a closed terminal, and Ctrl-Break on Windows.
_ENDING_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP", "SIGBREAK") if hasattr(signal, name)]
_LEAST_ADDRESS_SPACE = 2**30  # With less, the libraries abort as they load or start their threads.


class _Ended(BaseException):
    """Unlike Ctrl-C, which `chat` takes for the end of one answer, this always ends the command."""


@contextmanager
def failures_explained() -> Iterator[None]:
    limit = address_space_limit()
    # A signal that is ignored, as under nohup, stays so.
    handlers = {each: signal.signal(each, _end) for each in _ENDING_SIGNALS if signal.getsignal(each) != signal.SIG_IGN}
    try:
        if limit and limit < _LEAST_ADDRESS_SPACE:
            raise MemoryError
        yield
    except BaseException as error:
        for note in getattr(error, "__notes__", ()):
            if isinstance(note, Aside):
                with suppress(OSError, Gguf2irError):
                    echo(note, err=True)
        if _comes_from_interruption(error):
            _leave("Interrupted.", INTERRUPTED)
        if limit and _may_lack_address_space(error):
            _leave(
                f"Error: The address space is limited to {format_bytes(limit)}, and llama.cpp and OpenVINO reserve "
                "several GB beside the model; raise the limit with `ulimit -v`.",
                FAILURE,
            )
        if isinstance(error, MemoryError):
            _leave("Error: Out of memory; close other programs, or take a smaller model.", FAILURE)
        if isinstance(error, Gguf2irError):
            *details, cause = str(error).split("\n")
            _leave("\n".join([*details, f"Error: {cause}"]), FAILURE)
        raise
    finally:
        for each, handler in handlers.items():
            signal.signal(each, handler)


def _end(number: int, _frame: object) -> None:
    # A terminal and its shell each send one, and the second must not stop the clean-up.
    signal.signal(number, signal.SIG_IGN)
    raise _Ended


def _comes_from_interruption(error: BaseException | None) -> bool:
    """An extension module that is interrupted as it loads raises an ImportError."""
    while error and not isinstance(error, KeyboardInterrupt | _Ended):
        error = error.__cause__ or error.__context__
    return error is not None


def _may_lack_address_space(error: BaseException) -> bool:
    signs = ("can't start new thread", "failed to map segment", "bad_alloc", "allocate memory", "mmap failed")
    return isinstance(error, MemoryError) or any(sign in str(error) for sign in signs)


def _leave(message: str, status: int) -> NoReturn:
    with suppress(OSError, Gguf2irError):  # The terminal may be gone.
        echo(message, err=True)
    sys.exit(status)
