"""Decide what kind of source the user means."""

import os
import re
from pathlib import Path

from gguf2ir.errors import OptionError, SourceError
from gguf2ir.progress import Reporter
from gguf2ir.source import ollama
from gguf2ir.source.directory import find_model
from gguf2ir.source.kinds import require_language_model
from gguf2ir.source.model import GgufModel, open_gguf

_HUB_ADDRESS = re.compile(r"(hf|https?)://|(www\.)?(huggingface|hf)\.co/", re.I)
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*([/:@].*)?", re.ASCII)


def resolve(
    source: str | os.PathLike[str],
    *,
    revision: str | None = None,
    reporter: Reporter | None = None,
    preview_folder: Path | None = None,
) -> GgufModel:
    """Open the language model that `source` names. A local path wins over every other reading.

    With `preview_folder`, a Hub file that is not in the cache is not downloaded: a stand-in with its header
    and without its weights is made in that folder.
    """
    text, reporter = os.fspath(source), reporter or Reporter()
    if not text.strip():
        raise SourceError("The source is empty; give a .gguf file, a folder, org/repo/file.gguf or ollama:NAME.")
    path = Path(os.path.expanduser(text))  # noqa: PTH111 (Path.expanduser raises on a name such as "~old.gguf")
    is_local = os.path.lexists(path)
    if not is_local and (_HUB_ADDRESS.match(text) or _is_hub_name(text, typed=isinstance(source, str))):
        from gguf2ir.source.hub import open_hub_model

        model = open_hub_model(text, revision, reporter, preview_folder)
    elif not is_local and not text.startswith(ollama.PREFIX):
        raise SourceError(
            f"There is no file or folder {text}; check the path, or write org/repo/file.gguf for the Hub."
        )
    elif revision is not None:
        raise OptionError(f"--revision is for models on the Hub, and {text} is on this machine; leave it out.")
    else:
        try:
            if is_local:
                model = open_gguf(find_model(path) if path.is_dir() else path)
            else:
                model = ollama.open_ollama_model(text.removeprefix(ollama.PREFIX).removeprefix("//"), reporter)
        except OSError as error:
            raise SourceError(f"Cannot read {text}: {error.strerror}; check the path and its permissions.") from error
    require_language_model(model)
    return model


def _is_hub_name(text: str, typed: bool) -> bool:
    """A `Path` object, or `models/name.gguf` beside a folder `models`, is a local path with a mistake in it."""
    if not typed or not _HUB_NAME.fullmatch(text):
        return False
    owner, _, rest = text.partition("/")
    return not (rest.lower().endswith(".gguf") and "/" not in rest and Path(owner).is_dir())
