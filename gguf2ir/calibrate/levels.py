"""What `--quality good` and `best` do, and about how much time and memory that takes."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from threadpoolctl import threadpool_limits

from gguf2ir.calibrate.importance import is_coarse, pieces
from gguf2ir.calibrate.workers import thread_count
from gguf2ir.source import GgufModel
from gguf2ir.weights import Job, Role

WINDOW = 256  # tokens that attend to each other
SPAN = 1 << 15  # the most columns that make up for each other's errors at a thorough level
_PROCESS_BYTES = 600_000_000  # Python, llama.cpp's buffers, and the results that wait to be sent
_THREAD_BYTES = 24  # for each weight of the piece that a thread is rounding
# A weight's scale search and rounding take as long as this many operations of a product, at each level.
_QUICK_OPERATIONS, _THOROUGH_OPERATIONS = 4500, 9000
_THREAD_SHARE = 0.7  # of a core's speed that each further thread adds
_MOMENT_OPERATIONS = 2e11  # No processor needs long for these.


@dataclass(frozen=True)
class Level:
    tokens: int
    thorough: bool  # more scales are tried and refined, and feedback knows all correlations of the columns
    corrects_drift: bool  # each matrix makes up for the errors of earlier ones, for which the text is run twice


def level_for(quality: str, jobs: Sequence[Job]) -> Level:
    """Only rounding to 4 bits gains enough from more text, or from a second run of it, to be worth the time."""
    has_coarse = any(map(is_coarse, jobs))
    if quality != "good":
        return Level(8192 if has_coarse else 2048, thorough=True, corrects_drift=has_coarse)
    # Half the text twice loses less than all of it once. But experts share the tokens, and cannot correct drift.
    corrects_drift = has_coarse and not any(Role.expert in job.roles for job in jobs)
    return Level(1024 if corrects_drift else 2048, thorough=False, corrects_drift=corrects_drift)


def needed_bytes(level: Level, jobs: Sequence[Job], vocabulary_size: int) -> int:
    """Anonymous memory. It follows the widest layer, as the text passes through one matrix at a time."""
    widths = [job.shape[-1] for job in jobs]
    products = 4 * max(widths) * (min(max(widths), SPAN) if level.thorough else level.tokens)
    activations = 4 * level.tokens * (max(widths) + 3 * int(np.median(widths)))
    # The model as rounded so far has activations of its own, and 8-bit copies of the weights that are in use.
    largest = max((math.prod(job.shape) for job in jobs if Role.head not in job.roles), default=0)
    rounded = activations + (13 if level.thorough else 4) * largest if level.corrects_drift else 0
    piece = max(next(pieces(job, 0))[1] * job.shape[-1] for job in jobs)
    threads = thread_count() * _THREAD_BYTES * piece
    return _PROCESS_BYTES + 8 * WINDOW * vocabulary_size + products + activations + rounded + threads


def needed_seconds(level: Level, jobs: Sequence[Job], model: GgufModel) -> float:
    """From the count of operations, and the speed of a matrix product on this machine. It reads only the header."""
    experts, used = (model.integer(f"{model.architecture}.expert{key}_count") or 1 for key in ("", "_used"))
    operations = 0.0
    for job in jobs:
        tokens = level.tokens * (used / experts if job.shape[:-2] == (experts,) else 1)
        running = 0 if Role.head in job.roles else 2 * tokens * (1 + level.corrects_drift)
        rounding = _THOROUGH_OPERATIONS + 2 * tokens + 8 * job.shape[-1] if level.thorough else _QUICK_OPERATIONS
        operations += math.prod(job.shape) * (running + rounding)
    return operations / _operations_a_second() if operations > _MOMENT_OPERATIONS else 0


def _operations_a_second() -> float:
    square, count, start = np.ones((1024, 1024), np.float32), 0, time.perf_counter()
    with threadpool_limits(1, "blas"):
        while (seconds := time.perf_counter() - start) < 0.3:
            np.matmul(square, square)
            count += 1
    return 2 * count * len(square) ** 3 / seconds * (1 + _THREAD_SHARE * (thread_count() - 1))
