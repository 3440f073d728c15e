"""Write the IR: weights stream to their places in the .bin file on all cores, and the XML points at them."""

import re
import tempfile
import threading
from collections.abc import Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

import numpy as np
import openvino as ov

from gguf2ir.progress import Reporter
from gguf2ir.system.child import wait_for
from gguf2ir.system.resources import usable_cores
from gguf2ir.weights.bits import HALF_MIN_NORMAL
from gguf2ir.weights.encode import BeyondHalfError, Encoded, encode, encode_quantized, step_rows
from gguf2ir.weights.quantize import Quantized
from gguf2ir.weights.stored import DECOMPRESS, Stored

_STAGE = "Writing the weights"
# Each thread takes up to 20 MB, and this many outrun any disk.
_MOST_THREADS = 24
_ALIGNMENT = 64
# Below this, f16 has so few values that a group's codes no longer use their range.
_FAINT_SCALE = 2.0**-20

_CONSTANT_OFFSET = re.compile(rb' offset="(\d+)"(?= size=)')
_PARAMETER = re.compile(
    rb'type="Parameter"( version="opset1">\s*<data [^>]*?) />(.*?<port [^>]*?)( names="[^"]*")?( ?/?>)', re.S
)
_DECOMPRESS = re.compile(DECOMPRESS.encode() + rb'" type="Convert" version="opset1">\s*<data [^>]*>')
_DECOMPRESSION_MARK = b'\n\t\t\t<rt_info><attribute name="decompression" version="0" /></rt_info>'
_IN_F32 = "/in_f32"
_PRECISE = re.compile(_IN_F32.encode() + rb'" type="MatMul" version="opset1">\s*<data [^>]*>')
_PRECISE_MARK = b'\n\t\t\t<rt_info><attribute name="precise" version="0" /></rt_info>'


def in_f32(name: str) -> str:
    """The name for a MatMul that is not to run in f16. Python cannot set OpenVINO's mark, so the XML gets it."""
    return name + _IN_F32


def _keep_scratch_memory() -> None:
    """glibc hands freed memory back at once, and faulting it in again for each step doubles the time.

    Its threshold for doing so rises to twice the largest block that it has seen freed.
    """
    np.empty(16 << 20, np.uint8)


class _Slot:
    """Where a matrix goes, and how far it has come."""

    def __init__(self, stored: Stored) -> None:
        self.stored = stored
        self.spans: list[tuple[int, int]] = []
        self.start()

    def start(self) -> None:
        self.parts = self.stored.parts
        self.missing = np.ones(self.stored.rows.count, bool)
        self.peak = 0.0
        self.beyond_half = False

    def steps(self) -> Iterator[tuple["_Slot", int, int]]:
        step = step_rows(self.stored.rows, self.stored.choice)
        edges = np.flatnonzero(np.diff(self.missing, prepend=False, append=False))
        for first, end in edges.reshape(-1, 2).tolist():
            for start in range(first, end, step):
                yield self, start, min(start + step, end)

    @property
    def needs_widening(self) -> bool:
        return self.beyond_half or 0 < self.peak < (
            _FAINT_SCALE if self.stored.choice.layout.group else HALF_MIN_NORMAL
        )


