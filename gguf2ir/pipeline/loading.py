"""From what the user typed to a model that llama.cpp is loading."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from gguf2ir.errors import Gguf2irError, SourceError, UnsupportedModelError
from gguf2ir.llama.process import LlamaProcess
from gguf2ir.progress import Reporter
from gguf2ir.source import GgufModel, make_loadable, resolve
from gguf2ir.system.installation import check_installation

if TYPE_CHECKING:
    from gguf2ir.folder.staging import Staging


@contextmanager
def load_source(
    source: str | os.PathLike[str],
    reporter: Reporter,
    *,
    revision: str | None = None,
    vocab_only: bool = False,
    preview: bool = False,
    staging: "Staging | None" = None,
) -> Iterator[tuple[GgufModel, LlamaProcess]]:
    """Returns while llama.cpp is still loading, so that the caller can import OpenVINO meanwhile.

    `preview` is for a caller that reads no matrix, and spares it any download or copy of them.
    """
    check_installation()
    with ExitStack() as stack:
        if staging:
            scratch = staging.scratch
        else:
            scratch = Path(stack.enter_context(TemporaryDirectory(prefix="gguf2ir-", ignore_cleanup_errors=True)))
        model = stack.enter_context(
            resolve(source, revision=revision, reporter=reporter, preview_folder=scratch if preview else None)
        )
        if staging:
            staging.keep(model.paths)
        room = staging.require_room if staging else lambda size: None
        model = stack.enter_context(
            make_loadable(model, scratch, reporter, vocab_only=vocab_only, preview=preview, require_room=room)
        )
        reporter.progress("Loading the model")
        llama = stack.enter_context(LlamaProcess(model.paths, vocab_only=vocab_only))
        if model.load_advice:
            stack.enter_context(_load_failure_advised(llama, model.load_advice))
        yield model, llama


@contextmanager
def _load_failure_advised(llama: LlamaProcess, advice: str) -> Iterator[None]:
    """If llama.cpp has refused the file, give its reason with the source's `advice` in place of the usual one."""
    try:
        yield
    except Gguf2irError:
        try:
            llama.call(id)  # Every call fails once llama.cpp has refused the file.
        except (SourceError, UnsupportedModelError) as refusal:
            raise UnsupportedModelError(f"{str(refusal).rpartition('; ')[0]}; {advice}.") from refusal
        raise
