"""Round one matrix: a search for each group's scale."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from gguf2ir.weights import Layout, Quantized, reciprocal, storable

_STEP_WEIGHTS = 1 << 16  # so that the arrays of one step stay in a core's cache
_WIDE_GROUP = 128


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

    scales, zero_points = map(np.concatenate, zip(*map(fit, range(0, len(values), step)), strict=True))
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
