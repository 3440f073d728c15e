"""Round f32 rows to integer codes, without data."""

from dataclasses import dataclass

import numpy as np

from gguf2ir.weights.bits import HALF_MAX, HALF_STEP, from_half, to_half
from gguf2ir.weights.layout import Layout


@dataclass(frozen=True)
class Quantized:
    """`weight = scale * (code - zero point)`, with a scale and a zero point for each group of a row."""

    codes: np.ndarray  # [rows, columns], one byte each: int8 if symmetric, else uint8
    scales: np.ndarray  # [rows, groups], floats of either sign
    zero_points: np.ndarray | None = None  # [rows, groups], uint8

    def values(self) -> np.ndarray:
        groups = self.codes.reshape(*self.scales.shape, -1).astype(np.float32)
        if self.zero_points is not None:
            groups -= self.zero_points[..., None]
        groups *= self.scales[..., None]
        return groups.reshape(self.codes.shape)


def quantize(values: np.ndarray, layout: Layout) -> Quantized:
    """Codes for finite f32 `values` [rows, columns]. It is fastest on about 250,000 weights at a time."""
    groups = values.reshape(-1, layout.group)
    zero_points = None
    if layout.symmetric:
        codes, scales = _symmetric(groups, layout)
    else:
        codes, scales, zero_points = _asymmetric(groups, layout)
        zero_points = zero_points.astype(np.uint8).reshape(len(values), -1)
    return Quantized(codes.reshape(values.shape), scales.reshape(len(values), -1), zero_points)


def storable(scales: np.ndarray, layout: Layout) -> np.ndarray:
    """The f32 scales as the layout will hold them, so that codes can be chosen against these.

    Scales too large for f16 come back unchanged; the writer then stores the matrix with f32 scales.
    """
    magnitudes = np.abs(scales)
    if layout.scale_element != "f16" or magnitudes.max() > HALF_MAX:
        return scales
    # f16's smallest numbers lie far apart. Rounding one of them down would clip the group's largest weights.
    coarse = magnitudes < 256 * HALF_STEP
    if coarse.any():
        scales = scales.copy()
        scales[coarse] = np.copysign(np.ceil(magnitudes[coarse] / HALF_STEP) * HALF_STEP, scales[coarse])
    return from_half(to_half(scales))


def reciprocal(scales: np.ndarray) -> np.ndarray:
    """Zero for a scale of zero, so that its group's codes are too."""
    return np.divide(1, scales, out=np.zeros_like(scales), where=np.abs(scales) >= np.finfo(np.float32).tiny)


def _extremes(groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    if groups.shape[1] > 128:
        return groups.min(1), groups.max(1)
    across = groups.T.copy()  # NumPy reduces a short last axis slowly
    return across.min(0), across.max(0)


def _symmetric(groups: np.ndarray, layout: Layout) -> tuple[np.ndarray, np.ndarray]:
    low, high = layout.code_range
    least, most = _extremes(groups)
    # With so few codes as int4 has, the scale's sign gives the largest weight the code -8, which has no opposite.
    scales = np.where(most > -least, most, least) / low if layout.bits == 4 else np.maximum(most, -least) / high
    scales = storable(scales, layout)
    codes = groups * reciprocal(scales)[:, None]
    np.rint(codes, out=codes)
    return codes.clip(low, high, out=codes).astype(np.int8), scales


def _asymmetric(groups: np.ndarray, layout: Layout) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    top = layout.code_range[1]
    across = groups.T.copy()
    least, most = np.minimum(across.min(0), 0), np.maximum(across.max(0), 0)
    scales = most / top - least / top
    if layout.bits == 4:
        scales, zero_points = _refit(across, scales, least, top)
        scales = storable(scales, layout)
    else:
        scales = storable(scales, layout)
        zero_points = np.rint(-least * reciprocal(scales)).clip(0, top)
    codes = across * reciprocal(scales)
    np.rint(codes, out=codes)
    codes += zero_points
    return codes.clip(0, top, out=codes).astype(np.uint8).T.copy(), scales, zero_points


def _refit(across: np.ndarray, steps: np.ndarray, least: np.ndarray, top: int) -> tuple[np.ndarray, np.ndarray]:
    """The best of a few grids for each column, each with an integer zero point and its least-squares scale."""
    inverse = reciprocal(steps)
    weights = across * inverse  # in steps of the grid that spans the group, so that no square can overflow
    centre = least * inverse + top / 2
    best_gain = np.full_like(steps, -1)
    best_factor, best_zero = np.ones_like(steps), np.zeros_like(steps)
    codes = np.empty_like(weights)
    for stretch in (1.0, 0.95, 1.04, 1.08):
        zero = np.rint(top / 2 - centre * stretch).clip(0, top)
        np.rint(np.multiply(weights, stretch, out=codes), out=codes)
        np.minimum(np.maximum(codes, -zero, out=codes), top - zero, out=codes)
        overlap = np.einsum("ij,ij->j", codes, weights)
        factor = overlap / np.maximum(np.einsum("ij,ij->j", codes, codes), 1)
        gain = overlap * factor  # the squared error is the group's squared length less this
        better = gain > best_gain
        best_gain = np.maximum(gain, best_gain)
        best_factor, best_zero = np.where(better, factor, best_factor), np.where(better, zero, best_zero)
    return steps * best_factor, best_zero
