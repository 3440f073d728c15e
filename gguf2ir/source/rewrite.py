"""Write the GGUF files that llama.cpp is given in place of the source: a corrected copy, or a preview."""

import ctypes
import struct
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

from gguf2ir.errors import SourceError
from gguf2ir.progress import Reporter
from gguf2ir.source import compat
from gguf2ir.source.header import DEFAULT_ALIGNMENT, MAGIC, TensorInfo, parse_header
from gguf2ir.source.model import GgufFile, GgufModel

_STEP = 16 * 2**20
_MAX_TABLE_BYTES = 2**16
_MAX_TABLES = 8
_FSCTL_SET_SPARSE = 0x900C4


def make_loadable(
    model: GgufModel, target: Path, reporter: Reporter, *, preview: bool, require_room: Callable[[int], None] | None
) -> GgufModel:
    """`model` if llama.cpp can load it as it is, or else a copy at `target` that it can. A preview has no matrices."""
    if not model.tensors:
        raise SourceError(f"{model.origin} has a vocabulary and no weights; export it with --tokenizer-only.")
    compat.require_known_settings(model)
    tensors = compat.text_tensors(model, reporter)
    # GGUF allows any alignment, but llama.cpp aborts where the tensors that it maps lie off the usual one.
    if len(tensors) == len(model.tensors) and not any(tensor.offset % DEFAULT_ALIGNMENT for tensor in tensors):
        return model
    if require_room:
        require_room(sum(tensor.nbytes for tensor in tensors))
    header, size = _header_and_size(model, tensors)
    if preview:
        write_preview(target, header, size, lambda table: model.tensor_bytes(table.name).tobytes())
    else:
        with target.open("wb") as file:
            file.write(header)
            for tensor in tensors:
                for start in range(0, tensor.nbytes, _STEP):
                    file.write(model.tensor_bytes(tensor.name, start, start + _STEP).data)
                    reporter.progress("Copying the model for llama.cpp", file.tell(), size)
                file.write(_padding(tensor.nbytes))
    return replace(model, files=[GgufFile(target)])


def _header_and_size(model: GgufModel, tensors: list[TensorInfo]) -> tuple[bytes, int]:
    """The copy's padded header, and the size of its whole file."""
    spans = [span for key, span in model.header.spans.items() if not key.startswith(("general.alignment", "split."))]
    pieces = [MAGIC, struct.pack("<IQQ", model.header.version, len(tensors), len(spans))]
    with model.paths[0].open("rb") as file:
        for span in spans:
            file.seek(span.start)
            pieces.append(file.read(len(span)))
    offset = 0
    for tensor in tensors:
        name, sizes = tensor.name.encode(), tensor.shape[::-1]
        layout = f"<Q{len(name)}sI{len(sizes)}QIQ"
        pieces.append(struct.pack(layout, len(name), name, len(sizes), *sizes, tensor.type_id, offset))
        offset += tensor.nbytes + len(_padding(tensor.nbytes))
    header = b"".join(pieces)
    header += _padding(len(header))
    return header, len(header) + offset


def _padding(size: int) -> bytes:
    return bytes(-size % DEFAULT_ALIGNMENT)


def write_preview(path: Path, start: bytes, size: int, read_tensor: Callable[[TensorInfo], bytes]) -> None:
    """Write a sparse file of `size` bytes that begins with `start`, the header, and has holes for the matrices.

    llama.cpp builds the same graph from it, so a model can be inspected without being downloaded or copied.
    """
    tensors = parse_header(start, path, size).tensors.values()
    # The few small tensors outside the layers, such as RoPE's factors, decide what the graph computes.
    tables = [each for each in tensors if 0 < each.nbytes <= _MAX_TABLE_BYTES and not each.name.startswith("blk.")]
    with path.open("wb") as file:
        _make_sparse(file)
        file.write(start)
        for table in tables[:_MAX_TABLES]:
            file.seek(table.offset)
            file.write(read_tensor(table))
        if file.seek(0, 2) < size:
            file.seek(size - 1)  # On Windows, `truncate` would write all the zeros.
            file.write(b"\0")


def _make_sparse(file: BinaryIO) -> None:
    """NTFS leaves holes only in files that ask for them."""
    if sys.platform == "win32":
        import msvcrt

        handle, returned = ctypes.c_void_p(msvcrt.get_osfhandle(file.fileno())), ctypes.c_ulong()
        ctypes.windll.kernel32.DeviceIoControl(
            handle, _FSCTL_SET_SPARSE, None, 0, None, 0, ctypes.byref(returned), None
        )
