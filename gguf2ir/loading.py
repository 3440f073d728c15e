"""From what the user typed to a model that llama.cpp is loading."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from gguf2ir.errors import SourceError, UnsupportedModelError
from gguf2ir.installation import check_installation
from gguf2ir.llama.process import LlamaProcess
from gguf2ir.progress import Reporter
from gguf2ir.source import GgufModel, bundle, ollama, resolve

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

    `preview` does without the weights of a Hub file that is not in the cache.
    """
    check_installation()
    with ExitStack() as stack:
        if staging:
            scratch = staging.scratch
        else:
            scratch = Path(
                stack.enter_context(tempfile.TemporaryDirectory(prefix="gguf2ir-", ignore_cleanup_errors=True))
            )
        model = stack.enter_context(
            resolve(source, revision=revision, reporter=reporter, preview_folder=scratch if preview else None)
        )
        if staging:
            staging.keep(model.paths)
        if model.origin.startswith(ollama.PREFIX) or bundle.is_bundle(model):
            stack.enter_context(_blamed_on_ollama())
        if not vocab_only:
            if not model.tensors:
                raise SourceError(f"{model.origin} has a vocabulary and no weights; export it with --tokenizer-only.")
            bundle.require_known_settings(model)
            if bundle.is_bundle(model):
                if staging:
                    staging.require_room(sum(tensor.nbytes for tensor in bundle.text_tensors(model)))
                model = stack.enter_context(bundle.copy_text_model(model, scratch / "text-model.gguf", reporter))
        reporter.progress("Loading the model")
        yield model, stack.enter_context(LlamaProcess(model.paths, vocab_only=vocab_only))


@contextmanager
def _blamed_on_ollama() -> Iterator[None]:
    """Downloading such a file again, as llama.cpp's refusal would advise, does not help."""
    try:
        yield
    except (SourceError, UnsupportedModelError) as error:
        if not str(error).startswith(("llama.cpp cannot load", "llama.cpp stopped", "llama-cpp-python")):
            raise
        raise UnsupportedModelError(f"{str(error).rpartition('; ')[0]}; {bundle.ADVICE}.") from error
