"""Fetch of a file on the Hub only as much as its stand-in needs."""

from collections.abc import Generator
from contextlib import closing, suppress
from pathlib import Path, PurePosixPath

import huggingface_hub as hub
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

from gguf2ir.source.header import TensorInfo, UnfinishedHeaderError, parse_header
from gguf2ir.source.parts import model_stem
from gguf2ir.source.stand_in import write_stand_in

_STEP = 2**20


def write_preview(url: str, folder: Path, name: str) -> Path:
    """Make the stand-in for `url`, which is the file `name` of its repository."""

    def read_tensor(tensor: TensorInfo) -> bytes:
        with closing(_fetch(url, tensor.offset, tensor.nbytes)) as chunks:
            return next(chunks, b"")[: tensor.nbytes]

    size = hub.get_hf_file_metadata(url).size or 0
    # Of a name that the repository chose, only the part number and the extension go into the path.
    path = folder / f"preview{name.removeprefix(model_stem(name))}"
    write_stand_in(path, _fetch_header(url, Path(PurePosixPath(name).name), size), size, read_tensor)
    return path


def _fetch_header(url: str, name: Path, size: int) -> bytes:
    """A header does not say how long it is, so read on until it parses."""
    start, next_try = b"", 0
    with closing(_fetch(url, 0, size)) as chunks:
        for chunk in chunks:
            start += chunk
            if len(start) >= next_try:
                with suppress(UnfinishedHeaderError):
                    parse_header(start, name, size)
                    return start
                next_try = len(start) * 3 // 2
    parse_header(start, name)
    return start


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
