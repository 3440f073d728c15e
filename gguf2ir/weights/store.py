"""The weights of one export: nodes while the graph is built, bytes when it is saved."""

import io
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

import numpy as np
import openvino as ov
import openvino.opset13 as ops

from gguf2ir.progress import Reporter
from gguf2ir.source import GgufModel
from gguf2ir.source.header import TensorInfo
from gguf2ir.weights import activations
from gguf2ir.weights.barriers import bar_other_devices
from gguf2ir.weights.layout import Layout, Use, choose
from gguf2ir.weights.plan import Plan, make_plan
from gguf2ir.weights.profile import Profile, Role
from gguf2ir.weights.quantize import Quantized
from gguf2ir.weights.quirks import Quirk
from gguf2ir.weights.rows import PLAIN_TYPES, Delta, Matrix, Rows, read_matrix
from gguf2ir.weights.stored import Stored
from gguf2ir.weights.writer import Writer

_READ_WEIGHTS = 1 << 18


@dataclass(frozen=True)
class Job:
    """A matrix that is to be rounded to an integer layout. It can be pickled."""

    name: str  # unique among the jobs
    matrix: Matrix
    roles: frozenset[Role]  # both embedding and head where the two are tied
    shape: tuple[int, ...]  # [out, in] or [E, out, in], after `matrix.rows` has picked
    layout: Layout
    second: Matrix | None = None  # a matrix with the same input, whose rows are the odd ones of `shape`
    deltas: Mapping[str, Sequence[Delta]] = field(default_factory=dict, compare=False)

    def read(self, model: GgufModel) -> Rows:
        """The matrix's rows, in the order in which they are stored; a stack has `E * out` of them."""
        matrices = [self.matrix] if self.second is None else [self.matrix, self.second]
        return read_matrix(model, matrices, self.deltas, stacked=len(self.shape) == 3)


# Yields a job, a first row and the result for the rows from there on, in any order. Rows left out are rounded plainly.
# None takes back all that came before it.
Calibration = Callable[[Sequence[Job]], Iterable[tuple[Job, int, Quantized] | None]]


