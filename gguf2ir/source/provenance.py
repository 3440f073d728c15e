"""Which exact files a model came from."""

import hashlib
import threading
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager

from gguf2ir.source.model import GgufFile, Provenance

_STEP = 2**20


@contextmanager
def hashing(provenance: Provenance, may_read: bool) -> Iterator[Future[list[str] | None]]:
    """The SHA-256 of each file, found beside other work. None if that needs reading them, and `may_read` is false."""
    abandoned = threading.Event()

    def read_digest(file: GgufFile) -> str:
        digest = hashlib.sha256()
        for offset in range(0, file.size, _STEP):
            if abandoned.is_set():
                break
            digest.update(file.read(offset, min(_STEP, file.size - offset)).data)
        return digest.hexdigest()

    def digests() -> list[str] | None:
        known = {file: provenance.known_digest(file.path) for file in provenance.files}
        return (
            [digest or read_digest(file) for file, digest in known.items()] if may_read or all(known.values()) else None
        )

    with ThreadPoolExecutor(1) as pool:
        try:
            yield pool.submit(digests)
        finally:
            abandoned.set()
