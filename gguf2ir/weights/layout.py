"""The forms in which the IR stores a matrix, and the choice among them by profile, source type, shape and use."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from enum import Enum, StrEnum, auto

from gguf2ir.source.header import TensorInfo
from gguf2ir.weights.blocks import FORMATS, BlockFormat
from gguf2ir.weights.profile import Profile, Role, Rule
from gguf2ir.weights.quirks import Quirk
from gguf2ir.weights.rows import Rows

ELEMENT_BITS = {"f32": 32, "f16": 16, "bf16": 16, "i8": 8, "u8": 8, "i4": 4, "u4": 4, "f4e2m1": 4}

FLOAT_ELEMENTS: dict[str | None, str] = {"F32": "f32", "F16": "f16", "BF16": "bf16"}
# Smaller matrices stay in floating point: they weigh nothing, and are often gates, which rounding hurts most.
MIN_ROWS, MIN_WEIGHTS = 32, 4096
# The NPU pipeline unpacks 4-bit weights 64 at a time.
NPU_INT4_RUN = 64
_ONE_LAYOUT = "the GPU plugin takes one layout for all matrices of an expert"
_INTEGER_ZERO_POINTS = "only the CPU takes the float zero points that an exact copy needs"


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
    stores_f32_scales: bool = False  # even if f16 could hold them; offsets still follow `scale_element`

    @property
    def stored_scale_element(self) -> str:
        return "f32" if self.stores_f32_scales else self.scale_element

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
            parts.append(Part("scales", self.stored_scale_element, columns // self.group))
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


class Use(Enum):
    """How the graph takes a matrix, which limits its layouts."""

    product = auto()  # in a MatMul to whose result more can be added
    table = auto()  # in a Gather, or in the head's MatMul, which the pipelines must find last
    stack = auto()  # [E, out, in], in a MatMul that the plugins find by pattern


@dataclass(frozen=True)
class Choice:
    layout: Layout
    exact: bool  # the source's numbers are carried over, not rounded anew
    fallback: str = ""  # why the layout is not the one that the rule asks for


def choose(profile: Profile, rows: Rows, roles: Collection[Role], use: Use, leader: TensorInfo | None = None) -> Choice:
    """With a `leader`, the matrix takes that tensor's rule, if the rule is for integers."""
    if Role.router in roles or rows.height < MIN_ROWS or rows.count * rows.columns < MIN_WEIGHTS:
        return Choice(Layout(FLOAT_ELEMENTS.get(rows.type_name, "f32")), exact=True)
    rule = profile.rule_for(rows.info.name, rows.info.type_name, roles, rows.main_type)
    if leader is not None:
        shared = profile.rule_for(leader.name, leader.type_name, roles, rows.main_type)
        if shared.format.startswith("int") and _form(shared) != _form(rule):
            return _rounded(shared, rows, profile.device, use, _ONE_LAYOUT)
    if rule.format == "exact":
        layout = _exact_layout(rows, use)
        if layout.shift is Shift.float_zero_point and Quirk.NO_FLOAT_ZERO_POINTS.holds_for(profile.device):
            return Choice(Layout("u8", layout.group, Shift.zero_point), False, _INTEGER_ZERO_POINTS)
        is_plain = layout.group and use is not Use.stack and layout.shift is not Shift.float_zero_point
        if is_plain and profile.device == "CPU":  # It holds two f32 copies of f16 scales in memory, and one of these.
            layout = replace(layout, stores_f32_scales=True)
        return Choice(layout, exact=True)
    if rule.format in ("f32", "f16"):
        return Choice(Layout(rule.format), rule.format == "f32" or rows.type_name == "F16")
    return _rounded(rule, rows, profile.device, use)


def _form(rule: Rule) -> tuple[str, int | None, bool]:
    return rule.format, rule.group_size, rule.symmetric


def _rounded(rule: Rule, rows: Rows, device: str, use: Use, reason: str = "") -> Choice:
    layout, fallback = _integer_layout(rule, rows.columns, device, use)
    if _is_npu_stack(device, use) and not suits_npu(layout, rows.columns, stacked=True):
        return Choice(Layout("f16"), False, f"the NPU pipeline takes no stack as {layout.describe(rows.columns)}")
    source = source_format(rows)
    return Choice(layout, source is not None and _holds(layout, source), fallback or reason)


def _is_npu_stack(device: str, use: Use) -> bool:
    return use is Use.stack and Quirk.NPU_UNPACKS_FEW_STACKS.holds_for(device)


def suits_npu(layout: Layout, columns: int, stacked: bool) -> bool:
    """Whether the NPU pipeline can unpack the layout, as it does where the driver takes no compressed weights."""
    if not layout.group:
        return True
    if layout.shift is Shift.zero_point or (layout.bits == 4 and layout.group % NPU_INT4_RUN):
        return False
    return not stacked or layout.group == columns or layout.bits == 8


def source_format(rows: Rows) -> BlockFormat | None:
    """The block format whose codes are the matrix's values, if there is one."""
    return FORMATS.get(rows.type_name) if rows.type_name else None


def _exact_layout(rows: Rows, use: Use) -> Layout:
    name, source = rows.type_name, source_format(rows)
    if source is None:
        if name == "F8_E4M3" or (name is None and not rows.from_f32):
            return Layout("f16")
        return Layout(FLOAT_ELEMENTS.get(name, "f32"))
    if source.fp4 and use is Use.product:  # the CPU plugin expands this type in a Gather and in experts
        return Layout("f4e2m1", source.group)
    bits = 4 if source.low >= -8 and source.high <= 7 else 8
    if not source.has_offsets:
        return Layout(f"i{bits}", source.group)
    if use is Use.product:
        return Layout(f"i{bits}", source.group, Shift.offsets)
    return Layout(f"u{bits}", source.group, Shift.float_zero_point)


def _integer_layout(rule: Rule, columns: int, device: str, use: Use) -> tuple[Layout, str]:
    bits = 4 if rule.format == "int4" else 8
    run = 1 if bits == 8 else NPU_INT4_RUN if Quirk.NPU_UNPACKS_INT4_BY_64.holds_for(device) else 2
    wanted = group = rule.group_size or columns
    while columns % group and group > max(run, 16):
        group //= 2
    fallback = "" if group == wanted else f"{wanted} does not divide rows of {columns}"
    if _is_npu_stack(device, use) and bits == 4 and wanted != columns and columns % run == 0:
        group, fallback = columns, "the NPU pipeline takes no stack of int4 in groups"
    if columns % group or columns % run:
        bits, group = 8, columns
        fallback = fallback or f"int4 needs rows that are a multiple of {run}, not {columns}"
    if rule.symmetric:
        return Layout(f"i{bits}", group), fallback
    return Layout(f"u{bits}", group, Shift.zero_point), fallback


def _holds(layout: Layout, source: BlockFormat) -> bool:
    low, high = layout.code_range
    fits = low <= source.low and source.high <= high and source.group % layout.group == 0
    return fits and layout.symmetric and not source.has_offsets
