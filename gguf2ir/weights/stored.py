"""A matrix in the graph: its placeholders, and the nodes that decompress it in the shape that the plugins fuse."""

from collections.abc import Sequence

import numpy as np
import openvino as ov
import openvino.opset13 as ops

from gguf2ir.weights.layout import Choice, Part, Shift
from gguf2ir.weights.profile import Role
from gguf2ir.weights.rows import Matrix, Rows

# Ends the name of a Convert that the plugins are to keep out of constant folding.
DECOMPRESS = "/decompress"


class Stored:
    def __init__(
        self,
        name: str,
        matrices: Sequence[Matrix],
        rows: Rows,
        stacked: bool,
        choice: Choice,
        stays_packed: bool = False,
    ) -> None:
        self._stays_packed = stays_packed  # With one scale a row, it is spelled so that no NPU pipeline unpacks it.
        self.name = name  # the tensor's, with a number if the tensor is stored in several pieces
        self.matrices = matrices  # one, or two whose rows are interleaved
        self.rows = rows
        self.roles: frozenset[Role] = frozenset([matrices[0].role])
        self.shape = (rows.matrices, rows.height, rows.columns) if stacked else (rows.count, rows.columns)
        self._build(choice)

    @property
    def parts(self) -> list[Part]:
        return self.choice.layout.parts(self.rows.columns)

    @property
    def nbytes(self) -> int:
        return sum(part.size(self.rows.count) for part in self.parts)

    def change(self, choice: Choice, model: ov.Model | None = None) -> None:
        """Store the matrix another way, for the nodes that use it already, which may have become a `model`."""
        old_outputs, old_placeholders = (self.weights, self.offsets), self.placeholders
        self._build(choice)
        for old, new in zip(old_outputs, (self.weights, self.offsets), strict=True):
            for consumer in () if old is None else old.get_target_inputs():
                consumer.replace_source_output(new)
        if model is not None:
            for placeholder in old_placeholders:
                model.remove_parameter(placeholder)
            model.add_parameters(self.placeholders)

    def _build(self, choice: Choice) -> None:
        self.choice = choice
        self.placeholders: list[ov.op.Parameter] = []
        self.offsets: ov.Output | None = None  # f32 [out, groups]
        layout, (*outer, columns) = choice.layout, self.shape
        codes, *rest = self.parts
        if not layout.group:
            self.weights: ov.Output = _decompressed(self._placeholder(codes, [*outer, columns]))
            return
        groups = columns // layout.group
        grouped = [*outer, groups] if groups > 1 else outer
        is_hidden = self._stays_packed and groups == 1 and layout.symmetric
        precision = ov.Type.f32 if is_hidden else getattr(ov.Type, layout.stored_scale_element)
        weights = ops.convert(self._placeholder(codes, [*grouped, layout.group]), precision)
        scales = self._placeholder(rest[0], [*grouped, 1])
        if is_hidden:
            scales = ops.convert(scales, precision)
        if layout.shift is Shift.offsets:
            self.offsets = _decompressed(self._placeholder(rest[1], [*outer, groups]))
        elif layout.shift is not Shift.none:
            zero_points = self._placeholder(rest[1], [*grouped, 1])
            if layout.shift is Shift.zero_point:
                zero_points = ops.convert(zero_points, precision)
            weights = ops.subtract(weights, zero_points)
        weights = ops.multiply(weights, scales)
        if groups > 1:
            weights = ops.reshape(weights, np.array(self.shape, np.int64), special_zero=False)
        self.weights = (
            weights if precision == ov.Type.f32 and not is_hidden else ops.convert(weights, ov.Type.f32)
        ).output(0)

    def _placeholder(self, part: Part, shape: list[int]) -> ov.Node:
        placeholder = ov.op.Parameter(getattr(ov.Type, part.element), ov.PartialShape(shape))
        placeholder.set_friendly_name(self.name + ("" if part.name == "codes" else f"/{part.name}"))
        self.placeholders.append(placeholder)
        return placeholder


def _decompressed(floats: ov.Node) -> ov.Output:
    if floats.get_element_type() == ov.Type.f32:
        return floats.output(0)
    convert = ops.convert(floats, ov.Type.f32)
    convert.set_friendly_name(floats.get_friendly_name() + DECOMPRESS)
    return convert.output(0)
