"""Take the calibration text through the model once, stopping at each matrix. Runs in the child process."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

import numpy as np

from gguf2ir.calibrate.importance import Importance, Rounded, is_coarse, matrix_count, pieces, sources, trusted
from gguf2ir.calibrate.network import Network, SharedInput, Stream
from gguf2ir.calibrate.rounding import Feedback
from gguf2ir.ggml.compute import ReplacedWeight
from gguf2ir.progress import Progress
from gguf2ir.source import GgufModel
from gguf2ir.weights import Job, Matrix, Role, Rows

_BATCH_TOKENS = 1024
# A few tokens, such as the first, have activations thousands of times the usual, and would count for everything.
# No token counts for more than this many usual ones.
_MOST_ENERGY = 4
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


class SequentialRounding:
    """`--quality best`: each matrix sees the model as rounded so far, and aims at what the source computes."""

    def __init__(self, network: Network, model: GgufModel, jobs: Sequence[Job]) -> None:
        self._model = model
        self._rounded = Stream(network)
        self._original = Stream(network) if any(map(is_coarse, jobs)) else None

    def round(self, shared: SharedInput, jobs: Sequence[Job]) -> Iterator[Rounded]:
        """To be called for each shared input in turn."""
        self._rounded.advance(shared)
        if self._original:
            self._original.advance(shared)
        followed = {m.tensor for job in jobs if is_coarse(job) and Role.head not in job.roles for m in sources(job)}
        replacements = {tensor: self._replacement(tensor) for tensor in followed}
        for matrix in range(shared.matrices):
            yield from self._round_matrix(shared, matrix, jobs, replacements)

    def _round_matrix(
        self, shared: SharedInput, matrix: int, jobs: Sequence[Job], replacements: dict[str, ReplacedWeight]
    ) -> Iterator[Rounded]:
        inputs = Inputs(self._rounded, shared, matrix)
        if (importance := trusted(inputs.mean_squares(), inputs.tokens)) is None:
            return
        feedback = Feedback(inputs.batches(), inputs.tokens, importance)
        for job in jobs:
            # Experts get other tokens in the two streams, and a tied head must still serve as the embedding.
            corrects = is_coarse(job) and len(job.shape) == 2 and shared.choices is None and len(job.roles) == 1
            for start, stop in pieces(job, matrix):
                target = values = job.read(self._model).values(start, stop)
                if self._original and corrects:
                    rows = self._rows(job, job.matrix).indices(start, stop)
                    target = feedback.correction(inputs.shortfall(self._original, job.matrix.tensor, rows, values))
                    target += values
                quantized = feedback.round(target, job.layout)
                if job.matrix.tensor in replacements:
                    self._follow(job, start, stop, quantized.values() - values, replacements)
                yield job, start, quantized

    def _replacement(self, tensor: str) -> ReplacedWeight:
        replacement, rows = self._rounded.replace(tensor), Rows(self._model, tensor)
        for start in range(0, rows.count, _COPIED_ROWS):
            replacement.write(rows.indices(start, start + _COPIED_ROWS), rows.values(start, start + _COPIED_ROWS))
        return replacement

    def _follow(
        self, job: Job, start: int, stop: int, error: np.ndarray, replacements: dict[str, ReplacedWeight]
    ) -> None:
        """Give the rounded stream this error. It goes on the bare weights, as llama.cpp adds the adapters itself."""
        step = len(sources(job))
        for turn, source in enumerate(sources(job)):
            rows, span = self._rows(job, source), (start // step, stop // step)
            replacements[source.tensor].write(rows.indices(*span), rows.values(*span) + error[turn::step])

    def _rows(self, job: Job, source: Matrix) -> Rows:
        return Rows(self._model, source.tensor, source.rows, stacked=len(job.shape) == 3)


def measure_importance(network: Network, jobs: Sequence[Job]) -> Iterator[tuple[str, Importance] | Progress]:
    stream, stops = Stream(network), _stops(network, jobs)
    for done, (shared, its_jobs) in enumerate(stops):
        yield Progress("Measuring activations", done, len(stops))
        stream.advance(shared)
        inputs = [Inputs(stream, shared, matrix) for matrix in range(shared.matrices)]
        importance = Importance(np.array([x.mean_squares() for x in inputs]), np.array([x.tokens for x in inputs]))
        yield from ((job.matrix.tensor, importance) for job in its_jobs)


def round_with_feedback(network: Network, model: GgufModel, jobs: Sequence[Job]) -> Iterator[Rounded | Progress]:
    rounding, stops = SequentialRounding(network, model, jobs), _stops(network, jobs)
    done, total = 0, sum(_weights(its_jobs) for _, its_jobs in stops)
    for shared, its_jobs in stops:
        yield Progress("Calibrating", done, total)
        within = done
        for job, start, quantized in rounding.round(shared, its_jobs):
            within += quantized.codes.size
            yield job, start, quantized
            yield Progress("Calibrating", within, total)
        done += _weights(its_jobs)


def _stops(network: Network, jobs: Sequence[Job]) -> list[tuple[SharedInput, list[Job]]]:
    """The shared inputs in the order of computation, each with the jobs that are multiplied there."""
    tensors = [{matrix.tensor for matrix in sources(job)} for job in jobs]
    stops = []
    for shared in network.shared_inputs(set().union(*tensors)):
        here = [job for job, names in zip(jobs, tensors, strict=True) if names.issubset(shared.weights)]
        stops.append((shared, [job for job in here if matrix_count(job) == shared.matrices]))
    return stops


def _weights(jobs: Sequence[Job]) -> int:
    return sum(math.prod(job.shape) for job in jobs)
