"""Decide which kind of source the user means, and find the model in a local file or folder."""

import difflib
import os
import re
from collections.abc import Collection
from functools import partial
from pathlib import Path, PurePosixPath

from gguf2ir import late
from gguf2ir.errors import Gguf2irError, OptionError, SourceError
from gguf2ir.progress import Reporter
from gguf2ir.source import ollama
from gguf2ir.source.header import NotAModelError, parse_header
from gguf2ir.source.kinds import describe_non_model
from gguf2ir.source.model import Companion, GgufModel, open_gguf
from gguf2ir.source.names import (
    CompanionKind,
    companion_kind,
    companions_of,
    describe_piece,
    group_parts,
    is_gguf_name,
    is_quantization_label,
    model_stem,
    only_model,
)
from gguf2ir.system.arguments import user_path

MAX_DEPTH = 3  # LM Studio keeps publisher/repository/file, and a repository may have a folder for each type
_SHORT_HEADER = 2**18  # holds that of a projector or an importance matrix, and no real vocabulary
_LONGEST_NAME = 64
_HUB_ADDRESS = re.compile(r"(hf|https?)://|(www\.)?(huggingface|hf)\.co/", re.I)
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*([/:@].*)?", re.ASCII)
_PATH_ADVICE = "check the path, or write hf://{} for the Hub"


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
    path = user_path(text)
    is_local = os.path.lexists(path)
    if is_remote(source):
        model = late.hub.open_hub_model(text, revision, reporter, preview_folder)
    elif not is_local and not text.startswith(ollama.PREFIX):
        raise SourceError(f"There is no file or folder {text}", _PATH_ADVICE.format("org/repo/file.gguf"))
    elif revision is not None:
        raise OptionError(f"--revision is for models on the Hub, and {text} is on this machine; leave it out.")
    else:
        try:
            if is_local:
                model = _open_local(_find_model(path) if path.is_dir() else path)
            else:
                model = ollama.open_ollama_model(text.removeprefix(ollama.PREFIX).removeprefix("//"))
        except OSError as error:
            raise SourceError(f"Cannot read {text}: {error.strerror}; check the path and its permissions.") from error
    try:
        _require_language_model(model)
    except SourceError:
        model.close()
        raise
    if "tokenizer.ggml.model" not in model.metadata:
        model.load_advice = "it has no vocabulary, so it is made for a program other than llama.cpp"
    return model


def is_remote(source: str | os.PathLike[str]) -> bool:
    return not os.path.lexists(user_path(source)) and _is_on_hub(os.fspath(source), is_typed=isinstance(source, str))


def short_name(source: str) -> str:
    """One that any file system takes. Nothing is read or asked."""
    if is_remote(source):
        address = late.hub.parse_address(source, None)
        repository = re.sub(r"[-_.]gguf$", "", address.repository.rpartition("/")[2], flags=re.I)
        path = PurePosixPath(address.path).name
        words = [model_stem(path)] if is_gguf_name(path) else [repository, path, address.quantization or ""]
    elif source.startswith(ollama.PREFIX) and not os.path.lexists(user_path(source)):
        words = [source.removeprefix(ollama.PREFIX).rpartition("/")[2].removesuffix(":latest")]
    else:
        words = [model_stem(Path(os.path.normpath(user_path(source).absolute())).name)]
    return re.sub(r"[^\w.]+", "-", "-".join(words))[:_LONGEST_NAME].strip("-.") or "model"


def find_files(place: str, names: Collection[str], option: str) -> list[Path]:
    """Those of `names` that a folder or a Hub repository has. A file stands for its folder."""
    path = user_path(place)
    if os.path.lexists(path):
        return [file for name in names if (file := (path if path.is_dir() else path.parent) / name).is_file()]
    if not _is_on_hub(place, is_typed=True):
        raise OptionError(f"There is no folder {place} for {option}", _PATH_ADVICE.format("org/repo"))
    return late.hub.fetch_files(place, names)


def _require_language_model(model: GgufModel) -> None:
    if description := describe_non_model(model.metadata, model.tensors):
        raise NotAModelError(model.origin, description)
    if not model.architecture:
        raise SourceError(f"{model.origin} names no architecture, so it is no model for llama.cpp; give one that is.")


def _is_on_hub(text: str, is_typed: bool) -> bool:
    """Of a text that names nothing local. Asking the Hub about a mistyped path would send it there, with the token."""
    if _HUB_ADDRESS.match(text):
        return True
    if not is_typed or not _HUB_NAME.fullmatch(text):
        return False
    owner, _, rest = text.partition("/")
    if os.path.lexists(owner) or (is_gguf_name(rest) and "/" not in rest):
        return False
    folders = [entry.name for entry in _visible_entries(Path()) if entry.is_dir()]
    return not any(os.path.lexists(Path(folder, rest)) for folder in difflib.get_close_matches(owner, folders))


def _open_local(path: Path) -> GgufModel:
    try:
        model = open_gguf(path)
    except SourceError:
        if description := describe_piece(path.name):
            raise SourceError(f"{path} is {description}.") from None
        raise
    model.companions = partial(_local_companions, model.paths[0])
    return model


def _local_companions(model: Path, kind: CompanionKind) -> list[Companion]:
    """Those in its folder; if that is named for a quantization, as in a downloaded repository, in the one above too."""
    top = model.parent.parent if is_quantization_label(model.parent.name) else model.parent
    try:
        entries = [entry for folder in {top, model.parent} for entry in _visible_entries(folder) if entry.is_file()]
        sizes = {Path(entry).relative_to(top).as_posix(): entry.stat().st_size for entry in entries}
    except OSError:
        return []
    own_name = model.relative_to(top).as_posix()
    kinds = {name: companion_kind(name) or _kind_by_header(top / name, size) for name, size in sizes.items()}
    names = companions_of(own_name, kind, kinds | {own_name: None})
    return [Companion(str(top / name), sizes[name], partial(top.joinpath, name)) for name in names]


def _kind_by_header(path: Path, size: int) -> CompanionKind | None:
    if path.suffix.lower() != ".gguf":
        return None
    try:
        with path.open("rb") as file:
            metadata = parse_header(file.read(_SHORT_HEADER), path, size).metadata
    except (OSError, Gguf2irError):
        return None
    if str(metadata.get("general.architecture")) == "clip":
        return "projector"
    return "imatrix" if "imatrix.chunk_count" in metadata else None


def _find_model(folder: Path) -> Path:
    """The only model in `folder`; if it has none of its own, the only one in the folders below it."""
    level, passed_over = [folder], []
    models: dict[str, int] = {}
    for depth in range(MAX_DEPTH + 1):
        entries = [entry for parent in level for entry in _visible_entries(parent)]
        sizes = {
            Path(entry).relative_to(folder).as_posix(): entry.stat().st_size
            for entry in entries
            if is_gguf_name(entry.name) and entry.is_file()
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
            return describe_non_model(model.metadata, model.tensors)
    except NotAModelError as error:
        return error.description
    except Gguf2irError:
        return None  # A damaged file may be the one that is meant; choosing it reports the damage.
