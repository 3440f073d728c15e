"""A stand-in for a file on the Hub: its header, and a hole where the weights would be.

llama.cpp builds the same graph from it, so a model can be inspected before it is downloaded.
"""

import ctypes
import sys
from collections.abc import Generator
from contextlib import closing
from pathlib import Path, PurePosixPath
from typing import BinaryIO

import huggingface_hub as hub
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

from gguf2ir.source.header import Header, UnfinishedHeaderError, parse_header
from gguf2ir.source.parts import model_stem

_STEP = 2**20
_MAX_TABLE_BYTES = 2**16
_MAX_TABLES = 8
_FSCTL_SET_SPARSE = 0x900C4


def write_preview(url: str, folder: Path, name: str) -> Path:
    """Make the stand-in for `url`, which is the file `name` of its repository."""
    size = hub.get_hf_file_metadata(url).size or 0
    start, header = _read_header(url, Path(PurePosixPath(name).name), size)
    # Of a name that the repository chose, only the part number and the extension go into the path.
    path = folder / f"preview{name.removeprefix(model_stem(name))}"
    with path.open("wb") as file:
        _make_sparse(file)
        file.write(start)
        # The few small tensors outside the layers, such as RoPE's factors, decide what the graph computes.
        tables = [
            t for t in header.tensors.values() if 0 < t.nbytes <= _MAX_TABLE_BYTES and not t.name.startswith("blk.")
        ]
        for table in tables[:_MAX_TABLES]:
            file.seek(table.offset)
            with closing(_fetch(url, table.offset, table.nbytes)) as chunks:
                file.write(next(chunks, b"")[: table.nbytes])
        if file.seek(0, 2) < size:
            file.seek(size - 1)  # On Windows, `truncate` would write all the zeros.
            file.write(b"\0")
    return path


def _read_header(url: str, name: Path, size: int) -> tuple[bytes, Header]:
    start, next_try = b"", 0
    with closing(_fetch(url, 0, size)) as chunks:
        for chunk in chunks:
            start += chunk
            if len(start) >= next_try:
                try:
                    return start, parse_header(start, name, size)
                except UnfinishedHeaderError:
                    next_try = len(start) * 3 // 2
    return start, parse_header(start, name)


def _fetch(url: str, offset: int, size: int) -> Generator[bytes, None, None]:
    if size == 0:
        return
    headers = build_hf_headers() | {"Range": f"bytes={offset}-{offset + size - 1}", "Accept-Encoding": "identity"}
    timeout = hub.constants.HF_HUB_DOWNLOAD_TIMEOUT
    with hub.get_session().stream("GET", url, headers=headers, follow_redirects=True, timeout=timeout) as response:
        hf_raise_for_status(response)
        if offset and response.status_code != 206:
            raise OSError("the server does not send parts of a file")
        yield from response.iter_bytes(_STEP)


def _make_sparse(file: BinaryIO) -> None:
    """NTFS leaves holes only in files that ask for them."""
    if sys.platform == "win32":
        import msvcrt

        handle, returned = ctypes.c_void_p(msvcrt.get_osfhandle(file.fileno())), ctypes.c_ulong()
        ctypes.windll.kernel32.DeviceIoControl(
            handle, _FSCTL_SET_SPARSE, None, 0, None, 0, ctypes.byref(returned), None
        )
