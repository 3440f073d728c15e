"""The ways in which a control run is made as inexact as an export, or as the device that runs it."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

F32_BITS, F16_BITS, BF16_BITS = 24, 11, 8  # that are significant


@dataclass(frozen=True)
class Rounding:
    bits: int
    group: int  # how many numbers share a scale; 0 for a whole row

    def apply(self, rows: np.ndarray) -> np.ndarray:
        """In place, to the nearest of the symmetric codes. No quantizer worth using does worse."""
        fits = self.group and not rows.shape[1] % self.group
        groups = rows.reshape(-1, self.group) if fits else rows
        steps = np.abs(groups).max(1, keepdims=True) / np.float32(2 ** (self.bits - 1) - 0.5)
        steps[steps == 0] = 1
        np.rint(np.divide(groups, steps, out=groups), out=groups)
        groups *= steps
        return rows


# Added to the name of a weight whose substitute for lookups is not that for products.
LOOKED_UP = " as a table"


class Substitute(Protocol):
    """Other values for a weight, with its adapters already in them."""

    def overwrite(self, first: int, rows: np.ndarray) -> None:
        """`rows` are those from number `first` on, counted through all matrices of a stack."""


@dataclass(frozen=True)
class Arithmetic:
    """What a device does to the activations."""

    float_bits: int = F32_BITS  # of every node's result
    cache: Rounding | None = None  # of keys and values
    inputs: Rounding | None = None  # of what is multiplied with one of the `integer_weights`
    integer_weights: frozenset[str] = frozenset()
    least_tokens: int = 0  # With fewer at a time, the device leaves those inputs alone.


EXACT = Arithmetic()


def shorten(values: np.ndarray, bits: int) -> None:
    """Round f32 numbers in place to this many significant bits. Their range stays that of f32."""
    words, step = values.view(np.uint32), 1 << F32_BITS - bits
    words += np.uint32(step // 2)
    words &= np.uint32(2**32 - step)
