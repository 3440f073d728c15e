"""A Python child process that runs functions for its parent.

llama.cpp aborts on files that it dislikes, a driver may crash, and a chat template may never end. All of that, and the
memory that it takes, stays in the child.
"""

import contextlib
import ctypes
import io
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
import traceback
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import IO, Any, Concatenate, NamedTuple, ParamSpec, Self, TypeVar, cast

from gguf2ir.errors import Gguf2irError
from gguf2ir.system.code_page import use_utf8_in_libraries

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# The child takes the parent's import path, so that it finds the same packages and not the working folder's.
_BOOTSTRAP = "import sys; sys.path[:] = sys.argv[1:]; from gguf2ir.system.child import serve; serve({})"
_POLL_SECONDS = 0.1
_PR_SET_PDEATHSIG, _WT_EXECUTEONLYONCE, _SEM_NOGPFAULTERRORBOX = 1, 8, 2


class ChildDiedError(Exception):
    """`last_words` is the last line of its standard error."""

    def __init__(self, status: int, last_words: str) -> None:
        super().__init__(status, last_words)
        self.status, self.last_words = status, last_words

    @property
    def was_killed(self) -> bool:
        """Which is how Linux ends a process when memory runs out."""
        return self.status == -9


class _Message(NamedTuple):
    content: Any


class Channel:
    """How a function that `Child.converse` has started talks with the parent. Any thread may send or post."""

    def __init__(self, incoming: "io.BufferedReader", replies: IO[bytes]) -> None:
        self._inbox: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._replies, self._sending, self._reading = replies, threading.Lock(), threading.Lock()
        _in_background(self._read_until_parent_leaves, incoming)

    def send(self, message: object) -> None:
        self._write(_Message(message))

    def post(self, message: object) -> None:
        """As if the parent had sent it."""
        self._inbox.put(pickle.dumps(message))

    def receive(self, wait: bool) -> list[Any]:
        """All that has come."""
        # A caller that holds the interpreter's lock for long would let a large message in only a pipeful at a time.
        with self._reading:
            count = self._inbox.qsize()
        return [pickle.loads(self._inbox.get()) for _ in range(max(count, wait))]

    def serve(self) -> None:
        while True:
            self._write(_run(self._inbox.get(), self))

    def _write(self, reply: object) -> None:
        with self._sending:
            pickle.dump(reply, self._replies, pickle.HIGHEST_PROTOCOL)
            self._replies.flush()

    def _read_until_parent_leaves(self, incoming: "io.BufferedReader") -> None:
        try:
            while incoming.peek(1):
                with self._reading:
                    self._inbox.put(pickle.load(incoming))
        finally:
            os._exit(0)


