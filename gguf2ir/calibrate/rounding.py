"""Round one matrix: a search for each group's scale, and error feedback (GPTQ) from column to column."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np
import scipy

from gguf2ir.system.resources import usable_cores
from gguf2ir.weights import Layout, Quantized, reciprocal, storable

_STEP_WEIGHTS = 1 << 16  # so that the arrays of one step stay in a core's cache
_WIDE_GROUP = 128
_BLOCK, _RUN = 128, 16  # columns whose errors are passed on in one matrix product, at two levels
_REFINED_COLUMNS = 4096  # Beyond this, refining takes longer than all the rest.
_REFINEMENTS = 2
_LEAST_DAMPING = 1e-5  # of the largest mean square: f32 could not factor the matrix with much less


@dataclass(frozen=True)
class Grid:
    """The values that weights can take: `scale * level`, where a level is a code less the zero point."""

    layout: Layout
    scales: np.ndarray  # [rows, groups]
    zero_points: np.ndarray  # [rows, groups], all zero in a symmetric layout

    def bounds(self) -> tuple[np.ndarray, np.ndarray]:
        """The least and the greatest level of each group."""
        low, high = self.layout.code_range
        return low - self.zero_points, high - self.zero_points

    def nearest(self, values: np.ndarray) -> np.ndarray:
        """The level for each of `values`, [rows, columns]."""
        levels = values.reshape(*self.scales.shape, -1) * reciprocal(self.scales)[..., None]
        low, high = self.bounds()
        return np.rint(levels, out=levels).clip(low[..., None], high[..., None], out=levels).reshape(values.shape)

    def quantized(self, levels: np.ndarray) -> Quantized:
        if self.layout.symmetric:
            return Quantized(levels.astype(np.int8, order="C"), self.scales)
        codes = levels + self.zero_points.repeat(self.layout.group, 1)
        return Quantized(codes.astype(np.uint8, order="C"), self.scales, self.zero_points.astype(np.uint8))


def round_nearest(values: np.ndarray, importance: np.ndarray, layout: Layout, thorough: bool = True) -> Quantized:
    grid = fit_grid(values, importance, layout, thorough)
    return grid.quantized(grid.nearest(values))


def fit_grid(values: np.ndarray, importance: np.ndarray, layout: Layout, thorough: bool) -> Grid:
    """For finite f32 `values`, [rows, columns], and the positive importance of each column."""
    importance = importance.reshape(-1, layout.group)
    importance = (importance / importance.max(1, keepdims=True)).astype(np.float32)
    step = max(1, _STEP_WEIGHTS // values.shape[1])

    def fit(start: int) -> tuple[np.ndarray, np.ndarray]:
        return _fit(values[start : start + step].reshape(-1, *importance.shape), importance, layout, thorough)

    with ThreadPoolExecutor(usable_cores()) as pool:
        scales, zero_points = map(np.concatenate, zip(*pool.map(fit, range(0, len(values), step)), strict=True))
    return Grid(layout, storable(scales, layout), zero_points)


def _fit(groups: np.ndarray, importance: np.ndarray, layout: Layout, thorough: bool) -> tuple[np.ndarray, np.ndarray]:
    """Try each candidate's levels with their least-squares scale, and keep the best."""
    low, high = layout.code_range
    least, most = np.minimum(groups.min(2), 0), np.maximum(groups.max(2), 0)
    spanning = np.where(most > -least, most, least) / low if layout.symmetric else most / high - least / high
    inverse = reciprocal(spanning)
    weights = groups * inverse[..., None]  # in steps of the grid that just spans the group, so no square overflows
    weighted, levels = weights * importance, np.empty_like(weights)
    best_gain, best_factor, best_zero = np.zeros((3, *spanning.shape), np.float32)
    for stretch, zero in _candidates(layout, thorough, centre=least * inverse + high / 2):
        np.rint(np.multiply(weights, stretch, out=levels), out=levels)
        if zero is None:
            levels.clip(low, high, out=levels)
        else:
            levels.clip(-zero[..., None], high - zero[..., None], out=levels)
        overlap = np.vecdot(levels, weighted)
        factor = overlap * reciprocal(np.vecdot(np.square(levels, out=levels), importance))
        better = overlap * factor > best_gain  # the error is the group's own weighted square less this gain
        np.copyto(best_gain, overlap * factor, where=better)
        np.copyto(best_factor, factor, where=better)
        np.copyto(best_zero, 0 if zero is None else zero, where=better)
    return spanning * best_factor, best_zero


def _candidates(layout: Layout, thorough: bool, centre: np.ndarray) -> Iterator[tuple[float, np.ndarray | None]]:
    """How much finer than the spanning grid to try, and with which zero points.

    A stretch of 1 is plain rounding. It is also the grid of the Q4_0 block that holds the group's largest weight.
    """
    if layout.bits == 8:
        stretches = [1 + step / 128 for step in range(-8, 3)]
    else:  # A wide group's largest weight is further out, and more is gained by clipping it.
        stretches = [2 ** (step / 15) for step in range(-4, 9 if layout.group <= _WIDE_GROUP else 22)]
    if not thorough:
        stretches = stretches[2:-1:2]
    high = layout.code_range[1]
    if not layout.symmetric:
        for stretch in stretches:
            below = np.floor(high / 2 - centre * stretch)
            yield from ((stretch, zero.clip(0, high)) for zero in (below, below + 1))
        return
    yield from ((stretch, None) for stretch in stretches)
    if layout.bits == 4 and thorough:  # with the largest weight on the shorter side of zero
        yield from ((-stretch, None) for stretch in stretches[:6])


