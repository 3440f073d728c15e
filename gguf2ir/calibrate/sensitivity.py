"""How much a model's output suffers when one group of its matrices is rounded. Runs in the child process."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import scipy

from gguf2ir.calibrate.importance import matrix_count, pieces, sources
from gguf2ir.calibrate.network import Network, Stream
from gguf2ir.calibrate.walk import ChangedWeights
from gguf2ir.progress import Progress
from gguf2ir.source import GgufModel
from gguf2ir.weights import Job, quantize


def losses(
    network: Network, model: GgufModel, groups: Mapping[str, Sequence[Job]], generates: bool
) -> Iterator[tuple[str, float] | Progress]:
    """The KL divergence of the logits, or else the squared error of the output. Rounding is to the nearest code."""
    expected = _outputs(network, model, ())
    for done, (name, jobs) in enumerate(groups.items()):
        yield Progress("Measuring sensitivity", done, len(groups))
        pairs = zip(expected, _outputs(network, model, jobs), strict=True)
        yield name, float(np.mean([_divergence(a, b) if generates else np.mean((a - b) ** 2) for a, b in pairs]))


def _outputs(network: Network, model: GgufModel, jobs: Sequence[Job]) -> list[np.ndarray]:
    first_uses, stops = network.first_uses(), defaultdict(list)
    for job in jobs:
        if all(source.tensor in first_uses for source in sources(job)):
            stops[min(first_uses[source.tensor] for source in sources(job))].append(job)
    stream = Stream(network)
    for position in sorted(stops):
        stream.advance(position)
        changed = ChangedWeights(stream, model, stops[position])
        for job in stops[position]:
            for start, stop in (piece for matrix in range(matrix_count(job)) for piece in pieces(job, matrix)):
                values = job.read(model).values(start, stop)
                changed.follow(job, start, quantize(values, job.layout))
        changed.finish()
    stream.advance(len(network.nodes))
    return [stream.tokens(network.nodes[-1], window) for window in stream.windows]


def _divergence(expected: np.ndarray, found: np.ndarray) -> float:
    expected, found = scipy.special.log_softmax(expected, 1), scipy.special.log_softmax(found, 1)
    return np.vecdot(np.exp(expected), expected - found).mean()
