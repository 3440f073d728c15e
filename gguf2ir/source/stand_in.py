"""A stand-in for a GGUF file: its header, and a hole where the weights would be.

llama.cpp builds the same graph from it, so a model can be inspected without being downloaded or copied.
"""

import ctypes
import sys
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

from gguf2ir.source.header import TensorInfo, parse_header

_MAX_TABLE_BYTES = 2**16
_MAX_TABLES = 8
_FSCTL_SET_SPARSE = 0x900C4


def write_stand_in(path: Path, start: bytes, size: int, read_tensor: Callable[[TensorInfo], bytes]) -> None:
    """`start` holds at least the header of the real file, which has `size` bytes."""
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
