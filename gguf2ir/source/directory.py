"""Find the model in a folder, such as one of LM Studio's."""

import os
from pathlib import Path

from gguf2ir.errors import Gguf2irError, SourceError
from gguf2ir.source.choice import group_parts, only_model
from gguf2ir.source.kinds import describe_companion
from gguf2ir.source.model import open_gguf

MAX_DEPTH = 3  # LM Studio keeps publisher/repository/file, and a repository may have a folder for each type


def find_model(folder: Path) -> Path:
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
            if companion := _companion(folder / name):
                passed_over.append(f"{name} is {companion}")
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


def _companion(path: Path) -> str | None:
    try:
        with open_gguf(path) as model:
            return describe_companion(model)
    except Gguf2irError:
        return None  # A damaged file may be the one that is meant; choosing it reports the damage.