class Feedback:
    """Rounds matrices that multiply the same activations X, so as to change their product with X the least.

    With XᵀX / tokens + damping = UᵀU, and U upper triangular, a row's error e costs |U e|². The last term of that
    depends on the last column alone, the one before on the last two, and so on: each is made small in turn.
    """

    def __init__(self, batches: Iterable[np.ndarray], tokens: int, importance: np.ndarray, span: int) -> None:
        """`batches` are the rows of X, and `importance` is at least the mean square of each column.

        More columns than `span` are dealt into parts, and errors stay within their part.
        """
        ranking, count = np.argsort(importance, kind="stable"), -(-len(importance) // span)
        self._parts = [ranking[first::count] for first in range(count)]  # The most important are rounded first.
        # These matrices can take gigabytes, so they are summed and factored in place.
        sums = [np.zeros((len(part),) * 2, np.float32, order="F") for part in self._parts]
        for batch in batches:
            for part, products in zip(self._parts, sums, strict=True):
                scipy.linalg.blas.ssyrk(1 / tokens, batch.take(part, 1).T, 1, products, lower=True, overwrite_c=True)
        # Few tokens for many columns show correlations that are only chance. Damping outweighs them.
        scarcity = len(self._parts[0]) / tokens
        damping = max((scarcity + scarcity**0.5 / 2) * np.median(importance), _LEAST_DAMPING * importance.max())
        self._factors = []
        self._costs = np.empty_like(importance)  # of an error in a column, once the later ones have made up for it
        for part, products in zip(self._parts, sums, strict=True):
            np.fill_diagonal(products, importance[part] + damping)
            self._factors.append(scipy.linalg.cholesky(products, lower=True, overwrite_a=True, check_finite=False).T)
            self._costs[part] = self._factors[-1].diagonal() ** 2

    def correction(self, shortfall: np.ndarray) -> np.ndarray:
        """What to add to some rows so that their products grow by Y, given YᵀX / tokens, [rows, columns]."""
        if len(self._parts) > 1:  # Each part would supply all of what they have in common.
            return np.zeros_like(shortfall)
        ordered = shortfall.take(self._parts[0], 1).T
        solved = scipy.linalg.cho_solve((self._factors[0].T, True), ordered, overwrite_b=True, check_finite=False)
        return solved.T.take(np.argsort(self._parts[0]), 1)

    def round(self, values: np.ndarray, layout: Layout, thorough: bool) -> Quantized:
        grid = fit_grid(values, self._costs, layout, thorough)
        columns, levels = _transposed(values), np.empty(values.shape[::-1], np.int16)
        for part, factor in zip(self._parts, self._factors, strict=True):
            levels[part] = _round_in_turn(columns[part], factor, _ColumnGrid(grid, part))
        if thorough and layout.bits == 4 and len(self._parts) == 1 and len(columns) <= _REFINED_COLUMNS:
            grid = self._refine(columns, levels, grid)
        return grid.quantized(_transposed(levels))

    def _refine(self, columns: np.ndarray, levels: np.ndarray, grid: Grid) -> Grid:
        """Feedback settles each column for good. Here levels and scales are chosen again, with all others known."""
        factor = self._factors[0].take(np.argsort(self._parts[0]), 1)
        products = factor.T @ factor
        errors = columns - levels * grid.scales.T.repeat(grid.layout.group, 0)
        for _ in range(_REFINEMENTS):
            grid = replace(grid, scales=_descend(products, errors, levels, grid))
        return grid


class _ColumnGrid:
    """A grid for values that are held as [columns, rows]."""

    def __init__(self, grid: Grid, columns: np.ndarray) -> None:
        self._groups = (columns // grid.layout.group).tolist()
        arrays = grid.scales, reciprocal(grid.scales), *grid.bounds()
        self._by_group = list(zip(*(array.T.copy() for array in arrays), strict=True))

    def snap(self, column: int, wanted: np.ndarray) -> np.ndarray:
        """Turns `wanted` into the nearest levels, and returns their values."""
        scales, inverses, lows, highs = self._by_group[self._groups[column]]
        wanted *= inverses
        np.minimum(np.maximum(np.rint(wanted, out=wanted), lows, out=wanted), highs, out=wanted)
        return wanted * scales


def _round_in_turn(errors: np.ndarray, factor: np.ndarray, grid: _ColumnGrid) -> np.ndarray:
    """The levels, [columns, rows]. Each row of `errors` holds a column's values, until that is rounded."""
    levels = np.empty(errors.shape, np.int16)
    for end in range(len(errors), 0, -_BLOCK):
        first = max(end - _BLOCK, 0)
        shares = factor[first:end, first:] / factor.diagonal()[first:end, None]
        block, owed = errors[first:end], shares[:, end - first :] @ errors[end:]
        for stop in range(len(block), 0, -_RUN):
            start = max(stop - _RUN, 0)
            owed[start:stop] += shares[start:stop, stop : len(block)] @ block[stop:]
            for column in reversed(range(start, stop)):
                owed[column] += shares[column, column:stop] @ block[column:stop]
                block[column] -= grid.snap(first + column, owed[column])
        levels[first:end] = owed
    return levels


def _descend(products: np.ndarray, errors: np.ndarray, levels: np.ndarray, grid: Grid) -> np.ndarray:
    """One pass of coordinate descent, which updates `errors` and `levels`, [columns, rows]. Returns the new scales."""
    size, scales, snap = grid.layout.group, grid.scales.T.copy(), _ColumnGrid(grid, np.arange(len(errors))).snap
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
