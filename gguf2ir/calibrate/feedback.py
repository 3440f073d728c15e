"""Error feedback (GPTQ): columns are rounded one by one, and those still to come make up for the error so far."""

from collections.abc import Iterable

import numpy as np
import scipy.linalg

from gguf2ir.calibrate.grid import Grid, fit_grid
from gguf2ir.weights import Layout, Quantized, reciprocal

_BLOCK = 64  # columns whose errors are passed on in one matrix product
_LEAST_DAMPING = 1e-5  # of the largest mean square: f32 could not factor the matrix with much less


class Feedback:
    """Rounds matrices that multiply the same activations X, so as to change their product with X the least.

    With XᵀX / tokens + damping = UᵀU, and U upper triangular, a row's error e costs |U e|². The last term of that
    depends on the last column alone, the one before on the last two, and so on: each is made small in turn.
    """

    def __init__(self, batches: Iterable[np.ndarray], tokens: int, importance: np.ndarray) -> None:
        """`batches` are the rows of X, and `importance` is at least the mean square of each column."""
        self._order = np.argsort(importance, kind="stable")  # The most important are rounded first.
        self._places = np.argsort(self._order)
        # This matrix can take gigabytes, so it is summed and factored in place.
        products = np.zeros((len(importance),) * 2, np.float32, order="F")
        for batch in batches:
            ordered = batch.take(self._order, 1)
            products = scipy.linalg.blas.ssyrk(1 / tokens, ordered.T, 1, products, lower=True, overwrite_c=True)
        # Few tokens for many columns show correlations that are only chance. Damping outweighs them.
        scarcity = len(importance) / tokens
        damping = max((scarcity + scarcity**0.5 / 2) * np.median(importance), _LEAST_DAMPING * importance.max())
        np.fill_diagonal(products, importance[self._order] + damping)
        self._factor = scipy.linalg.cholesky(products, lower=True, overwrite_a=True, check_finite=False).T

    def correction(self, shortfall: np.ndarray) -> np.ndarray:
        """What to add to some rows so that their products grow by Y, given YᵀX / tokens, [rows, columns]."""
        ordered = shortfall.take(self._order, 1).T
        solved = scipy.linalg.cho_solve((self._factor.T, True), ordered, overwrite_b=True, check_finite=False)
        return solved.T.take(self._places, 1)

    def round(self, values: np.ndarray, layout: Layout) -> Quantized:
        # What an error in a column still costs once the later columns have made up for it.
        grid = fit_grid(values, self._factor.diagonal()[self._places] ** 2, layout)
        return grid.quantized(self._levels(values, grid)[self._places].T)

    def _levels(self, values: np.ndarray, grid: Grid) -> np.ndarray:
        """[columns, rows], with the columns in the factor's order."""
        factor, groups = self._factor, (self._order // grid.layout.group).tolist()
        scales, inverses, lows, highs = (x.T.copy() for x in (grid.scales, reciprocal(grid.scales), *grid.bounds()))
        errors = values.T[self._order]  # a column's values, until it is rounded
        levels = np.empty(errors.shape, np.int16)
        for stop in range(len(errors), 0, -_BLOCK):
            start = max(stop - _BLOCK, 0)
            owed = factor[start:stop, stop:] @ errors[stop:]
            for column in reversed(range(start, stop)):
                group, level = groups[column], owed[column - start]
                level += factor[column, column + 1 : stop] @ errors[column + 1 : stop]
                level /= factor[column, column]
                level += errors[column]
                level *= inverses[group]
                np.minimum(np.maximum(np.rint(level, out=level), lows[group], out=level), highs[group], out=level)
                levels[column] = level
                errors[column] -= level * scales[group]
        return levels
