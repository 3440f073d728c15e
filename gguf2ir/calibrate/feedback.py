"""Error feedback (GPTQ): round a matrix's columns in turn, so that each makes up for the errors of those before.

With XᵀX / tokens + damping = UᵀU for the activations X, and U upper triangular, a row's error e costs |U e|². The last
term of that depends on the last column alone, the one before on the last two, and so on: each is made small in turn.
Values are held as [columns, rows], with the most important column last.
"""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial

import numpy as np
import scipy.linalg  # now, so that a limit on BLAS's threads finds its library

from gguf2ir.calibrate.rounding import Grid, fit_grid
from gguf2ir.calibrate.workers import for_each_tile, product
from gguf2ir.weights import Layout, Quantized, reciprocal, storable

RANK = 256
_BLOCK = 128  # columns whose errors are passed on in one matrix product
_PANEL = 512  # columns that are factored at a time
_COUPLING = 0.01  # Columns are rounded at once if that adds no more than this share to their cost.
_REFINED_COLUMNS = 4096  # Beyond this, refining takes longer than all the rest.
_REFINEMENTS = 2
_LEAST_DAMPING = 1e-5  # of the largest mean square: f32 could not factor the matrix with much less


class LowRankFeedback:
    """Knows only the strongest directions of X, as XᵀX / tokens ≈ BBᵀ + a diagonal. Few tokens show no more than that.

    All earlier errors then act through Bᵀe, so a weight's time does not grow with the matrix's width.
    """

    def __init__(self, x: np.ndarray, importance: np.ndarray) -> None:
        """`x` is [tokens, columns], and `importance` is at least the mean square of each column."""
        usual, self._order = np.median(importance), np.argsort(importance, kind="stable")
        samples = x[np.linspace(0, len(x) - 1, min(RANK, *x.shape)).astype(int)] / (importance + usual)
        self._basis = scipy.linalg.qr(product(x, samples.T), mode="economic", check_finite=False)[0] / len(x) ** 0.5
        self._directions = self.summary(x)[self._order]
        unexplained = np.maximum(importance[self._order] - np.vecdot(self._directions, self._directions), 0)
        # Few tokens for many columns show correlations that are only chance. Damping outweighs them.
        damping = max(min(len(importance) / len(x), 2) ** 0.5 * usual, _LEAST_DAMPING * importance.max())
        self._costs = np.empty_like(importance)  # of an error in a column, once the later ones have made up for it
        self._blocks: list[tuple[slice, _Block, np.ndarray]] = []
        remaining = np.eye(len(samples), dtype=np.float32)  # the cost of Bᵀe that the columns so far cannot remove
        for first in range(0, len(importance), _BLOCK):
            own = slice(first, first + _BLOCK)
            weighted = self._directions[own] @ remaining
            factor = _factor(weighted @ self._directions[own].T + np.diag(unexplained[own] + damping))
            reach = _inverse(factor).T @ weighted  # U's rows beyond the block are reach Bᵀ.
            remaining -= reach.T @ reach
            self._blocks.append((own, block := _Block(factor), block.shares(reach)))
            self._costs[self._order[own]] = factor.diagonal() ** 2

    def summary(self, values: np.ndarray) -> np.ndarray:
        """[columns, rank]: all of some [tokens, columns] that this feedback can act on."""
        return product(values.T, self._basis)

    def round(self, values: np.ndarray, layout: Layout, shortfall: np.ndarray | None = None) -> Quantized:
        """`shortfall` is the summary of what is to be added to the products of these rows."""
        grid = fit_grid(values, self._costs, layout, thorough=False)
        columns, levels, snapper = _transposed(values), np.empty(values.shape[::-1], np.int16), _Snapper(grid)
        missing = np.zeros((self._directions.shape[1], len(values)), np.float32)
        if shortfall is not None:
            missing += shortfall.T
        for own, block, shares in reversed(self._blocks):
            places = self._order[own]
            errors = columns[places]
            levels[places] = block.round(errors, shares @ missing, snapper, places)
            missing += self._directions[own].T @ errors
        return grid.quantized(_transposed(levels))


