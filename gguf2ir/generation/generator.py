"""The parent's side. Any thread may submit jobs, and none waits for the model."""

import itertools
import queue
import threading
from collections.abc import Callable
from collections.abc import Generator as Iterating
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any, Self

from gguf2ir import late
from gguf2ir.errors import Gguf2irError, OutputError
from gguf2ir.generation.jobs import Continuation, Event, Failed, Generate, Job, LastEvent, Score
from gguf2ir.runtime.recipe import LoadRecipe
from gguf2ir.system.child import Channel, Child, ChildDiedError
from gguf2ir.tokenizer.chat.replies import ReplyFormat

MOST_JOBS = 64
Deliver = Callable[[Event], object]


class Generator:
    """Loads in the background. If the model's process dies, its jobs fail, and the next job loads it again.

    With `batches`, jobs share each step where the folder has PagedAttention. Otherwise they take turns.
    """

    def __init__(self, recipe: LoadRecipe, replies: ReplyFormat, *, batches: bool = False) -> None:
        self.recipe, self._arguments = recipe, (recipe, replies, batches)
        self._lock, self._numbers = threading.Lock(), itertools.count()
        self._process = _Process(*self._arguments)
        self.loaded = self._process.loaded
        if recipe.device != "NPU":  # The CPU and GPU plugins prepare their weights and kernels in the first request.
            is_reranker, text = recipe.export.task == "rerank", "Warm up. " * 4
            first = Generate(Continuation(text), max_tokens=2)
            self.submit(first if recipe.export.generates else Score([text], text if is_reranker else None), id)

    def submit(self, job: Job, deliver: Deliver) -> Callable[[], None]:
        """`deliver` gets the events on another thread, up to a `LastEvent`. The result cancels the job."""
        with self._lock:
            if self._process.has_died:
                self._process.close()
                self._process = _Process(*self._arguments)
            process, number = self._process, next(self._numbers)
        process.submit(number, job, deliver)
        return lambda: process.cancel(number)

    def events(self, job: Job) -> Iterating[Event, None, None]:
        """Closing the iterator cancels the job."""
        events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        cancel, event = self.submit(job, events.put), None
        try:
            while not isinstance(event, LastEvent):
                with suppress(queue.Empty):  # On Windows, Ctrl-C does not end a long wait.
                    yield (event := events.get(timeout=0.1))
        finally:
            cancel()

    def close(self) -> None:
        self._process.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class _Process:
    def __init__(self, recipe: LoadRecipe, replies: ReplyFormat, batches: bool) -> None:
        self.loaded: Future[None] = Future()
        self._waiting: dict[int, Deliver] = {}
        self._lock, self._failure, self._is_closed = threading.Lock(), "", False
        self._child, self._outbox = Child(), ThreadPoolExecutor(1)
        self._outbox.submit(self.loaded.exception)  # Jobs stay here until then, where cancelling them costs nothing.
        self._child.converse(self._hear, _host, recipe, replies, batches).add_done_callback(self._end)

    @property
    def has_died(self) -> bool:
        return bool(self._failure) and not self._is_closed

    def submit(self, number: int, job: Job, deliver: Deliver) -> None:
        with self._lock:
            if self._failure:
                deliver(Failed(self._failure, "model"))
            elif len(self._waiting) >= MOST_JOBS:
                deliver(Failed(f"{MOST_JOBS} requests are waiting already", "load"))
            else:
                self._waiting[number] = deliver
                self._outbox.submit(self._send_if_wanted, number, job)

    def cancel(self, number: int) -> None:
        with self._lock:
            if self._waiting.pop(number, None):
                self._outbox.submit(self._child.send, (number, None))

    def close(self) -> None:
        self._is_closed = True
        self._child.close()
        self._outbox.shutdown(cancel_futures=True)

    def _send_if_wanted(self, number: int, job: Job) -> None:
        if number in self._waiting:
            self._child.send((number, job))

    def _hear(self, events: list[tuple[int, Event]]) -> None:
        if not self.loaded.done():
            self.loaded.set_result(None)
        with self._lock:
            for number, event in events:
                if deliver := self._waiting.get(number):
                    if isinstance(event, LastEvent):
                        del self._waiting[number]
                    deliver(event)

    def _end(self, call: Future[Any]) -> None:
        error = CancelledError() if call.cancelled() else call.exception()
        if self._is_closed:
            error = OutputError("The model was unloaded.")
        elif isinstance(error, ChildDiedError):
            words = f"status {error.status}" + f", after it printed {error.last_words!r}" * bool(error.last_words)
            cause = "was killed, most likely for lack of memory" if error.was_killed else f"crashed ({words})"
            error = OutputError(f"The model's process {cause}.")
        with self._lock:
            self._failure = str(error).rstrip(".") if isinstance(error, Gguf2irError) else repr(error)
            while self._waiting:
                self._waiting.popitem()[1](Failed(self._failure, "model"))
        if not self.loaded.done():
            self.loaded.set_exception(error)


def _host(channel: Channel, recipe: LoadRecipe, replies: ReplyFormat, batches: bool) -> None:
    late.host.Host(channel, recipe, replies, batches).run()
