"""Which work an export may take over from one that stopped, and which it leaves for the next."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import numpy as np

from gguf2ir.errors import SourceError, VerificationError
from gguf2ir.folder.kept import Keeping
from gguf2ir.pipeline.record import Record
from gguf2ir.source.peft import adapter_gguf
from gguf2ir.system.child import wait_for
from gguf2ir.system.digests import digest_of
from gguf2ir.system.installation import library_versions
from gguf2ir.weights import Adapter, parse_adapter

_PACKAGE = Path(__file__).parents[1]
_MOMENTS_WORK = 10_000_000  # bytes of calibrated weights


@contextmanager
def keeping_for(record: Record) -> Iterator[Keeping]:
    work = record.staging.kept
    try:
        yield Keeping(work, cache(lambda: _identity(record)), awaits_check=record.options.verify)
    except BaseException as error:
        if isinstance(error, VerificationError):  # A long calibration still serves the export that the error advises.
            work.discard_weights()
            if work.size() < _MOMENTS_WORK:
                work.discard()
        if _has_changed(record):  # Its digest may then not be of the bytes that were used.
            work.discard()
        raise


def _identity(record: Record) -> object:
    """All that decides the weights' values, and the code that rounds them: a clone changes within one version."""
    model, options = record.source.model, record.options
    adapters = (*map(Adapter, model.adapter_paths), *map(parse_adapter, options.lora))
    code = sorted(path for name in ("calibrate", "ggml", "weights") for path in (_PACKAGE / name).glob("*.*"))
    return (
        wait_for(record.digests),
        options.pooling,
        options.checkpoint and digest_of(options.checkpoint),
        [(digest_of(adapter_gguf(model, adapter.path)), adapter.scale) for adapter in adapters],
        library_versions(),
        np.__version__,
        list(map(digest_of, code)),
    )


def _has_changed(record: Record) -> bool:
    try:
        for file in record.source.model.provenance.files:
            file.require_unchanged()
    except SourceError:
        return True
    return False
