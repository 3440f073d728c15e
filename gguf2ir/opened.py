"""From what the user typed to a model that llama.cpp is loading."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from gguf2ir.errors import Gguf2irError, SourceError, UnsupportedModelError
from gguf2ir.folder.scratch import Scratch, temporary_scratch
from gguf2ir.llama.process import LlamaProcess
from gguf2ir.options import ModelOptions
from gguf2ir.progress import Reporter
from gguf2ir.source import GgufModel, make_loadable, resolve
from gguf2ir.source.completion import completed
from gguf2ir.system.arguments import PathLike
from gguf2ir.system.installation import check_installation


@dataclass(frozen=True)
class Opened:
    model: GgufModel
    llama: LlamaProcess
    reporter: Reporter


@contextmanager
def open_source(
    source: PathLike,
    options: ModelOptions,
    *,
    vocab_only: bool = False,
    preview: bool = False,
    scratch: Scratch | None = None,
    reporter: Reporter | None = None,
) -> Iterator[Opened]:
    """Returns while llama.cpp is still loading, so that the caller can import OpenVINO meanwhile.

    `preview` is for a caller that reads no matrix, and spares it any download or copy of them.
    """
    check_installation()
    reporter = reporter or Reporter(options.progress)
    with ExitStack() as stack:
        scratch = scratch or stack.enter_context(temporary_scratch())
        folder, room = scratch.new_folder(), scratch.require_room
        model = stack.enter_context(
            resolve(source, revision=options.revision, reporter=reporter, preview_folder=folder if preview else None)
        )
        scratch.keep(model.paths)
        model = stack.enter_context(
            make_loadable(model, folder, reporter, vocab_only=vocab_only, preview=preview, require_room=room)
        )
        model = stack.enter_context(
            completed(
                model, folder, reporter, pooling=options.pooling, checkpoint=options.checkpoint,
                preview=preview or vocab_only, require_room=room,
            )
        )  # fmt: skip
        reporter.progress("Loading the model")
        llama = stack.enter_context(LlamaProcess(model.paths, vocab_only=vocab_only))
        if model.load_advice:
            stack.enter_context(_load_failure_advised(llama, model.load_advice))
        yield Opened(model, llama, reporter)


@contextmanager
def _load_failure_advised(llama: LlamaProcess, advice: str) -> Iterator[None]:
    """If llama.cpp has refused the file, give its reason with the source's `advice` in place of the usual one."""
    try:
        yield
    except Gguf2irError:
        try:
            llama.call(id)  # Every call fails once llama.cpp has refused the file.
        except (SourceError, UnsupportedModelError) as refusal:
            raise UnsupportedModelError(refusal.cause, advice) from refusal
        raise
