"""The geometry of the report's plots, whose vertical axis is logarithmic."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

_WIDTH, _HEIGHT, _LEFT, _MARGIN = 900, 260, 56, 14
_SMALLEST = 1e-12


@dataclass(frozen=True)
class TokenPoint:
    text: str
    value: float
    is_first: bool  # of its passage


class Plot:
    """Places `count` points from left to right, on an axis of whole decades that holds all `values`."""

    width, height, left = _WIDTH, _HEIGHT, _LEFT

    def __init__(self, count: int, values: Sequence[float]) -> None:
        exponents = [math.log10(max(value, _SMALLEST)) for value in values] or [0]
        self._count = count
        self._low = math.floor(min(exponents))
        self._high = max(math.ceil(max(exponents)), self._low + 1)

    def x(self, number: float) -> float:
        return round(_LEFT + (_WIDTH - _LEFT - _MARGIN) * (number + 0.5) / self._count, 1)

    def y(self, value: float | None) -> float:
        """None, for a value that is not finite, lies at the top."""
        exponent = self._high if value is None else math.log10(max(value, _SMALLEST))
        return round(_MARGIN + (_HEIGHT - 2 * _MARGIN) * (self._high - exponent) / (self._high - self._low), 1)

    def line(self, values: Sequence[float | None]) -> str:
        return " ".join(f"{self.x(number)},{self.y(value)}" for number, value in enumerate(values))

    def decades(self) -> list[float]:
        return [10.0**exponent for exponent in range(self._low, self._high + 1)]
