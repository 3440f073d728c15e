"""What `--quality good` and `best` do, and about how much time and memory that takes."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from gguf2ir.calibrate.importance import is_coarse
from gguf2ir.source import GgufModel
from gguf2ir.weights import Job

WINDOW = 256  # tokens that attend to each other
_PROCESS_BYTES = 600_000_000  # Python, llama.cpp's buffers, and the copies of the rows that are being rounded
_ROUNDING_OPERATIONS = 3000  # A weight's scale search and rounding take as long as this many operations of a product.
_MOMENT_OPERATIONS = 2e11  # No processor needs long for these.


@dataclass(frozen=True)
class Level:
    tokens: int
    span: int  # the most columns that make up for each other's errors; time and memory grow with it
    thorough: bool  # more scales are tried and refined, and each matrix makes up for the errors of earlier ones


def level_for(quality: str, jobs: Sequence[Job]) -> Level:
    good = Level(tokens=2048, span=4096, thorough=False)
    if quality == "good":
        return good
    # Only rounding to 4 bits gains enough from more text to be worth the time.
    return replace(good, tokens=8192 if any(map(is_coarse, jobs)) else good.tokens, span=1 << 15, thorough=True)


def needed_bytes(level: Level, jobs: Sequence[Job], vocabulary_size: int) -> int:
    """Anonymous memory. It follows the widest layer, as the text passes through one matrix at a time."""
    widths = [job.shape[-1] for job in jobs]
    products = 4 * max(widths) * min(max(widths), level.span)
    activations = 4 * level.tokens * (max(widths) + 3 * int(np.median(widths)))
    # The model as rounded so far has activations of its own, and 8-bit copies of the weights that are in use.
    rounded = activations + 2 * max(math.prod(job.shape) for job in jobs) if level.thorough else 0
    return _PROCESS_BYTES + 8 * WINDOW * vocabulary_size + products + activations + rounded


def needed_seconds(level: Level, jobs: Sequence[Job], model: GgufModel) -> float:
    """From the count of operations, and the speed of a matrix product on this machine at this moment."""
    experts, used = (model.integer(f"{model.architecture}.expert{key}_count") or 1 for key in ("", "_used"))
    operations = 0.0
    for job in jobs:
        tokens = level.tokens * (used / experts if job.shape[:-2] == (experts,) else 1)
        rounding = _ROUNDING_OPERATIONS + 2 * min(job.shape[-1], level.span)
        operations += math.prod(job.shape) * (3 * tokens + rounding) * (3 if level.thorough else 1)
    return operations / _operations_a_second() if operations > _MOMENT_OPERATIONS else 0


def _operations_a_second() -> float:
    square, count, start = np.ones((1024, 1024), np.float32), 0, time.perf_counter()
    while (seconds := time.perf_counter() - start) < 0.3:
        np.matmul(square, square)
        count += 1
    return 2 * count * len(square) ** 3 / seconds