class Feedback:
    """Knows all of XᵀX, which takes several times as long, and repays it where there are many tokens."""

    def __init__(self, batches: Iterable[np.ndarray], tokens: int, importance: np.ndarray, span: int) -> None:
        """`batches` are the rows of X, and `importance` is at least the mean square of each column.

        More columns than `span` are dealt into parts, and errors stay within their part.
        """
        ranking, count = np.argsort(importance, kind="stable"), -(-len(importance) // span)
        self._parts = [ranking[first::count] for first in range(count)]
        # These matrices can take gigabytes, so they are summed and factored in place.
        self._factors = [np.zeros((len(part),) * 2, np.float32) for part in self._parts]
        for batch in batches:
            for part, sums in zip(self._parts, self._factors, strict=True):
                for_each_tile(partial(_add_products, sums, batch.take(part, 1), 1 / tokens), len(part))
        scarcity = len(self._parts[0]) / tokens
        damping = max((scarcity + scarcity**0.5 / 2) * np.median(importance), _LEAST_DAMPING * importance.max())
        self._costs = np.empty_like(importance)
        self._blocks = []
        for part, factor in zip(self._parts, self._factors, strict=True):
            np.fill_diagonal(factor, importance[part] + damping)
            _factor_in_place(factor)
            self._costs[part] = factor.diagonal() ** 2
            spans = (slice(first, first + _BLOCK) for first in range(0, len(part), _BLOCK))
            self._blocks.append([(own, _Block(factor[own, own]), _inverse(factor[own, own])) for own in spans])
        self._products = None
        if count == 1 and len(importance) <= _REFINED_COLUMNS:
            unsorted = self._factors[0].take(np.argsort(ranking), 1)
            self._products = product(unsorted.T, unsorted)

    def correction(self, shortfall: np.ndarray) -> np.ndarray:
        """What to add to some rows so that their products grow by Y, given YᵀX / tokens, [rows, columns]."""
        if len(self._parts) > 1:  # Each part would supply all of what they have in common.
            return np.zeros_like(shortfall)
        [part], [factor], [blocks] = self._parts, self._factors, self._blocks
        solved = shortfall.take(part, 1)
        for own, _, inverse in blocks:
            solved[:, own] = (solved[:, own] - solved[:, : own.start] @ factor[: own.start, own]) @ inverse
        for own, _, inverse in reversed(blocks):
            solved[:, own] = (solved[:, own] - solved[:, own.stop :] @ factor[own, own.stop :].T) @ inverse.T
        return solved.take(np.argsort(part), 1)

    def round(self, values: np.ndarray, layout: Layout) -> Quantized:
        grid = fit_grid(values, self._costs, layout, thorough=True)
        columns, levels, snapper = _transposed(values), np.empty(values.shape[::-1], np.int16), _Snapper(grid)
        for part, factor, blocks in zip(self._parts, self._factors, self._blocks, strict=True):
            errors = columns[part]
            for own, block, _ in reversed(blocks):
                owed = block.shares(factor[own, own.stop :] @ errors[own.stop :])
                levels[part[own]] = block.round(errors[own], owed, snapper, part[own])
        if layout.bits == 4 and self._products is not None:
            # Feedback settles each column for good. Here levels and scales are chosen again, with all others known.
            errors = columns - levels * grid.scales.T.repeat(layout.group, 0)
            for _ in range(_REFINEMENTS):
                grid = replace(grid, scales=_descend(self._products, errors, levels, grid))
        return grid.quantized(_transposed(levels))


class _Snapper:
    """A grid for values that are held as [columns, rows]."""

    def __init__(self, grid: Grid) -> None:
        self._layout, self._scales = grid.layout, grid.scales.T.copy()
        self._inverses = reciprocal(self._scales)
        self._bounds = None if grid.layout.symmetric else [bound.T.copy() for bound in grid.bounds()]

    def snap(self, columns: np.ndarray | int, wanted: np.ndarray) -> np.ndarray:
        """Turns `wanted` into the nearest levels, and returns their values."""
        groups = columns // self._layout.group
        low, high = (bound[groups] for bound in self._bounds) if self._bounds else self._layout.code_range
        wanted *= self._inverses[groups]
        np.minimum(np.maximum(np.rint(wanted, out=wanted), low, out=wanted), high, out=wanted)
        return wanted * self._scales[groups]


class _Block:
    """Some columns, in runs that hardly affect each other's members. A run is rounded in one step."""

    def __init__(self, factor: np.ndarray) -> None:
        """`factor` is their square on the diagonal of U."""
        squares, places, length = np.square(factor, dtype=np.float64), np.arange(len(factor)), _BLOCK
        while True:
            within = places[:, None] // length == places // length
            if length == 1 or squares.sum(where=within) <= (1 + _COUPLING) * squares.trace():
                break
            length //= 2
        self._runs = [slice(first, first + length) for first in reversed(range(0, len(factor), length))]
        self._inverse = _inverse(factor * within)
        self._near = self.shares(factor)

    def shares(self, terms: np.ndarray) -> np.ndarray:
        """From terms of U e to the changes of these columns that cancel them."""
        return self._inverse @ terms

    def round(self, errors: np.ndarray, owed: np.ndarray, snapper: _Snapper, places: np.ndarray) -> np.ndarray:
        """Returns the levels. `errors` holds the values until then, and `owed` the shares of earlier blocks."""
        owed += errors
        for run in self._runs:
            if run.stop < len(errors):
                owed[run] += self._near[run, run.stop :] @ errors[run.stop :]
            errors[run] -= snapper.snap(places[run], owed[run])
        return owed


def _factor(square: np.ndarray) -> np.ndarray:
    return scipy.linalg.cholesky(square, check_finite=False)


def _inverse(factor: np.ndarray) -> np.ndarray:
    return scipy.linalg.lapack.strtri(factor)[0]


def _add_products(sums: np.ndarray, x: np.ndarray, weight: float, rows: slice) -> None:
    """To the upper triangle."""
    sums[rows, rows.start :] += (x[:, rows] * weight).T @ x[:, rows.start :]


def _factor_in_place(square: np.ndarray) -> None:
    """Cholesky's U from the upper triangle, on all cores."""

    def reduced(own: slice, columns: slice) -> np.ndarray:
        return square[own, columns] - square[: own.start, own].T @ square[: own.start, columns]

    def solve(own: slice, inverse: np.ndarray, columns: slice) -> None:
        square[own, columns], square[columns, own] = inverse.T @ reduced(own, columns), 0

    for first in range(0, len(square), _PANEL):
        own = slice(first, first + _PANEL)
        square[own, own] = _factor(reduced(own, own))
        for_each_tile(partial(solve, own, _inverse(square[own, own])), len(square), own.stop)


def _descend(products: np.ndarray, errors: np.ndarray, levels: np.ndarray, grid: Grid) -> np.ndarray:
    """One pass of coordinate descent, which updates `errors` and `levels`, [columns, rows]. Returns the new scales."""
    size, scales, snap = grid.layout.group, grid.scales.T.copy(), _Snapper(grid).snap
    for group, first in enumerate(range(0, len(errors), size)):
        own = slice(first, first + size)
        near, slopes = products[own, own], products[own] @ errors
        values = levels[own] * scales[group]
        changes = np.zeros_like(values)
        for column in range(size):
            wanted = (slopes[column] - near[column, :column] @ changes[:column]) / near[column, column] + values[column]
            changes[column] = snap(first + column, wanted) - values[column]
            levels[first + column] = wanted
        slopes -= near @ changes
        steps = levels[own].astype(np.float32)
        shift = np.vecdot(steps.T, slopes.T) * reciprocal(np.vecdot(steps.T, (near @ steps).T))
        scales[group] = storable(scales[group] + shift, grid.layout)
        errors[own] += values - steps * scales[group]
    return scales.T.copy()


def _transposed(matrix: np.ndarray) -> np.ndarray:
    """A few rows at a time, which is several times faster than NumPy's own copy."""
    result = np.empty(matrix.shape[::-1], matrix.dtype)
    for start in range(0, len(matrix), 32):
        result[:, start : start + 32] = matrix[start : start + 32].T
    return result
