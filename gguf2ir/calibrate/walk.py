"""Take the calibration text through the model once, stopping at each matrix. Runs in the child process."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from gguf2ir.calibrate.importance import Importance
from gguf2ir.calibrate.inputs import Inputs
from gguf2ir.calibrate.network import Network, SharedInput
from gguf2ir.calibrate.pieces import Rounded, matrix_count, sources
from gguf2ir.calibrate.stream import Stream
from gguf2ir.progress import Progress
from gguf2ir.source import GgufModel
from gguf2ir.weights import Job


def measure_importance(network: Network, jobs: Sequence[Job]) -> Iterator[tuple[str, Importance] | Progress]:
    stream, stops = Stream(network), _stops(network, jobs)
    for done, (site, site_jobs) in enumerate(stops):
        yield Progress("Measuring activations", done, len(stops))
        stream.advance(site)
        inputs = [Inputs(stream, site, matrix) for matrix in range(site.matrices)]
        importance = Importance(np.array([x.mean_squares() for x in inputs]), np.array([x.tokens for x in inputs]))
        yield from ((job.matrix.tensor, importance) for job in site_jobs)


def round_with_feedback(network: Network, model: GgufModel, jobs: Sequence[Job]) -> Iterator[Rounded | Progress]:
    from gguf2ir.calibrate.sequential import SequentialRounding  # SciPy is needed only here.

    rounding, stops = SequentialRounding(network, model, jobs), _stops(network, jobs)
    done, total = 0, sum(_weights(site_jobs) for _, site_jobs in stops)
    for site, site_jobs in stops:
        yield Progress("Calibrating", done, total)
        within = done
        for job, start, quantized in rounding.round(site, site_jobs):
            within += quantized.codes.size
            yield job, start, quantized
            yield Progress("Calibrating", within, total)
        done += _weights(site_jobs)


def _stops(network: Network, jobs: Sequence[Job]) -> list[tuple[SharedInput, list[Job]]]:
    """The sites in the order of computation, each with the jobs that are multiplied there."""
    tensors = [{matrix.tensor for matrix in sources(job)} for job in jobs]
    stops = []
    for site in network.sites(set().union(*tensors)):
        here = [job for job, names in zip(jobs, tensors, strict=True) if names.issubset(site.weights)]
        stops.append((site, [job for job in here if matrix_count(job) == site.matrices]))
    return stops


def _weights(jobs: Sequence[Job]) -> int:
    return sum(math.prod(job.shape) for job in jobs)
