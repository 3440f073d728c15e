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
        self._packed_lookups: dict[ov.Output, ov.Output] = {}  # the rows, by their ids
        self._build(choice)

    @property
    def parts(self) -> list[Part]:
        return self.choice.layout.parts(self.rows.columns)

    @property
    def nbytes(self) -> int:
        return sum(part.size(self.rows.count) for part in self.parts)

    @property
    def readers(self) -> set[ov.Input]:
        return set(self.placeholders[0].output(0).get_target_inputs())

    def change(self, choice: Choice, model: ov.Model | None = None) -> None:
        """Store the matrix another way, for the nodes that use it already, which may have become a `model`."""
        old_outputs, old_placeholders = (self.weights, self.offsets, *self._packed_lookups.values()), self.placeholders
        self._build(choice)
        new_outputs = self.weights, self.offsets, *map(self.packed_lookup, self._packed_lookups)
        for old, new in zip(old_outputs, new_outputs, strict=True):
            for consumer in () if old is None else old.get_target_inputs():
                consumer.replace_source_output(new)
        if model is not None:
            for placeholder in old_placeholders:
                model.remove_parameter(placeholder)
            model.add_parameters(self.placeholders)

    def packed_lookup(self, ids: ov.Output) -> ov.Output:
        """The f32 rows [B, T, columns] that `ids` name. They are picked first, and decompressed afterwards."""
        picked = [ops.gather(placeholder, ids, np.int32(0)) for placeholder in self.placeholders]
        self._packed_lookups[ids] = self._values(picked, (0, 0, self.shape[-1]))
        return self._packed_lookups[ids]

    def _build(self, choice: Choice) -> None:
        self.choice = choice
        layout, (*outer, columns) = choice.layout, self.shape
        groups = columns // (layout.group or columns)
        grouped = [*outer, groups] if groups > 1 else outer
        has_offsets = layout.shift is Shift.offsets
        shapes = [*grouped, columns // groups], [*grouped, 1], [*outer, groups] if has_offsets else [*grouped, 1]
        self.placeholders = list(map(self._placeholder, self.parts, shapes))
        self.weights = self._values(self.placeholders, self.shape)
        self.offsets = _decompressed(self.placeholders[2]) if has_offsets else None  # f32 [out, groups]

    def _values(self, parts: Sequence[ov.Node], shape: Sequence[int]) -> ov.Output:
        layout, (codes, *rest) = self.choice.layout, parts
        if not layout.group:
            return _decompressed(codes)
        is_grouped = layout.group < shape[-1]
        is_hidden = self._stays_packed and not is_grouped and layout.symmetric
        precision = ov.Type.f32 if is_hidden else getattr(ov.Type, layout.stored_scale_element)
        weights = ops.convert(codes, precision)
        if layout.shift not in (Shift.offsets, Shift.none):
            zero_points = ops.convert(rest[1], precision) if layout.shift is Shift.zero_point else rest[1]
            weights = ops.subtract(weights, zero_points)
        weights = ops.multiply(weights, ops.convert(rest[0], precision) if is_hidden else rest[0])
        if is_grouped:
            weights = ops.reshape(weights, np.array(shape, np.int64), special_zero=0 in shape)
        return (weights if precision == ov.Type.f32 and not is_hidden else ops.convert(weights, ov.Type.f32)).output(0)

    def _placeholder(self, part: Part, shape: list[int]) -> ov.op.Parameter:
        placeholder = ov.op.Parameter(getattr(ov.Type, part.element), ov.PartialShape(shape))
        placeholder.set_friendly_name(self.name + ("" if part.name == "codes" else f"/{part.name}"))
        return placeholder


def _decompressed(floats: ov.Node) -> ov.Output:
    if floats.get_element_type() == ov.Type.f32:
        return floats.output(0)
    convert = ops.convert(floats, ov.Type.f32)
    convert.set_friendly_name(floats.get_friendly_name() + DECOMPRESS)
    return convert.output(0)
