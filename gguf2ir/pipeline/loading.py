"""From what the user typed to a model that llama.cpp is loading."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from gguf2ir.errors import Gguf2irError, SourceError, UnsupportedModelError
from gguf2ir.llama.process import LlamaProcess
from gguf2ir.progress import Reporter
from gguf2ir.source import GgufModel, bundle, ollama, resolve
from gguf2ir.source.copying import copy_model, is_misaligned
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
        scratch = staging.scratch if staging else stack.enter_context(_temporary_folder())
        model = stack.enter_context(
            resolve(source, revision=revision, reporter=reporter, preview_folder=scratch if preview else None)
        )
        if staging:
            staging.keep(model.paths)
        is_bundle = False
        if not vocab_only:
            if not model.tensors:
                raise SourceError(f"{model.origin} has a vocabulary and no weights; export it with --tokenizer-only.")
            bundle.require_known_settings(model)
            tensors = bundle.text_tensors(model, reporter)
            is_bundle = len(tensors) < len(model.tensors)
            if is_bundle or is_misaligned(model):
                if staging:
                    staging.require_room(sum(tensor.nbytes for tensor in tensors))
                model = stack.enter_context(copy_model(model, tensors, scratch / "copy", reporter, preview=preview))
        reporter.progress("Loading the model")
        llama = stack.enter_context(LlamaProcess(model.paths, vocab_only=vocab_only))
        if is_bundle or model.origin.startswith(ollama.PREFIX):
            stack.enter_context(_load_failure_blamed_on_ollama(llama))
        yield model, llama


@contextmanager
def _temporary_folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="gguf2ir-", ignore_cleanup_errors=True) as name:
        yield Path(name)


@contextmanager
def _load_failure_blamed_on_ollama(llama: LlamaProcess) -> Iterator[None]:
    """Neither an upgrade nor a new download, which llama.cpp's refusal would advise, helps with such a file."""
    try:
        yield
    except Gguf2irError:
        try:
            llama.call(id)  # Every call fails once llama.cpp has refused the file.
        except (SourceError, UnsupportedModelError) as refusal:
            raise UnsupportedModelError(f"{str(refusal).rpartition('; ')[0]}; {bundle.ADVICE}.") from refusal
        raise
