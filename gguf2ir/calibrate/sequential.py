"""`--quality best`: each matrix sees the model as rounded so far, and aims at what the source computes.

Runs in the child process.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from gguf2ir.calibrate.feedback import Feedback
from gguf2ir.calibrate.importance import trusted
from gguf2ir.calibrate.inputs import Inputs
from gguf2ir.calibrate.network import Network, SharedInput
from gguf2ir.calibrate.pieces import Rounded, is_coarse, pieces, sources
from gguf2ir.calibrate.stream import Stream
from gguf2ir.ggml.compute import ReplacedWeight
from gguf2ir.source import GgufModel
from gguf2ir.weights import Job, Matrix, Role, Rows

_COPIED_ROWS = 1024


class SequentialRounding:
    def __init__(self, network: Network, model: GgufModel, jobs: Sequence[Job]) -> None:
        self._model = model
        self._rounded = Stream(network)
        self._original = Stream(network) if any(map(is_coarse, jobs)) else None

    def round(self, site: SharedInput, jobs: Sequence[Job]) -> Iterator[Rounded]:
        """To be called for each site in turn."""
        self._rounded.advance(site)
        if self._original:
            self._original.advance(site)
        followed = {m.tensor for job in jobs if is_coarse(job) and Role.head not in job.roles for m in sources(job)}
        replacements = {tensor: self._replacement(tensor) for tensor in followed}
        for matrix in range(site.matrices):
            yield from self._round_matrix(site, matrix, jobs, replacements)

    def _round_matrix(
        self, site: SharedInput, matrix: int, jobs: Sequence[Job], replacements: dict[str, ReplacedWeight]
    ) -> Iterator[Rounded]:
        inputs = Inputs(self._rounded, site, matrix)
        if (importance := trusted(inputs.mean_squares(), inputs.tokens)) is None:
            return
        feedback = Feedback(inputs.batches(), inputs.tokens, importance)
        for job in jobs:
            # Experts get other tokens in the two streams, and a tied head must still serve as the embedding.
            corrects = is_coarse(job) and len(job.shape) == 2 and site.choices is None and len(job.roles) == 1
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
