"""llama.cpp in a child process, because it aborts on files that it dislikes."""

import contextlib
import os
import pickle
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, Concatenate, ParamSpec, Self, TypeVar, cast

from gguf2ir.errors import Gguf2irError
from gguf2ir.llama.failures import cause_of_death

if TYPE_CHECKING:
    from gguf2ir.llama.session import Session

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# The child takes the parent's import path, so that it finds the same packages and not the working folder's.
_BOOTSTRAP = "import sys; sys.path[:] = sys.argv[1:]; from gguf2ir.llama.child import serve; serve()"


class LlamaProcess:
    """A child that holds one loaded model. It ends with `close`, or when this process does."""

    def __init__(self, paths: Sequence[Path], vocab_only: bool = False) -> None:
        self._child = subprocess.Popen(
            [sys.executable, "-P", "-c", _BOOTSTRAP, *sys.path],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env={**os.environ, "GGML_NO_BACKTRACE": "1"},
        )
        pipes = self._child.stdin, self._child.stdout, self._child.stderr
        self._requests, self._replies, self._log = cast("tuple[IO[bytes], IO[bytes], IO[bytes]]", pipes)
        self._last_words: deque[bytes] = deque(maxlen=20)
        self._listener = threading.Thread(target=self._last_words.extend, args=(self._log,), daemon=True)
        self._listener.start()
        self._lock = threading.Lock()
        self._send(([os.fspath(path) for path in paths], vocab_only))

    def call(
        self,
        function: Callable[Concatenate["Session", Arguments], Result],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Result:
        """Run a module-level function in the child, with the loaded model as its first argument."""
        with self._lock:
            self._send(pickle.dumps((function, args, kwargs), pickle.HIGHEST_PROTOCOL))
            try:
                result, error = pickle.load(self._replies)
            except (EOFError, ValueError, pickle.UnpicklingError):
                raise self._cause_of_death() from None
        if error is not None:
            raise error
        return result

    def close(self) -> None:
        self._child.kill()
        with contextlib.suppress(OSError):
            self._requests.close()  # On Windows the interpreter runs behind a launcher, and leaves on this signal.
        self._child.wait()
        self._listener.join()
        self._replies.close()
        self._log.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _send(self, message: Any) -> None:
        with contextlib.suppress(OSError, ValueError):  # A dead child is noticed when its reply is read.
            pickle.dump(message, self._requests, pickle.HIGHEST_PROTOCOL)
            self._requests.flush()

    def _cause_of_death(self) -> Gguf2irError:
        status = self._child.wait()
        self._listener.join()
        return cause_of_death(status, self._last_words)