class WeightStore:
    """Matrices enter the graph as placeholders (Parameters), so that building it reads no weights."""

    def __init__(self, model: GgufModel, profile: Profile, deltas: Mapping[str, Sequence[Delta]] | None = None) -> None:
        self.model = model
        self.profile = profile
        self._deltas = deltas or {}
        self._stored: dict[tuple, Stored] = {}
        self._differs_from_base = False
        self._pieces: Counter[str] = Counter()
        self._group_sums: dict[tuple[ov.Output, int], ov.Node] = {}

    def for_profile(self, profile: Profile) -> "WeightStore":
        """An empty store for the same weights."""
        return WeightStore(self.model, profile, self._deltas)

    def linear(self, x: ov.Output, matrix: Matrix, name: str) -> ov.Output:
        """f32 [..., in] to [..., out]. `name` is the MatMul's; for the head, that MatMul is the result."""
        if len(x.get_partial_shape()) > 3 and self._has(Quirk.GPU_MISCOMPUTES_HIGH_RANKS):
            *outer, columns = (size.get_length() for size in x.get_partial_shape()[2:])
            rows = self.linear(_reshaped(x, -1, columns), matrix, name)
            return _reshaped(rows, -1, *outer, rows.get_partial_shape()[-1].get_length())
        stored = self._store((matrix,), Use.table if matrix.role is Role.head else Use.product)
        if not stored.choice.layout.group and _is_gated(x) and self._has(Quirk.CPU_MLP_NEEDS_TWO_CORES):
            x = ops.prelu(x, np.ones(1, np.float32)).output(0)  # It changes no value, and no pass removes it.
        product = ops.matmul(x, stored.weights, False, True)
        product.set_friendly_name(name)
        if stored.offsets is None:
            return product.output(0)
        # x · (scale·code + offset)ᵀ = x · (scale·code)ᵀ + groupsum(x) · offsetᵀ
        sums = self._group_sum(x, stored.rows.columns, stored.choice.layout.group)
        return ops.add(product, ops.matmul(sums, stored.offsets, False, True)).output(0)

    def lookup(self, ids: ov.Output, matrix: Matrix, *, on_device: bool = False) -> ov.Output:
        """The f32 rows that `ids` name. `on_device` keeps the NPU pipeline from doing it on the host."""
        stored = self._store((matrix,), Use.table)
        if on_device:  # The pipeline knows a lookup by ids that come straight from the input.
            return stored.packed_lookup(ops.absolute(ids).output(0))
        return ops.gather(stored.weights, ids, np.int32(0)).output(0)

    def stack(self, first: Matrix, second: Matrix | None = None, *, gate: str | None = None) -> ov.Output:
        """f32 [E, out, in], for a MatMul with `transpose_b`. With `second`, [E, 2 * out, in]: a row of each in turn.

        `gate` names the first tensor of a block of experts. On a GPU, the whole block follows its rule.
        """
        leader = self.model.tensors[gate] if gate and self._has(Quirk.GPU_NEEDS_ONE_EXPERT_LAYOUT) else None
        return self._store((first,) if second is None else (first, second), Use.stack, leader).weights

    def form_of_stack(self, matrix: Matrix) -> tuple[Layout, tuple[int, int, int]]:
        """The layout and the shape that `stack` would give it."""
        rows = read_matrix(self.model, (matrix,), self._deltas, stacked=True)
        return choose(self.profile, rows, [matrix.role], Use.stack).layout, (rows.matrices, rows.height, rows.columns)

    def values(self, tensor: str) -> np.ndarray:
        """A whole tensor in memory, as f32 unless it holds integers."""
        rows = Rows(self.model, tensor, deltas=self._deltas.get(tensor, ()))
        stored_as = np.dtype(PLAIN_TYPES.get(rows.info.type_name, "f4"))
        values = rows.blocks(0, rows.count).view(stored_as) if stored_as.kind == "i" else rows.values(0, rows.count)
        return values.reshape(rows.info.shape).copy()

    @property
    def placeholders(self) -> list[ov.op.Parameter]:
        """To be listed among the model's Parameters, after its real inputs."""
        return [placeholder for stored in self._stored.values() for placeholder in stored.placeholders]

    def finish(self, model: ov.Model, npu_obstacle: str = "") -> None:
        """Drop unused matrices, record the settings that the plugins read, and bar the devices that could be wrong."""
        used = {node.get_name() for node in model.get_ordered_ops() if node.get_type_name() != "Parameter"}
        for key, stored in list(self._stored.items()):
            if not any(user.get_node().get_name() in used for user in stored.readers):
                for placeholder in self._stored.pop(key).placeholders:
                    model.remove_parameter(placeholder)
        options = dict(self.profile.runtime_options)
        group = activations.activation_group(self._stored.values())
        if self.profile.device == "CPU" and group != activations.PLUGINS_GROUP:
            options.setdefault(activations.OPTION, str(group))
        for option, value in options.items():
            model.set_rt_info(value, ["runtime_options", option])
        narrow = [stored for stored in self._stored.values() if stored.choice.layout.bits == 4]
        if narrow and all(stored.choice.layout.group == stored.rows.columns for stored in narrow):
            # The NPU pipeline's rewrite for one scale a row is switched on by the note that NNCF would leave.
            model.set_rt_info("-1", ["nncf", "weight_compression", "group_size"])
        is_encoder = any(Role.encoder in stored.roles for stored in self._stored.values())
        bar_other_devices(model, self.profile.device, is_encoder=is_encoder, npu_obstacle=npu_obstacle)

    def jobs(self) -> list[Job]:
        """The matrices that are rounded to integers."""
        return [self._job(each) for each in self._stored.values() if each.choice.layout.group and not each.choice.exact]

    def plan(self) -> Plan:
        return make_plan(list(self._stored.values()), self.profile, self.model, self._differs_from_base)

    @staticmethod
    def joint_plan(stores: Sequence["WeightStore"]) -> Plan:
        """Of several files that have one profile."""
        matrices = [stored for store in stores for stored in store._stored.values()]
        return make_plan(matrices, stores[0].profile, stores[0].model, any(each._differs_from_base for each in stores))

    def contents(self) -> list[object]:
        """With the source's values and the calibration, this decides the bytes of every matrix and its place."""
        return [
            (each.name, each.matrices, sorted(each.roles), each.shape, each.choice) for each in self._stored.values()
        ]

    def require_finite(self, reporter: Reporter) -> None:
        """Refuse now a damaged matrix that writing would meet."""
        for done, stored in enumerate(self._stored.values()):
            reporter.progress("Reading the weights", done, len(self._stored))
            step = max(1, _READ_WEIGHTS // stored.rows.columns)
            with np.errstate(all="ignore"):
                for start in range(0, stored.rows.count, step):
                    stored.rows.values(start, start + step)

    def save(
        self, model: ov.Model, xml_path: Path, reporter: Reporter, calibration: Calibration | None = None
    ) -> list[str]:
        """Write the IR: `xml_path` and the .bin file beside it. Returns the matrices that needed f32 scales."""
        with xml_path.with_suffix(".bin").open("wb") as file:
            writer = self._calibrated(file, reporter, calibration)
            xml = writer.finish(model)
        xml_path.write_bytes(xml)
        return writer.widened

    def save_graph(self, model: ov.Model, xml_path: Path, reporter: Reporter, widened: Collection[str]) -> None:
        """Like `save`, where that has made the .bin file already, of the same `contents`, and returned `widened`."""
        with xml_path.with_suffix(".bin").open("r+b") as file:
            writer = Writer(list(self._stored.values()), file, reporter)
            writer.assume_written(widened)
            xml = writer.finish(model)
        xml_path.write_bytes(xml)

    def materialize(
        self, model: ov.Model, reporter: Reporter | None = None, calibration: Calibration | None = None
    ) -> ov.Model:
        """The model that `save` would write, with its weights in memory."""
        file = io.BytesIO()
        xml = self._calibrated(file, reporter or Reporter(), calibration).finish(model)
        return ov.Core().read_model(xml, file.getvalue())

    def _has(self, quirk: Quirk) -> bool:
        return quirk.holds_for(self.profile.device)

    def _calibrated(self, file: BinaryIO, reporter: Reporter, calibration: Calibration | None) -> Writer:
        matrices = list(self._stored.values())
        writer = Writer(matrices, file, reporter)
        for rounded in calibration(self.jobs()) if calibration else ():
            if rounded is None:
                file.truncate(0)
                writer = Writer(matrices, file, reporter)
            else:
                job, start, quantized = rounded
                writer.put_quantized(job.name, start, quantized)
        return writer

    def _job(self, stored: Stored) -> Job:
        first, second = stored.matrices[0], stored.matrices[1] if len(stored.matrices) > 1 else None
        deltas = {matrix.tensor: self._deltas.get(matrix.tensor, ()) for matrix in stored.matrices}
        return Job(stored.name, first, stored.roles, stored.shape, stored.choice.layout, second, deltas)

    def _store(self, matrices: tuple[Matrix, ...], use: Use, leader: TensorInfo | None = None) -> Stored:
        key = (*((matrix.tensor, matrix.rows) for matrix in matrices), use)
        if self._has(Quirk.NPU_REWRITES_EACH_READER) and use is not Use.table:
            key += (len(self._stored),)  # a copy for each use
        stored, matrix = self._stored.get(key), matrices[0]
        if stored is None:
            stacked = use is Use.stack
            rows = read_matrix(self.model, matrices, self._deltas, stacked=stacked)
            self._pieces[matrix.tensor] += 1
            piece = self._pieces[matrix.tensor]
            name = matrix.tensor if piece == 1 else f"{matrix.tensor}#{piece}"
            choice = choose(self.profile, rows, [matrix.role], use, leader)
            if base := self.profile.base:
                self._differs_from_base |= choose(base, rows, [matrix.role], use, leader).layout != choice.layout
            stays_packed = stacked and self._has(Quirk.NPU_UNPACKS_NO_CHOSEN_EXPERTS)
            stored = self._stored[key] = Stored(name, matrices, rows, stacked, choice, stays_packed)
        elif matrix.role not in stored.roles:  # a tied embedding follows the first rule for either of its roles
            stored.roles |= {matrix.role}
            choice = choose(self.profile, stored.rows, stored.roles, use)
            if choice != stored.choice and use is not Use.product:
                stored.change(choice)
        return stored

    def _group_sum(self, x: ov.Output, columns: int, group: int) -> ov.Node:
        """Shared by all projections of one input."""
        if (x, group) not in self._group_sums:
            kept = [0] * (len(x.get_partial_shape()) - 1)
            groups = ops.reshape(x, np.array([*kept, columns // group, group], np.int64), special_zero=True)
            self._group_sums[x, group] = ops.reduce_sum(groups, np.array([-1], np.int64), keep_dims=False)
        return self._group_sums[x, group]


def _is_gated(x: ov.Output) -> bool:
    node = x.get_node()
    factors = {factor.get_node().get_type_name() for factor in node.input_values()}
    return node.get_type_name() == "Multiply" and bool(factors & {"Swish", "Gelu"})


def _reshaped(x: ov.Output, *sizes: int) -> ov.Output:
    """The batch axis stays."""
    return ops.reshape(x, np.array([0, *sizes], np.int64), special_zero=True).output(0)
