"""Decide which kind of source the user means, and find the model in a local file or folder."""

import os
import re
from pathlib import Path

from gguf2ir.errors import Gguf2irError, OptionError, SourceError
from gguf2ir.progress import Reporter
from gguf2ir.source import ollama
from gguf2ir.source.kinds import describe_non_model
from gguf2ir.source.model import GgufModel, open_gguf
from gguf2ir.source.names import group_parts, only_model

MAX_DEPTH = 3  # LM Studio keeps publisher/repository/file, and a repository may have a folder for each type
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

    With `preview_folder`, a Hub file that is not in the cache is not downloaded: a sparse file with its header
    and without its matrices is made in that folder.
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
                model = open_gguf(_find_model(path) if path.is_dir() else path)
            else:
                model = ollama.open_ollama_model(text.removeprefix(ollama.PREFIX).removeprefix("//"), reporter)
        except OSError as error:
            raise SourceError(f"Cannot read {text}: {error.strerror}; check the path and its permissions.") from error
    if description := describe_non_model(model.metadata):
        raise SourceError(f"{model.origin} is {description}.")
    if not model.architecture:
        raise SourceError(f"{model.origin} names no architecture, so it is no model for llama.cpp; give one that is.")
    return model


def _is_hub_name(text: str, typed: bool) -> bool:
    """A `Path` object, or `models/name.gguf` beside a folder `models`, is a local path with a mistake in it."""
    if not typed or not _HUB_NAME.fullmatch(text):
        return False
    owner, _, rest = text.partition("/")
    return not (rest.lower().endswith(".gguf") and "/" not in rest and Path(owner).is_dir())


def _find_model(folder: Path) -> Path:
    """The only model in `folder`; if it has none of its own, the only one in the folders below it."""
    level, passed_over = [folder], []
    models: dict[str, int] = {}
    for depth in range(MAX_DEPTH + 1):
        entries = [entry for parent in level for entry in _visible_entries(parent)]
        sizes = {
            Path(entry).relative_to(folder).as_posix(): entry.stat().st_size
            for entry in entries
            if entry.name.lower().endswith(".gguf") and entry.is_file()
        }
        for name, size in group_parts(sizes).items():
            if description := _describe_non_model(folder / name):
                passed_over.append(f"{name} is {description}")
            else:
                models[name] = size
        if models and depth == 0:
            break
        level = [Path(entry) for entry in entries if entry.is_dir()]
    if models:
        return folder / only_model(models, str(folder), lambda name: str(folder / name))
    if passed_over:
        raise SourceError(f"{folder} holds no model: {passed_over[0]}.")
    if any(folder.glob("*.safetensors")):
        raise SourceError(
            f"{folder} holds a safetensors model and no GGUF; convert it with llama.cpp's convert_hf_to_gguf.py, "
            "or export it with optimum-cli."
        )
    raise SourceError(f"Found no readable .gguf file in {folder}; give the model's file, or the folder that holds it.")


def _visible_entries(folder: Path) -> list[os.DirEntry[str]]:
    """Hidden names include the `._model.gguf` that macOS leaves beside each file that it copies."""
    try:
        with os.scandir(folder) as entries:
            return [entry for entry in entries if not entry.name.startswith(".")]
    except PermissionError:
        return []


def _describe_non_model(path: Path) -> str | None:
    try:
        with open_gguf(path) as model:
            return describe_non_model(model.metadata)
    except Gguf2irError:
        return None  # A damaged file may be the one that is meant; choosing it reports the damage.
