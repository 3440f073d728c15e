"""The forms in which a matrix can be stored in the IR."""

from dataclasses import dataclass
from enum import StrEnum

ELEMENT_BITS = {"f32": 32, "f16": 16, "bf16": 16, "i8": 8, "u8": 8, "i4": 4, "u4": 4, "f4e2m1": 4}


class Shift(StrEnum):
    """How a group's weights are moved off zero."""

    none = "none"  # scale * code
    zero_point = "integer zero points"  # scale * (code - zero point)
    float_zero_point = "float zero points"  # the same; exact, but slower
    offsets = "offsets"  # scale * code, and a second, small MatMul adds each group's offset


@dataclass(frozen=True)
class Part:
    """One constant of a stored matrix, with `width` elements for each row."""

    name: str
    element: str
    width: int

    def size(self, rows: int) -> int:
        return (rows * self.width * ELEMENT_BITS[self.element] + 7) // 8


@dataclass(frozen=True)
class Layout:
    element: str  # OpenVINO's name for the type of the codes, or of the plain floats
    group: int = 0  # how many weights share a scale; 0 for plain floats
    shift: Shift = Shift.none
    scale_element: str = "f16"

    @property
    def bits(self) -> int:
        return ELEMENT_BITS[self.element]

    @property
    def symmetric(self) -> bool:
        return self.shift is Shift.none

    @property
    def code_range(self) -> tuple[int, int]:
        """The least and the greatest integer code."""
        low = -(1 << self.bits - 1) if self.element.startswith("i") else 0
        return low, low + (1 << self.bits) - 1

    def widened(self) -> "Layout":
        """This layout with f32 in the place of f16."""
        return Layout(self.element, self.group, self.shift, "f32") if self.group else Layout("f32")

    def parts(self, columns: int) -> list[Part]:
        parts = [Part("codes", self.element, columns)]
        if self.group:
            parts.append(Part("scales", self.scale_element, columns // self.group))
        if self.shift is not Shift.none:
            element = self.element if self.shift is Shift.zero_point else self.scale_element
            parts.append(Part("shifts", element, columns // self.group))
        return parts

    def describe(self, columns: int) -> str:
        words = [self.element]
        if self.group:
            words.append("one scale a row" if self.group == columns else f"groups of {self.group}")
            words += [] if self.symmetric else [self.shift.value]
            words += [] if self.scale_element == "f16" else ["f32 scales"]
        return ", ".join(words)