class Writer:
    def __init__(self, matrices: Sequence[Stored], file: BinaryIO, reporter: Reporter) -> None:
        _keep_scratch_memory()
        self._file = file
        self._reporter = reporter
        self._lock = threading.Lock()
        self.widened: list[str] = []  # once it has finished
        self._end = self._done = self._total = 0
        self._slots = {stored.name: _Slot(stored) for stored in matrices}
        for slot in self._slots.values():
            self._allocate(slot)

    def put_quantized(self, name: str, start: int, quantized: Quantized) -> None:
        """Write rows that were rounded elsewhere."""
        slot = self._slots[name]
        rows, layout = slot.stored.rows, slot.stored.choice.layout
        stop = start + len(quantized.codes)
        if (
            not 0 <= start < stop <= rows.count
            or quantized.codes.shape[1:] != (rows.columns,)
            or quantized.scales.shape != (stop - start, rows.columns // layout.group)
            or (quantized.zero_points is None) != layout.symmetric
        ):
            raise ValueError(f"The calibrated rows {start} to {stop} do not fit the layout of {name}.")
        # Rows that would share a byte of zero points with their neighbours are left to plain rounding.
        edges = (start,) if stop == rows.count else (start, stop)
        if any(part.size(2 * edge) != 2 * part.size(edge) for part in slot.parts for edge in edges):
            return
        try:
            self._put(slot, start, encode_quantized(rows, layout, quantized))
        except BeyondHalfError:
            slot.beyond_half = True
        slot.missing[start:stop] = False

    def assume_written(self, widened: Collection[str]) -> None:
        """The file is one that `finish` has made of the same matrices, where it had to widen these."""
        for name, slot in self._slots.items():
            slot.missing[:] = False
            slot.beyond_half = name in widened

    def finish(self, model: ov.Model) -> bytes:
        """Write all that calibration has not, and return the XML that goes with the file."""
        self._convert(list(self._slots.values()))
        # Only the weights themselves show whether f16 can hold their scales. It nearly always can.
        widened = [slot for slot in self._slots.values() if slot.needs_widening]
        self.widened = [slot.stored.name for slot in widened]
        for slot in widened:
            choice = slot.stored.choice
            reason = "f16 cannot hold its numbers"
            slot.stored.change(replace(choice, layout=choice.layout.widened(), fallback=reason), model)
            slot.start()
            self._allocate(slot)
        self._convert(widened)
        spans = {
            placeholder.get_name(): span
            for slot in self._slots.values()
            for placeholder, span in zip(slot.stored.placeholders, slot.spans, strict=True)
        }
        xml, constants = _serialize(model, spans, self._end)
        self._file.seek(self._end)
        self._file.write(constants)
        self._file.truncate(self._end + len(constants))
        return xml

    def _allocate(self, slot: _Slot) -> None:
        """Give each part a place; one that had a place of the right size keeps it."""
        earlier, slot.spans = dict(enumerate(slot.spans)), []
        for index, part in enumerate(slot.parts):
            size = part.size(slot.stored.rows.count)
            if index in earlier and earlier[index][1] == size:
                slot.spans.append(earlier[index])
            else:
                slot.spans.append((self._end, size))
                self._end += -(-size // _ALIGNMENT) * _ALIGNMENT

    def _convert(self, slots: list[_Slot]) -> None:
        if not slots:
            return
        self._total += sum(int(slot.missing.sum()) * slot.stored.rows.columns for slot in slots)
        steps = (step for slot in slots for step in slot.steps())
        stopped = threading.Event()

        def work() -> None:
            try:
                while not stopped.is_set():
                    with self._lock:
                        step = next(steps, None)
                    if step is None:
                        return
                    self._convert_rows(*step)
            finally:
                stopped.set()

        self._reporter.progress(_STAGE, self._done, self._total)
        threads = min(usable_cores(), _MOST_THREADS)
        with ThreadPoolExecutor(threads, "gguf2ir-weights") as pool:
            try:
                for worker in [pool.submit(work) for _ in range(threads)]:
                    wait_for(worker)
            finally:
                stopped.set()  # on Ctrl-C too

    def _convert_rows(self, slot: _Slot, start: int, stop: int) -> None:
        try:
            # Damaged blocks are refused by name; NumPy need not warn of them first.
            with np.errstate(all="ignore"):
                encoded = encode(slot.stored.rows, slot.stored.choice, start, stop)
            self._put(slot, start, encoded)
        except BeyondHalfError:
            slot.beyond_half = True
        with self._lock:
            self._done += (stop - start) * slot.stored.rows.columns
            self._reporter.progress(_STAGE, self._done, self._total)

    def _put(self, slot: _Slot, start: int, encoded: Encoded) -> None:
        with self._lock:
            slot.peak = max(slot.peak, encoded.peak)
            for part, (offset, _), data in zip(slot.parts, slot.spans, encoded.parts, strict=True):
                self._file.seek(offset + part.size(start))
                self._file.write(data.reshape(-1).view(np.uint8).data)


def _serialize(model: ov.Model, spans: Mapping[str, tuple[int, int]], base: int) -> tuple[bytes, bytes]:
    """The XML, and the graph's own small constants, which belong at offset `base` of the .bin file.

    OpenVINO saves only constants that are in memory, so placeholders are saved as Parameters and rewritten as text.
    `spans` gives the offset and size of each placeholder, by its unique `get_name()`.
    """
    _name_nodes(model)
    with tempfile.TemporaryDirectory(prefix="gguf2ir-") as folder:
        xml_path, bin_path = Path(folder, "graph.xml"), Path(folder, "graph.bin")
        ov.serialize(model, xml_path, bin_path)
        xml, constants = xml_path.read_bytes(), bin_path.read_bytes()
    xml = _CONSTANT_OFFSET.sub(lambda match: b' offset="%d"' % (int(match[1]) + base), xml)
    # The Parameters are the first layers, in the model's order.
    pending = [spans.get(parameter.get_name()) for parameter in reversed(model.get_parameters())]

    def as_constant(match: re.Match[bytes]) -> bytes:
        span = pending.pop()
        if span is None:
            return match[0]
        return b'type="Const"%s offset="%d" size="%d" />%s%s' % (match[1], *span, match[2], match[4])

    xml = _PARAMETER.sub(as_constant, xml, count=len(pending))
    assert not pending
    xml = _PRECISE.sub(lambda match: match[0] + _PRECISE_MARK, xml)
    return _DECOMPRESS.sub(lambda match: match[0] + _DECOMPRESSION_MARK, xml), constants


def _name_nodes(model: ov.Model) -> None:
    """Default names count all nodes that the process has made so far, and would differ from run to run."""
    if model.get_friendly_name() == model.get_name():
        model.set_friendly_name("model")
    for index, node in enumerate(model.get_ordered_ops()):
        default, kind = node.get_name(), node.get_type_name()
        if node.get_friendly_name() == default:
            node.set_friendly_name(f"{kind}.{index}")
        if kind in ("Parameter", "Result") and default in (tensor := node.get_output_tensor(0)).get_names():
            tensor.set_names({node.get_friendly_name()})
        if kind == "Loop":
            _name_nodes(ov.Model(node.get_function()))
