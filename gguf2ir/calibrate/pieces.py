"""What a job consists of, down to runs of rows that see the same activations and fit in memory."""

from collections.abc import Iterator

from gguf2ir.weights import Job, Matrix, Quantized

Rounded = tuple[Job, int, Quantized]  # the rows of a job from some row on

_PIECE_WEIGHTS = 1 << 24


def sources(job: Job) -> tuple[Matrix, ...]:
    """The tensor that gives the job its rows, or the two that take turns."""
    return (job.matrix,) if job.second is None else (job.matrix, job.second)


def matrix_count(job: Job) -> int:
    """One, or how many experts or heads the job stacks."""
    return job.shape[0] if len(job.shape) == 3 else 1


def is_coarse(job: Job) -> bool:
    """With 8 bits, the errors are no larger than those of llama.cpp's own arithmetic, and cannot be followed."""
    return job.layout.bits < 8


def pieces(job: Job, matrix: int) -> Iterator[tuple[int, int]]:
    """The first row and the end of each piece of one matrix. Pairs of rows stay together: they may share a byte."""
    height, columns = job.shape[-2:]
    step = max(1, _PIECE_WEIGHTS // columns // 2) * 2
    for start in range(0, height, step):
        yield matrix * height + start, matrix * height + min(start + step, height)
