"""Round one matrix: a search for each group's scale, and error feedback (GPTQ) from column to column."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import scipy

from gguf2ir.system.resources import usable_cores
from gguf2ir.weights import Layout, Quantized, reciprocal, storable

_STEP_WEIGHTS = 1 << 16  # so that the arrays of one step stay in a core's cache
_WIDE_GROUP = 128

_BLOCK = 64  # columns whose errors are passed on in one matrix product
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


def fit_grid(values: np.ndarray, importance: np.ndarray, layout: Layout) -> Grid:
    """For finite f32 `values`, [rows, columns], and the positive importance of each column."""
    importance = importance.reshape(-1, layout.group)
    importance = (importance / importance.max(1, keepdims=True)).astype(np.float32)
    step = max(1, _STEP_WEIGHTS // values.shape[1])

    def fit(start: int) -> tuple[np.ndarray, np.ndarray]:
        return _fit(values[start : start + step].reshape(-1, *importance.shape), importance, layout)

    with ThreadPoolExecutor(usable_cores()) as pool:
        scales, zero_points = map(np.concatenate, zip(*pool.map(fit, range(0, len(values), step)), strict=True))
    return Grid(layout, storable(scales, layout), zero_points)


def _fit(groups: np.ndarray, importance: np.ndarray, layout: Layout) -> tuple[np.ndarray, np.ndarray]:
    """Try each candidate's levels with their least-squares scale, and keep the best."""
    low, high = layout.code_range
    least, most = np.minimum(groups.min(2), 0), np.maximum(groups.max(2), 0)
    spanning = np.where(most > -least, most, least) / low if layout.symmetric else most / high - least / high
    inverse = reciprocal(spanning)
    weights = groups * inverse[..., None]  # in steps of the grid that just spans the group, so no square overflows
    weighted, levels = weights * importance, np.empty_like(weights)
    best_gain, best_factor, best_zero = np.zeros((3, *spanning.shape), np.float32)
    for stretch, zero in _candidates(layout, centre=least * inverse + high / 2):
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


def _candidates(layout: Layout, centre: np.ndarray) -> Iterator[tuple[float, np.ndarray | None]]:
    """How much finer than the spanning grid to try, and with which zero points.

    A stretch of 1 is plain rounding. It is also the grid of the Q4_0 block that holds the group's largest weight.
    """
    if layout.bits == 8:
        stretches = [1 + step / 128 for step in range(-8, 3)]
    else:  # A wide group's largest weight is further out, and more is gained by clipping it.
        stretches = [2 ** (step / 15) for step in range(-4, 9 if layout.group <= _WIDE_GROUP else 22)]
    high = layout.code_range[1]
    if not layout.symmetric:
        for stretch in stretches:
            below = np.floor(high / 2 - centre * stretch)
            yield from ((stretch, zero.clip(0, high)) for zero in (below, below + 1))
        return
    yield from ((stretch, None) for stretch in stretches)
    if layout.bits == 4:  # with the largest weight on the shorter side of zero
        yield from ((-stretch, None) for stretch in stretches[:6])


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
