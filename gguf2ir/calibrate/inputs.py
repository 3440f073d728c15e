"""What one matrix is multiplied with, over all of the calibration text. Runs in the child process."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial

import numpy as np

from gguf2ir.calibrate.network import SharedInput
from gguf2ir.calibrate.stream import Stream

_BATCH_TOKENS = 1024
# A few tokens, such as the first, have activations thousands of times the usual, and would count for everything.
# No token counts for more than this many usual ones.
_LOUDEST = 4
_NARROW = 8192  # columns, up to which one more square matrix is cheap

Read = Callable[[int], np.ndarray]  # from a window to [tokens, columns]


class Inputs:
    """The activations X, [tokens, columns], of one matrix at a site that `stream` has reached."""

    def __init__(self, stream: Stream, site: SharedInput, matrix: int) -> None:
        self._stream, self._site = stream, site
        self._read: Read = partial(stream.rows, site, matrix)
        self._volumes = _volumes(map(self._read, stream.windows))
        for residual in site.residuals.values():  # What is added to a loud residual is lost in the next norm.
            quieter = _volumes(stream.tokens(residual, window) for window in stream.windows)
            self._volumes = list(map(np.minimum, self._volumes, quieter))
        self.tokens = sum(map(len, self._volumes))
        self._drift: np.ndarray | None = None

    def batches(self) -> Iterator[np.ndarray]:
        return self._batches(self._read)

    def mean_squares(self) -> np.ndarray:
        return np.sum([np.einsum("ij,ij->j", x, x) for x in self.batches()], 0) / max(self.tokens, 1)

    def shortfall(self, original: Stream, weight: str, rows: np.ndarray, values: np.ndarray) -> np.ndarray:
        """YᵀX / tokens, where Y is what the weight's `rows` give in the `original` model, less what they give here.

        Where the product is added to the residual stream, Y includes how far that has drifted.
        """
        drifts = self._batches(lambda window: original.rows(self._site, 0, window) - self._read(window))
        residual = self._site.residuals.get(weight)
        if residual is None and values.shape[1] <= _NARROW:  # One product then serves all weights of the site.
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
            yield np.concatenate([read(window) * self._volumes[window] for window in windows[start : start + step]])


def _volumes(windows: Iterable[np.ndarray]) -> list[np.ndarray]:
    """For each window, [tokens, 1]: the factors that turn its loudest tokens down."""
    energies = [np.vecdot(window, window)[:, None] for window in windows]
    sounding = np.concatenate([energy[energy > 0] for energy in energies])
    limit = _LOUDEST * np.median(sounding) if len(sounding) else np.float32(1)
    return [np.sqrt(limit / np.maximum(energy, limit)) for energy in energies]
