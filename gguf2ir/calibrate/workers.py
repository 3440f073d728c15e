"""Share calibration's work among the cores, in tasks that do not depend on how many there are.

BLAS's own threads would spin while they wait, and add in an order that changes with their number.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import TypeVar

import numpy as np

from gguf2ir.system.child import wait_for
from gguf2ir.system.resources import physical_cores

Item = TypeVar("Item")
Result = TypeVar("Result")

_MOST_THREADS = 12  # Each holds a piece of a matrix several times over.
_NAME = "gguf2ir-calibration"
_TILE = 512


def thread_count() -> int:
    return min(physical_cores(), _MOST_THREADS)


def in_parallel(function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Like `map`, and only a few results ahead. Within one of its tasks it is `map`."""
    if threading.current_thread().name.startswith(_NAME):
        yield from map(function, items)
        return
    pending: deque[Future[Result]] = deque()
    for item in items:
        pending.append(_pool().submit(function, item))
        if len(pending) > 2 * thread_count():
            yield wait_for(pending.popleft())
    yield from map(wait_for, pending)


def for_each_tile(function: Callable[[slice], object], stop: int, start: int = 0) -> None:
    tiles = (slice(first, min(first + _TILE, stop)) for first in range(start, stop, _TILE))
    deque(in_parallel(function, tiles), maxlen=0)


def product(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    result = np.empty((len(left), right.shape[1]), np.float32)
    for_each_tile(lambda rows: np.matmul(left[rows], right, out=result[rows]), len(left))
    return result


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(thread_count(), _NAME)
