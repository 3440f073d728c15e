"""Take the calibration text through the model once, stopping at each matrix. Runs in the child process."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np

from gguf2ir.calibrate.importance import (
    MIN_TOKENS,
    Importance,
    Rounded,
    is_coarse,
    known_importance,
    matrix_count,
    pieces,
    sources,
    with_imatrix,
)
from gguf2ir.calibrate.journal import Journal
from gguf2ir.calibrate.levels import Level
from gguf2ir.calibrate.network import Network, SharedInput, Stream
from gguf2ir.calibrate.rounding import Feedback, round_nearest
from gguf2ir.progress import Progress
from gguf2ir.source import GgufModel
from gguf2ir.weights import Job, Matrix, Quantized, Role, Rows

_STAGE, _RESUMING = "Calibrating", "Resuming"
_BATCH_TOKENS = 1024
# A few tokens, such as the first, have activations thousands of times the usual, and would count for everything.
# No token counts for more than this many usual ones.
_MOST_ENERGY = 4
# Most attention goes to the first token (the attention sink), so an error in its key or value reaches all others.
_SINK_TOKENS = 64  # how many tokens it counts for
_NARROW = 8192  # columns, up to which one more square matrix is cheap

Read = Callable[[int], np.ndarray]  # from a window to [tokens, columns]

_COPIED_ROWS = 1024


class Inputs:
    """The activations X, [tokens, columns], of one matrix of a shared input that `stream` has reached."""

    def __init__(self, stream: Stream, shared: SharedInput, matrix: int) -> None:
        self._stream, self._shared = stream, shared
        self._read: Read = partial(stream.rows, shared, matrix)
        self._factors = _factors(map(self._read, stream.windows))
        for residual in shared.residuals.values():  # What is added to a large residual is lost in the next norm.
            smaller = _factors(stream.tokens(residual, window) for window in stream.windows)
            self._factors = list(map(np.minimum, self._factors, smaller))
        if shared.choices is None and not shared.residuals:
            for factors in self._factors:
                factors[0] *= _SINK_TOKENS**0.5
        self.tokens = sum(map(len, self._factors))
        self._drift: np.ndarray | None = None

    def batches(self) -> Iterator[np.ndarray]:
        return self._batches(self._read)

    def mean_squares(self) -> np.ndarray:
        return np.sum([np.einsum("ij,ij->j", x, x) for x in self.batches()], 0) / max(self.tokens, 1)

    def shortfall(self, original: Stream, weight: str, rows: np.ndarray, values: np.ndarray) -> np.ndarray:
        """YᵀX / tokens, where Y is what the weight's `rows` give in the `original` model, less what they give here.

        Where the product is added to the residual stream, Y includes how far that has drifted.
        """
        drifts = self._batches(lambda window: original.rows(self._shared, 0, window) - self._read(window))
        residual = self._shared.residuals.get(weight)
        if residual is None and values.shape[1] <= _NARROW:  # One product then serves all weights of this input.
            if self._drift is None:
                self._drift = self._mean_product(drifts)
            return values @ self._drift
        missing: Iterable[np.ndarray] = (drift @ values.T for drift in drifts)
        if residual is not None:
            behind = self._batches(lambda w: (original.tokens(residual, w) - self._stream.tokens(residual, w))[:, rows])
            missing = map(np.add, missing, behind)
        return self._mean_product(missing)

    def _mean_product(self, others: Iterable[np.ndarray]) -> np.ndarray:
        products = (other.T @ batch for other, batch in zip(others, self.batches(), strict=True))
        total = next(products)
        for product in products:
            total += product
        total /= self.tokens
        return total

    def _batches(self, read: Read) -> Iterator[np.ndarray]:
        windows = self._stream.windows
        step = max(1, _BATCH_TOKENS * len(windows) // max(self.tokens, 1))
        for start in windows[::step]:
            yield np.concatenate([read(window) * self._factors[window] for window in windows[start : start + step]])


def _factors(windows: Iterable[np.ndarray]) -> list[np.ndarray]:
    """For each window, [tokens, 1]: the factors that scale its outlier tokens down."""
    energies = [np.vecdot(window, window)[:, None] for window in windows]
    nonzero = np.concatenate([energy[energy > 0] for energy in energies])
    limit = _MOST_ENERGY * np.median(nonzero) if len(nonzero) else np.float32(1)
    return [np.sqrt(limit / np.maximum(energy, limit)) for energy in energies]


class Walk:
    """At a thorough level, each matrix sees the model as rounded so far, and aims at what the source computes."""

    def __init__(
        self, network: Network, model: GgufModel, level: Level, jobs: Sequence[Job], imatrix: Mapping[str, Importance]
    ) -> None:
        self._model, self._level, self._imatrix = model, level, imatrix
        self._stops = _stops(network, jobs)
        self._stream = Stream(network)
        self._original = Stream(network) if level.thorough and any(map(is_coarse, jobs)) else None

    def run(self, folder: Path | None) -> Iterator[Rounded | Progress]:
        """What `folder` holds of an earlier run is not rounded again. The text still has to pass through it."""
        journal = Journal(folder)
        missing = [number for number in range(len(self._stops)) if not journal.holds(number)]
        done, total = 0, sum(_weights(jobs) for _, jobs in self._stops)
        for number, (shared, jobs) in enumerate(self._stops):
            stage = _STAGE if number in missing else _RESUMING
            yield Progress(stage, done, total)
            changed = self._reach(shared, jobs) if missing and number <= missing[-1] else None
            if number in missing:
                rounded = (self._round_matrix(shared, matrix, jobs) for matrix in range(shared.matrices))
                results = journal.recording(number, jobs, chain.from_iterable(rounded))
            else:
                results = journal.read(number, jobs)
            within = done
            for job, start, quantized in results:
                if changed:
                    changed.follow(job, start, quantized)
                within += quantized.codes.size
                yield job, start, quantized
                yield Progress(stage, within, total)
            done += _weights(jobs)

    def _reach(self, shared: SharedInput, jobs: Sequence[Job]) -> "ChangedWeights":
        self._stream.advance(shared.position)
        followed = []
        if self._original:
            self._original.advance(shared.position)
            followed = [job for job in jobs if is_coarse(job) and Role.head not in job.roles]
        return ChangedWeights(self._stream, self._model, followed)

    def _round_matrix(self, shared: SharedInput, matrix: int, jobs: Sequence[Job]) -> Iterator[Rounded]:
        inputs, level = Inputs(self._stream, shared, matrix), self._level
        known = known_importance(self._imatrix, jobs[0], matrix)
        if (importance := with_imatrix(inputs.mean_squares(), inputs.tokens, known)) is None:
            return
        feedback = None
        # An expert that few tokens reach gains little from feedback, and there may be thousands of them.
        if inputs.tokens >= max(MIN_TOKENS, 0 if level.thorough else min(len(importance), level.span) // 8):
            with suppress(np.linalg.LinAlgError):
                feedback = Feedback(inputs.batches(), inputs.tokens, importance, level.span)
        for job in jobs:
            # Experts get other tokens in the two streams, and a tied head must still serve as the embedding.
            corrects = is_coarse(job) and len(job.shape) == 2 and shared.choices is None and len(job.roles) == 1
            for start, stop in pieces(job, matrix):
                target = values = job.read(self._model).values(start, stop)
                if feedback and self._original and corrects:
                    rows = _bare_rows(self._model, job, job.matrix).indices(start, stop)
                    target = feedback.correction(inputs.shortfall(self._original, job.matrix.tensor, rows, values))
                    target += values
                if feedback:
                    quantized = feedback.round(target, job.layout, level.thorough)
                else:
                    quantized = round_nearest(values, importance, job.layout, level.thorough)
                yield job, start, quantized


class ChangedWeights:
    """Makes a stream compute with the weights of some jobs as they get rounded."""

    def __init__(self, stream: Stream, model: GgufModel, jobs: Sequence[Job]) -> None:
        self._model = model
        self._weights = {tensor: stream.replace(tensor) for tensor in {m.tensor for job in jobs for m in sources(job)}}
        for tensor, weight in self._weights.items():
            rows = Rows(model, tensor)
            for start in range(0, rows.count, _COPIED_ROWS):
                weight.write(rows.indices(start, start + _COPIED_ROWS), rows.values(start, start + _COPIED_ROWS))

    def follow(self, job: Job, start: int, quantized: Quantized) -> None:
        """The error goes on the bare weights, as llama.cpp adds the adapters itself."""
        if job.matrix.tensor not in self._weights:
            return
        values = job.read(self._model).values(start, start + len(quantized.codes))
        error, step = quantized.values() - values, len(sources(job))
        for turn, source in enumerate(sources(job)):
            rows, span = _bare_rows(self._model, job, source), (start // step, (start + len(values)) // step)
            self._weights[source.tensor].write(rows.indices(*span), rows.values(*span) + error[turn::step])


def _bare_rows(model: GgufModel, job: Job, source: Matrix) -> Rows:
    return Rows(model, source.tensor, source.rows, stacked=len(job.shape) == 3)


def _stops(network: Network, jobs: Sequence[Job]) -> list[tuple[SharedInput, list[Job]]]:
    """The shared inputs in the order of computation, each with the jobs that are multiplied there."""
    tensors = [{matrix.tensor for matrix in sources(job)} for job in jobs]
    stops = []
    for shared in network.shared_inputs(set().union(*tensors)):
        here = [job for job, names in zip(jobs, tensors, strict=True) if names.issubset(shared.weights)]
        if fitting := [job for job in here if matrix_count(job) == shared.matrices]:
            stops.append((shared, fitting))
    return stops


def _weights(jobs: Sequence[Job]) -> int:
    return sum(math.prod(job.shape) for job in jobs)