class Child:
    """Ends with `close`, or when this process does.

    `limit` is asked ten times a second, with the child's id. If it returns an exception, the child is killed, and its
    calls raise that.
    """

    def __init__(
        self, environment: Mapping[str, str] | None = None, limit: Callable[[int], Exception | None] | None = None
    ) -> None:
        self._calls = ThreadPoolExecutor(1)
        # Linux takes the thread that starts a process for its parent, and this one lasts as long as the child.
        self._process = self._calls.submit(_spawn, environment or {}).result()
        pipes = self._process.stdin, self._process.stdout, self._process.stderr
        self._requests, self._replies, self._log = cast("tuple[IO[bytes], IO[bytes], IO[bytes]]", pipes)
        self._last_lines: deque[bytes] = deque(maxlen=20)
        self._exceeded: Exception | None = None
        self._listener = _in_background(self._last_lines.extend, self._log)
        if limit:
            _in_background(self._enforce, limit)

    def start(
        self, function: Callable[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Future[Result]:
        """Queue a module-level function. The result is its own, or its exception, or `ChildDiedError`."""
        return self._calls.submit(self._exchange, _pickled((function, args, kwargs, False)))

    def converse(
        self,
        hear: Callable[[Any], None],
        function: Callable[Concatenate[Channel, Arguments], Result],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Future[Result]:
        """As `start`, but the function gets a channel first, and `hear` gets what it sends, on another thread."""
        return self._calls.submit(self._exchange, _pickled((function, args, kwargs, True)), hear)

    def send(self, message: object) -> None:
        """To such a function, once it has been heard from. From one thread only, which waits while the pipe is full."""
        self._write(_pickled(message))

    def call(self, function: Callable[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        return wait_for(self.start(function, *args, **kwargs))

    def close(self) -> None:
        self._process.kill()
        with contextlib.suppress(OSError):
            self._requests.close()
        self._calls.shutdown(cancel_futures=True)
        self._process.wait()
        self._listener.join()
        self._replies.close()
        self._log.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _write(self, request: bytes) -> None:
        with contextlib.suppress(OSError, ValueError):  # A dead child is noticed when its reply is read.
            pickle.dump(request, self._requests, pickle.HIGHEST_PROTOCOL)
            self._requests.flush()

    def _exchange(self, request: bytes, hear: Callable[[Any], object] = id) -> Any:
        self._write(request)
        try:
            while isinstance(reply := pickle.load(self._replies), _Message):
                hear(reply.content)
        except (EOFError, pickle.UnpicklingError):
            raise self._cause_of_death() from None
        result, error = reply
        if error is not None:
            raise error
        return result

    def _cause_of_death(self) -> Exception:
        status = self._process.wait()
        self._listener.join()
        return self._exceeded or ChildDiedError(status, last_line(b"".join(self._last_lines).decode(errors="replace")))

    def _enforce(self, limit: Callable[[int], Exception | None]) -> None:
        while self._listener.is_alive() and not self._exceeded:
            self._exceeded = limit(self._process.pid)
            self._listener.join(0 if self._exceeded else _POLL_SECONDS)
        self._process.kill()


def _pickled(content: object) -> bytes:
    return pickle.dumps(content, pickle.HIGHEST_PROTOCOL)


def _spawn(environment: Mapping[str, str]) -> "subprocess.Popen[bytes]":
    python = sys.executable
    if sys.platform == "win32" and sys.prefix != sys.base_prefix:
        # There it is a launcher. Killed early, that leaves the interpreter behind with the pipes, so it is bypassed,
        # in the way that multiprocessing does it.
        python, environment = vars(sys)["_base_executable"], {**environment, "__PYVENV_LAUNCHER__": python}
    command, pipe = [python, "-P", "-c", _BOOTSTRAP.format(os.getpid()), *sys.path], subprocess.PIPE
    return subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, env={**os.environ, **environment})


def wait_for(call: Future[Result], meanwhile: Callable[[], None] = lambda: None) -> Result:
    """Waits in short spells, since Ctrl-C does not end a long one on Windows."""
    while not wait([call], _POLL_SECONDS).done:
        meanwhile()
    return call.result()


def last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2].strip()


def _in_background(function: Callable[..., object], *args: object) -> threading.Thread:
    thread = threading.Thread(target=function, args=args, daemon=True)
    thread.start()
    return thread


def serve(parent: int) -> None:
    """The child's side."""
    _end_with(parent)
    if sys.platform == "win32":  # A crash must end this process, and not wait on a dialog.
        ctypes.windll.kernel32.SetErrorMode(_SEM_NOGPFAULTERRORBOX)
    use_utf8_in_libraries()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle.
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # Whatever C code prints must not reach the replies.
    # Windows stalls the loading of some libraries while a thread reads standard input, so the pipe moves elsewhere.
    incoming = os.fdopen(os.dup(sys.stdin.fileno()), "rb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), sys.stdin.fileno())
    Channel(incoming, replies).serve()


def _end_with(parent: int) -> None:
    """Has the system end this process. A Python thread cannot while C++ code holds the interpreter's lock."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    elif sys.platform == "win32":
        import _winapi

        kernel = ctypes.windll.kernel32
        handle = ctypes.c_void_p(_winapi.OpenProcess(_winapi.SYNCHRONIZE, False, parent))
        registration, forever = ctypes.byref(ctypes.c_void_p()), ctypes.c_ulong(_winapi.INFINITE)
        kernel.RegisterWaitForSingleObject(registration, handle, kernel.ExitProcess, None, forever, _WT_EXECUTEONLYONCE)


def _run(request: bytes, channel: Channel) -> tuple[Any, Exception | None]:
    try:
        function, args, kwargs, converses = pickle.loads(request)
        return function(*[channel] * converses, *args, **kwargs), None
    except Exception as error:
        if not isinstance(error, Gguf2irError):
            error.add_note(f"In a child process:\n{traceback.format_exc()}")
        return None, error
