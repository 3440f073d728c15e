"""How the matrices of one input are rounded, by the level and by what is known of the input. In the child process."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from gguf2ir.calibrate.feedback import RANK, Feedback, LowRankFeedback
from gguf2ir.calibrate.importance import MIN_TOKENS, bare_rows
from gguf2ir.calibrate.inputs import Inputs, Read
from gguf2ir.calibrate.levels import SPAN, Level
from gguf2ir.calibrate.network import Stream
from gguf2ir.calibrate.rounding import round_nearest
from gguf2ir.calibrate.workers import product
from gguf2ir.source import GgufModel
from gguf2ir.weights import Job, Quantized

Method = Callable[[Job, int, np.ndarray], Quantized]  # for a job's rows from some row on; any thread may call it


@dataclass(frozen=True)
class Aim:
    """These jobs are to give what they give in the `original` model, and so make up for the errors of earlier ones."""

    model: GgufModel
    original: Stream
    jobs: Sequence[Job]

    def places(self, job: Job, start: int, count: int) -> np.ndarray:
        """Where these rows' products lie in the residual stream."""
        return bare_rows(self.model, job, job.matrix).indices(start, start + count)

    def residual_drifts(self, inputs: Inputs) -> dict[str, Read]:
        reads = {job.name: inputs.residual_drift(self.original, job.matrix.tensor) for job in self.jobs}
        return {name: read for name, read in reads.items() if read}


def method_for(inputs: Inputs, importance: np.ndarray, level: Level, aim: Aim | None) -> Method:
    # An expert that few tokens reach gains little from feedback, and there may be thousands of them.
    if inputs.tokens >= max(MIN_TOKENS, 0 if level.thorough else min(len(importance) // 8, RANK)):
        with suppress(np.linalg.LinAlgError):
            return _thorough(inputs, importance, aim) if level.thorough else _quick(inputs, importance, aim)
    return lambda job, _start, values: round_nearest(values, importance, job.layout, level.thorough)


def _quick(inputs: Inputs, importance: np.ndarray, aim: Aim | None) -> Method:
    feedback = LowRankFeedback(inputs.whole(), importance)
    if aim:
        drift = feedback.summary(inputs.whole(inputs.drift(aim.original)))
        behind = {name: feedback.summary(inputs.whole(read)) for name, read in aim.residual_drifts(inputs).items()}

    def method(job: Job, start: int, values: np.ndarray) -> Quantized:
        if not (aim and job in aim.jobs):
            return feedback.round(values, job.layout)
        shortfall = values @ drift
        if job.name in behind:
            shortfall += behind[job.name][aim.places(job, start, len(values))]
        return feedback.round(values, job.layout, shortfall)

    return method


def _thorough(inputs: Inputs, importance: np.ndarray, aim: Aim | None) -> Method:
    feedback = Feedback(inputs.batches(), inputs.tokens, importance, SPAN)
    shortfalls = _shortfalls(inputs, aim) if aim else {}

    def method(job: Job, start: int, values: np.ndarray) -> Quantized:
        if job.name in shortfalls:
            values = values + feedback.correction(shortfalls[job.name](start, values))
        return feedback.round(values, job.layout)

    return method


def _shortfalls(inputs: Inputs, aim: Aim) -> dict[str, Callable[[int, np.ndarray], np.ndarray]]:
    """For each job, YᵀX / tokens of some rows, where Y is what they give in the original model, less what they do here.

    Where the product is added to the residual stream, Y includes how far that has drifted.
    """
    drift, behind = inputs.drift(aim.original), aim.residual_drifts(inputs)

    def with_x(others: Iterable[np.ndarray]) -> np.ndarray:
        products = (product(other.T, x) for other, x in zip(others, inputs.batches(), strict=True))
        total = next(products)
        for each in products:
            total += each
        total /= inputs.tokens
        return total

    def for_all_rows(job: Job) -> Callable[[int, np.ndarray], np.ndarray]:
        values = job.read(aim.model).values(0, job.shape[0])
        missing: Iterable[np.ndarray] = (product(batch, values.T) for batch in inputs.batches(drift))
        if job.name in behind:
            places = aim.places(job, 0, len(values))
            missing = map(np.add, missing, (batch[:, places] for batch in inputs.batches(behind[job.name])))
        whole = with_x(missing)
        return lambda start, rows: whole[start : start + len(rows)]

    columns = aim.jobs[0].shape[1]
    if behind or 2 * sum(job.shape[0] for job in aim.jobs) < columns:
        return {job.name: for_all_rows(job) for job in aim.jobs}
    shared = with_x(inputs.batches(drift))  # One product serves all weights of this input.
    return dict.fromkeys((job.name for job in aim.jobs), lambda _start, rows: rows @ shared)
