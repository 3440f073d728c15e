"""The child's side of `LlamaProcess`: load the model, then run the functions that arrive."""

import os
import pickle
import queue
import signal
import sys
import threading
import traceback
from typing import Any, BinaryIO

from gguf2ir.errors import Gguf2irError, InstallationError
from gguf2ir.llama.failures import trapped_illegal_instruction


def serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle.
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # Whatever C code prints must not reach the replies.
    # Windows stalls the loading of some libraries while a thread reads standard input, so the pipe moves elsewhere.
    incoming = os.fdopen(os.dup(sys.stdin.fileno()), "rb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), sys.stdin.fileno())
    paths, vocab_only = pickle.load(incoming)
    requests: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=_receive_until_parent_leaves, args=(incoming, requests), daemon=True).start()
    session, failure = _open_session(paths, vocab_only)
    while True:
        request = requests.get()
        pickle.dump((None, failure) if failure else _run(request, session), replies, pickle.HIGHEST_PROTOCOL)
        replies.flush()


def _open_session(paths: list[str], vocab_only: bool) -> tuple[Any, Gguf2irError | None]:
    try:
        from gguf2ir.llama.session import Session

        return Session(paths, vocab_only), None
    except Gguf2irError as error:
        return None, error
    except (ImportError, OSError, RuntimeError) as error:
        failure = InstallationError(f"Cannot start llama.cpp ({error}); reinstall llama-cpp-python.")
        return None, trapped_illegal_instruction(error) or failure


def _receive_until_parent_leaves(incoming: BinaryIO, requests: "queue.SimpleQueue[bytes]") -> None:
    try:
        while True:
            requests.put(pickle.load(incoming))
    finally:
        os._exit(0)


def _run(request: bytes, session: Any) -> tuple[Any, Exception | None]:
    try:
        function, args, kwargs = pickle.loads(request)
        return function(session, *args, **kwargs), None
    except Exception as error:
        if not isinstance(error, Gguf2irError):
            error.add_note(f"In the llama.cpp process:\n{traceback.format_exc()}")
        return None, trapped_illegal_instruction(error) or error
