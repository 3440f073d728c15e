"""Take the calibration text through the model once, stopping at each matrix. Runs in the child process."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path

import numpy as np

from gguf2ir.calibrate.importance import (
    Importance,
    Rounded,
    bare_rows,
    is_coarse,
    known_importance,
    matrix_count,
    pieces,
    sources,
    with_imatrix,
)
from gguf2ir.calibrate.inputs import Inputs
from gguf2ir.calibrate.journal import Journal
from gguf2ir.calibrate.levels import Level
from gguf2ir.calibrate.methods import Aim, method_for
from gguf2ir.calibrate.network import Network, SharedInput, Stream
from gguf2ir.calibrate.workers import in_parallel
from gguf2ir.progress import Progress
from gguf2ir.source import GgufModel
from gguf2ir.weights import Job, Quantized, Role, Rows

_STAGE, _RESUMING = "Calibrating", "Resuming"
_COPIED_ROWS = 1024
_SMALL_EXPERT = 1 << 22  # weights, up to which a thread takes a whole expert, and holds all that goes with it


class Walk:
    """To correct drift, each matrix sees the model as rounded so far, and aims at what the source computes."""

    def __init__(
        self, network: Network, model: GgufModel, level: Level, jobs: Sequence[Job], imatrix: Mapping[str, Importance]
    ) -> None:
        self._model, self._level, self._imatrix = model, level, imatrix
        self._stops = _stops(network, jobs)
        self._stream = Stream(network)
        self._original = Stream(network) if level.corrects_drift else None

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
                results = journal.recording(number, jobs, self._round(shared, jobs))
            else:
                results = journal.read(number, jobs)
            within = done
            for job, start, quantized in results:
                if changed:
                    changed.follow(job, start, quantized)
                within += quantized.codes.size
                yield job, start, quantized
                yield Progress(stage, within, total)
            if changed:
                changed.finish()
            done += _weights(jobs)

    def _reach(self, shared: SharedInput, jobs: Sequence[Job]) -> "ChangedWeights":
        self._stream.advance(shared.position)
        followed = []
        if self._original:
            self._original.advance(shared.position)
            followed = [job for job in jobs if is_coarse(job) and Role.head not in job.roles]
        return ChangedWeights(self._stream, self._model, followed, quickly=not self._level.thorough)

    def _round(self, shared: SharedInput, jobs: Sequence[Job]) -> Iterator[Rounded]:
        matrices = (self._round_matrix(shared, matrix, jobs) for matrix in range(shared.matrices))
        are_small = shared.matrices > 1 and _weights(jobs) <= _SMALL_EXPERT * shared.matrices
        return chain.from_iterable(in_parallel(_listed, matrices) if are_small else matrices)

    def _round_matrix(self, shared: SharedInput, matrix: int, jobs: Sequence[Job]) -> Iterator[Rounded]:
        inputs, level = Inputs(self._stream, shared, matrix), self._level
        known = known_importance(self._imatrix, jobs[0], matrix)
        if (importance := with_imatrix(inputs.mean_squares(), inputs.tokens, known)) is None:
            return
        # Experts get other tokens in the two streams, and a tied head must still serve as the embedding.
        corrected = [job for job in jobs if is_coarse(job) and len(job.shape) == 2 and len(job.roles) == 1]
        aim = (
            Aim(self._model, self._original, corrected)
            if self._original and corrected and shared.choices is None
            else None
        )
        method = method_for(inputs, importance, level, aim)

        def rounded(task: tuple[Job, int, int]) -> Rounded:
            job, start, stop = task
            return job, start, method(job, start, job.read(self._model).values(start, stop))

        yield from in_parallel(rounded, ((job, *piece) for job in jobs for piece in pieces(job, matrix)))


class ChangedWeights:
    """Makes a stream compute with the weights of some jobs as they get rounded."""

    def __init__(self, stream: Stream, model: GgufModel, jobs: Sequence[Job], quickly: bool = False) -> None:
        self._model, nibbles = model, quickly and all(map(is_coarse, jobs))
        tensors = {matrix.tensor for job in jobs for matrix in sources(job)}
        self._weights = {tensor: stream.replace(tensor, nibbles) for tensor in tensors}
        self._unchanged = {tensor: np.ones(Rows(model, tensor).count, bool) for tensor in self._weights}

    def follow(self, job: Job, start: int, quantized: Quantized) -> None:
        if job.matrix.tensor not in self._weights:
            return
        stop, step = start + len(quantized.codes), len(sources(job))
        is_plain = job.layout.symmetric and not any(job.deltas.values())
        # The error goes on the bare weights, as llama.cpp adds the adapters itself.
        error = None if is_plain else quantized.values() - job.read(self._model).values(start, stop)
        for turn, source in enumerate(sources(job)):
            rows, span = bare_rows(self._model, job, source), (start // step, stop // step)
            weight, indices = self._weights[source.tensor], rows.indices(*span)
            if error is None:
                weight.write_codes(indices, quantized.codes[turn::step], quantized.scales[turn::step])
            else:
                weight.write(indices, rows.values(*span) + error[turn::step])
            self._unchanged[source.tensor][indices] = False

    def finish(self) -> None:
        """Before the stream goes on: the other rows get the source's values."""
        for tensor, unchanged in self._unchanged.items():
            rows = Rows(self._model, tensor, np.flatnonzero(unchanged), stacked=False)
            for start in range(0, rows.count, _COPIED_ROWS):
                span = start, start + _COPIED_ROWS
                self._weights[tensor].write(rows.indices(*span), rows.values(*span))


def _stops(network: Network, jobs: Sequence[Job]) -> list[tuple[SharedInput, list[Job]]]:
    """The shared inputs in the order of computation, each with the jobs that are multiplied there."""
    tensors = [{matrix.tensor for matrix in sources(job)} for job in jobs]
    stops = []
    for shared in network.shared_inputs(set().union(*tensors)):
        here = [job for job, names in zip(jobs, tensors, strict=True) if names.issubset(shared.weights)]
        if fitting := [job for job in here if matrix_count(job) == shared.matrices]:
            stops.append((shared, fitting))
    return stops


def _listed(results: Iterator[Rounded]) -> list[Rounded]:
    return list(results)


def _weights(jobs: Sequence[Job]) -> int:
    return sum(math.prod(job.shape) for job in jobs)
