"""The activations that reach one matrix, each token weighted by how much it is to count. Runs in the child process."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial

import numpy as np

from gguf2ir.calibrate.network import SharedInput, Stream
from gguf2ir.calibrate.workers import in_parallel

# A few tokens, such as the first, have activations thousands of times the usual, and would count for everything.
# No token counts for more than this many usual ones.
_MOST_ENERGY = 4
# Most attention goes to the first token (the attention sink), so an error in its key or value reaches all others.
_SINK_TOKENS = 64  # how many tokens it counts for
_BATCH_TOKENS = 2048

Read = Callable[[int], np.ndarray]  # from a window to [tokens, columns]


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

    def mean_squares(self) -> np.ndarray:
        def sums(window: int) -> np.ndarray:
            x = self._read(window) * self._factors[window]
            return np.einsum("ij,ij->j", x, x)

        return np.sum(list(in_parallel(sums, self._stream.windows)), 0) / max(self.tokens, 1)

    def batches(self, read: Read | None = None) -> Iterator[np.ndarray]:
        """Of X, or of something else with the same tokens."""
        windows = self._stream.windows
        step = max(1, _BATCH_TOKENS * len(windows) // max(self.tokens, 1))
        return (self.whole(read, windows[start : start + step]) for start in windows[::step])

    def whole(self, read: Read | None = None, windows: range | None = None) -> np.ndarray:
        read, windows = read or self._read, windows or self._stream.windows
        ends = np.cumsum([len(self._factors[window]) for window in windows])
        result = np.empty((ends[-1], read(windows[0]).shape[1]), np.float32)

        def fill(task: tuple[int, np.ndarray]) -> None:
            np.multiply(read(task[0]), self._factors[task[0]], out=task[1])

        list(in_parallel(fill, zip(windows, np.split(result, ends[:-1]), strict=True)))
        return result

    def drift(self, original: Stream) -> Read:
        """What X lacks of the activations in the `original` model."""
        return lambda window: original.rows(self._shared, 0, window) - self._read(window)

    def residual_drift(self, original: Stream, weight: str) -> Read | None:
        """The same for the residual stream, if the weight's product is added to that."""
        if (residual := self._shared.residuals.get(weight)) is None:
            return None
        return lambda window: original.tokens(residual, window) - self._stream.tokens(residual, window)


def _factors(windows: Iterable[np.ndarray]) -> list[np.ndarray]:
    """For each window, [tokens, 1]: the factors that scale its outlier tokens down."""
    energies = [np.vecdot(window, window)[:, None] for window in windows]
    nonzero = np.concatenate([energy[energy > 0] for energy in energies])
    limit = _MOST_ENERGY * np.median(nonzero) if len(nonzero) else np.float32(1)
    return [np.sqrt(limit / np.maximum(energy, limit)) for energy in energies]
