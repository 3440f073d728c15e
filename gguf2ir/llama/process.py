"""The parent's handle on llama.cpp, which runs in a child process because it aborts on files that it dislikes."""

import os
import re
import signal
from collections.abc import Callable, Sequence
from operator import methodcaller
from pathlib import Path
from typing import TYPE_CHECKING, Any, Concatenate, Self

from gguf2ir import late
from gguf2ir.errors import Gguf2irError, InstallationError, SourceError, UnsupportedModelError
from gguf2ir.llama.facts import ModelFacts
from gguf2ir.system.child import Arguments, Child, ChildDiedError, Result, wait_for

if TYPE_CHECKING:
    from gguf2ir.llama.session import Session

_WINDOWS_ILLEGAL_INSTRUCTION, _WINDOWS_ACCESS_VIOLATION = 0xC000001D, 0xC0000005
_LAST_WINDOWS_ERROR = 0xFFFF  # Higher codes are those of exceptions.
_BUILT_FOR_ANOTHER_PROCESSOR = (
    "llama.cpp met an instruction that this processor lacks, so llama-cpp-python was compiled for another; "
    "in gguf2ir's clone, run `python -m examples.llama_wheel dist --compile`, and reinstall it from that wheel."
)
_sessions: "list[Session]" = []  # In the child, the one that it holds.


class LlamaProcess:
    """Starts to load the model at once, and does not wait for that. It ends with `close`, or with this process."""

    def __init__(self, paths: Sequence[Path], vocab_only: bool = False, load_mtp: bool = False) -> None:
        self._child = Child({"GGML_NO_BACKTRACE": "1"})
        self._loading = self._child.start(_load, [os.fspath(path) for path in paths], vocab_only, load_mtp)

    @property
    def facts(self) -> ModelFacts:
        """Waits for the model, and raises if llama.cpp has refused it."""
        return _explained(lambda: wait_for(self._loading))

    def call(
        self,
        function: Callable[Concatenate["Session", Arguments], Result],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Result:
        """Run a module-level function in the child, with the loaded model as its first argument."""
        return self.call_while(lambda: None, function, *args, **kwargs)

    def call_while(
        self,
        meanwhile: Callable[[], None],
        function: Callable[Concatenate["Session", Arguments], Result],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Result:
        """The same, and calls `meanwhile` now and then until it is done."""
        _explained(lambda: wait_for(self._loading))
        return _explained(lambda: wait_for(self._child.start(_with_session, function, args, kwargs), meanwhile))

    def load_adapters(self, adapters: Sequence[tuple[str, float]]) -> set[str]:
        """See `Session.load_adapters`."""
        return self.call(methodcaller("load_adapters", adapters))

    def close(self) -> None:
        self._child.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def cause_of_death(death: ChildDiedError) -> Gguf2irError:
    """The model, the way that llama.cpp was compiled, or the machine's memory."""
    if death.status in (-signal.SIGILL, _WINDOWS_ILLEGAL_INSTRUCTION):
        return InstallationError(_BUILT_FOR_ANOTHER_PROCESSOR)
    if death.was_killed:
        return Gguf2irError(
            "llama.cpp was killed, most likely for lack of memory", "close other programs, or take a smaller model"
        )
    cause = re.sub(r"^\S*[/\\](?=[\w.-]+:\d+:)", "", death.last_words) or f"exit status {death.status}"
    if "LLAMA_MAX_LAYERS" in cause:
        return UnsupportedModelError(
            "llama.cpp runs models of 1 to 512 layers, and this file's block_count is outside that range",
            "if the model has no such depth, download or convert it again",
        )
    return SourceError(
        f"llama.cpp stopped on this model ({cause})",
        "its metadata may contradict its tensors, so download or convert it again",
    )


def _explained(result: Callable[[], Result]) -> Result:
    try:
        return result()
    except ChildDiedError as death:
        raise cause_of_death(death) from None


def _load(paths: list[str], vocab_only: bool, load_mtp: bool) -> ModelFacts:
    try:
        _sessions.append(late.session.Session(paths, vocab_only, load_mtp))
    except (ImportError, OSError, RuntimeError) as error:
        _raise_if_crash(error)
        raise InstallationError(f"Cannot start llama.cpp ({error}); reinstall llama-cpp-python.") from None
    return _sessions[0].facts()


def _with_session(function: Callable[..., Result], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Result:
    try:
        return function(_sessions[0], *args, **kwargs)
    except OSError as error:
        _raise_if_crash(error)
        raise


def _raise_if_crash(error: Exception) -> None:
    """On Windows the process survives a crash or an exception of C++: ctypes turns it into an OSError."""
    status = (getattr(error, "winerror", None) or 0) % 2**32
    if status > _LAST_WINDOWS_ERROR:
        raise ChildDiedError(status, f"exception {status:#x}") from None
    if isinstance(error, OSError) and str(error).startswith("exception: "):  # The usual crashes come in words alone.
        raise ChildDiedError(_WINDOWS_ACCESS_VIOLATION, str(error).removeprefix("exception: ")) from None
