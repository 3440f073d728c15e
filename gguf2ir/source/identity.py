"""Which model a source names at this moment, found without downloading it and mostly without reading it."""

import hashlib
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from gguf2ir import late
from gguf2ir.progress import Reporter
from gguf2ir.source import ollama
from gguf2ir.source.model import GgufFile, GgufModel, open_gguf
from gguf2ir.source.resolution import is_remote, resolve

_SAMPLES, _SAMPLE_BYTES, _STEP = 64, 4096, 2**22


@dataclass(frozen=True)
class Identity:
    origin: str  # the same for every way to name the model
    stamp: str  # It differs once the model may have changed.
    digests: list[str] | None = None  # the SHA-256 of each file, where that is known without reading it
    read_digests: Callable[[Reporter], list[str]] | None = None
    download_bytes: int = 0  # 0 if some version of it is on this machine

    def matches(self, stamp: str, digests: list[str] | None, reporter: Reporter) -> bool:
        """Whether this is what an export was made from. A file that was only touched or copied back still is."""
        if self.digests:
            return self.digests == digests
        return self.stamp == stamp or bool(self.read_digests and self.read_digests(reporter) == digests)


def identify(source: str, revision: str | None = None) -> Identity | None:
    """None if only the Hub can tell, and it is out of reach."""
    if not is_remote(source):
        return identify_at_hand(source)
    if (found := late.hub.look_up(source, revision)) is None:
        return None
    return Identity(found.origin, " ".join(found.etags), found.digests, download_bytes=found.download_bytes)


def identify_at_hand(source: str) -> Identity:
    """A source on this machine, which may be one in the Hub's cache."""
    with resolve(source) as model:
        if model.origin.startswith(ollama.PREFIX):  # Its blobs are named for their contents.
            blobs = [path.name for path in (*model.paths, *model.adapter_paths)]
            settings = (model.generation_overrides, model.chat, model.default_context_length)
            return Identity(ollama.full_name(model.origin), _digest(repr((blobs, settings)).encode()))
        return _of_files(model.origin if is_remote(source) else os.fspath(plain_path(model.paths[0])), model)


def identify_cached(origin: str) -> Identity | None:
    """The version of a file on the Hub that the cache holds, if any. The Hub is not asked."""
    if (path := late.hub.cached_path(origin)) is None:
        return None
    with open_gguf(path) as model:
        return _of_files(origin, model)


def plain_path(path: Path) -> Path:
    """A link keeps its own name, as that of its target may be a digest."""
    return Path(os.path.realpath(path.parent), path.name)


def _of_files(origin: str, model: GgufModel) -> Identity:
    def read_digests(reporter: Reporter) -> list[str]:
        with open_gguf(model.paths[0]) as again:
            return [_read_digest(file, reporter) for file in again.files]

    return Identity(origin, " ".join(map(_stamp, model.files)), read_digests=read_digests)


def _stamp(file: GgufFile) -> str:
    """Windows has no time that a copy cannot set back, so some of the contents count too."""
    status, size = file.path.stat(), min(_SAMPLE_BYTES, file.size)
    samples = (file.read((file.size - size) * place // _SAMPLES, size).tobytes() for place in range(_SAMPLES + 1))
    return f"{file.size}-{status.st_mtime_ns}-{status.st_ctime_ns}-{_digest(b''.join(samples))}"


def _read_digest(file: GgufFile, reporter: Reporter) -> str:
    digest = hashlib.sha256()
    for offset in range(0, file.size, _STEP):
        reporter.progress("Comparing the source with the stored export", offset, file.size)
        digest.update(file.read(offset, min(_STEP, file.size - offset)).data)
    return digest.hexdigest()


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]
