"""How much each column of a matrix matters, and rounding that knows no more than that."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from gguf2ir.calibrate.rounding import round_nearest
from gguf2ir.calibrate.workers import in_parallel
from gguf2ir.progress import Reporter
from gguf2ir.source import GgufModel
from gguf2ir.weights import Job, Matrix, Quantized, Rows

Rounded = tuple[Job, int, Quantized]  # the rows of a job from some row on

_PIECE_WEIGHTS = 1 << 21  # A thread takes a piece, which is to stay in the cache.
_PIECE_ROWS = 256  # Products with fewer are slow.

# With fewer tokens a matrix is rounded plainly. With more, this many of an even spread are mixed in.
MIN_TOKENS = 32
# An importance matrix counts as this many tokens beside our own text, so it decides for experts that are seldom chosen.
_IMATRIX_TOKENS = 128
_IMATRIX_OUTLIER = 4


def sources(job: Job) -> tuple[Matrix, ...]:
    """The tensor that gives the job its rows, or the two that take turns."""
    return (job.matrix,) if job.second is None else (job.matrix, job.second)


def bare_rows(model: GgufModel, job: Job, source: Matrix) -> Rows:
    """Those of one of its sources, without the adapters."""
    return Rows(model, source.tensor, source.rows, stacked=len(job.shape) == 3)


def matrix_count(job: Job) -> int:
    """One, or how many experts or heads the job stacks."""
    return job.shape[0] if len(job.shape) == 3 else 1


def is_coarse(job: Job) -> bool:
    """With 8 bits, the errors are no larger than those of llama.cpp's own arithmetic, and cannot be followed."""
    return job.layout.bits < 8


def pieces(job: Job, matrix: int) -> Iterator[tuple[int, int]]:
    """The first row and the end of each piece of one matrix. Pairs of rows stay together: they may share a byte."""
    height, columns = job.shape[-2:]
    count = -(-height // max(_PIECE_ROWS, _PIECE_WEIGHTS // columns))
    step = -(-height // (2 * count)) * 2
    for start in range(0, height, step):
        yield matrix * height + start, matrix * height + min(start + step, height)


@dataclass(frozen=True)
class Importance:
    """What the columns of a tensor were multiplied with."""

    mean_squares: np.ndarray  # [matrices, columns]
    tokens: np.ndarray  # [matrices]


def trusted(mean_squares: np.ndarray, tokens: int) -> np.ndarray | None:
    """The importance of each column, with a column that was small by chance still counted. None if it is unknown."""
    if tokens < MIN_TOKENS or not 0 < mean_squares.max() < np.inf:
        return None
    return mean_squares + mean_squares.mean() * np.float32(MIN_TOKENS / tokens)


def with_imatrix(mean_squares: np.ndarray, tokens: int, known: np.ndarray | None) -> np.ndarray | None:
    """`trusted`, but helped by what an importance matrix knows of the columns, which comes from far more text."""
    own = trusted(mean_squares, tokens)
    if own is None or known is None:
        return known if own is None else own
    # llama-imatrix counts outlier tokens in full.
    return own + np.minimum(known, _IMATRIX_OUTLIER * own.max()) * np.float32(_IMATRIX_TOKENS / tokens)


def known_importance(imatrix: Mapping[str, Importance], job: Job, matrix: int) -> np.ndarray | None:
    entry = imatrix.get(job.matrix.tensor)
    if entry is None or len(entry.tokens) != matrix_count(job):
        return None
    return trusted(entry.mean_squares[matrix], int(entry.tokens[matrix]))


def round_by_importance(
    model: GgufModel, jobs: Sequence[Job], imatrix: Mapping[str, Importance], reporter: Reporter
) -> Iterator[Rounded]:
    """Without running the model."""

    def rounded(task: tuple[Job, int, int, int]) -> Rounded | None:
        job, matrix, start, stop = task
        if (importance := known_importance(imatrix, job, matrix)) is None:
            return None
        return job, start, round_nearest(job.read(model).values(start, stop), importance, job.layout)

    tasks = [
        (job, matrix, *piece) for job in jobs for matrix in range(matrix_count(job)) for piece in pieces(job, matrix)
    ]
    for done, result in enumerate(in_parallel(rounded, tasks)):
        reporter.progress("Fitting scales", done, len(tasks))
        if result:
            yield result
