"""gguf2ir.json: where an export came from, how it was made, and which files are its own.

Later releases read every earlier format, so keys may be added but never change their meaning.
"""

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath
from typing import TYPE_CHECKING, Any, Literal, NotRequired, TypedDict, cast

from gguf2ir.errors import OutputError
from gguf2ir.results import BackendSupport, DraftFacts, MeasuredLoss, Pooling, ProjectorFacts, Task, TensorRecord

if TYPE_CHECKING:
    from gguf2ir.source import GgufModel

MANIFEST_NAME = "gguf2ir.json"
FORMAT_VERSION = 1
MODEL_NAME = "openvino_model.xml"
# A folder for VLMPipeline has these in its place, the last only for some models.
LANGUAGE_MODEL_NAME = "openvino_language_model.xml"
TEXT_EMBEDDINGS_NAME = "openvino_text_embeddings_model.xml"
PER_LAYER_NAME = "openvino_text_embeddings_per_layer_model.xml"
DRAFT_FOLDER = "draft"
MTP_NAME = "openvino_mtp_model.xml"  # in that folder, in place of MODEL_NAME
MAIN_MODEL_NAMES = (MODEL_NAME, LANGUAGE_MODEL_NAME)


class SourceRecord(TypedDict):
    origin: str
    name: str
    architecture: str
    tensor_bytes: int
    sha256: NotRequired[list[str] | None]  # of each part
    revision: NotRequired[str | None]  # the commit on the Hub
    pinned_origin: NotRequired[str | None]  # the address at that commit


class AdapterRecord(TypedDict):
    name: str
    scale: float


class Parsers(TypedDict):
    """By OpenVINO Model Server's names for them."""

    tools: str
    reasoning: str


# How the server's input for a reranker compares with llama.cpp's. Unformatted, it lacks the rerank template.
ServedPairs = Literal["same", "different", "unformatted"]


class TokenizerRecord(TypedDict):
    kind: str  # "supplied" with --tokenizer
    pre_tokenizer: str | None
    bos_token_id: int | None
    eos_token_id: int | None
    pad_token_id: int
    preserved_token_ids: NotRequired[list[int]]  # control tokens that decoding keeps
    checked_texts: int
    differing_texts: int
    chat_templates: dict[str, str]  # by name: "unchanged", "rewritten" or "left out"
    chat_template_replaced: bool
    parsers: NotRequired[Parsers | None]  # None where the template writes no tool calls
    served_pairs: NotRequired[ServedPairs | None]
    pair_token_ids: NotRequired[dict[str, int]]  # for a reranker's config.json
    notices: NotRequired[list[str]]  # those of the manifest's that a new tokenizer makes obsolete


class Manifest(TypedDict, total=False):
    """The keys from `task` on, other than `tokenizer`, are absent where only the tokenizer was exported."""

    format_version: int
    files: list[str]
    source: SourceRecord
    settings: dict[str, Any]  # the arguments of `export` that differ from its defaults
    card_sha256: str | None  # None where the user has a README.md of their own
    libraries: dict[str, str]
    notices: list[str]
    task: Task
    pooling: Pooling | None
    context_length: int
    device: str
    profile: str
    bits_per_weight: float
    backends: dict[str, BackendSupport]
    chosen_profile: dict[str, Any]  # with --max-size: the keys of a profile's TOML file
    quality: str
    verification: MeasuredLoss | None
    exact: bool
    adapters: list[AdapterRecord]
    tokenizer: TokenizerRecord
    tensors: list[TensorRecord]
    activation_divisors: dict[str, float]
    projector: ProjectorFacts  # only in a folder for VLMPipeline
    draft: DraftFacts  # only with --draft


def model_name(manifest: Mapping[str, Any]) -> str:
    """The file of the model, or of the language model where there are several."""
    is_split = "projector" in manifest or manifest.get("draft", {}).get("kind") == "mtp"
    return LANGUAGE_MODEL_NAME if is_split else MODEL_NAME


def forbids_prefix_cache(backends: Mapping[str, Any]) -> bool:
    """Whether the export uses PagedAttention with recurrent layers, which GenAI's default prefix cache corrupts."""
    return "pa" in backends and "switch prefix caching off" in backends["pa"]["note"]


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    # ASCII, since some readers of these files take the system's code page.
    path.write_bytes(json.dumps(content, indent=2).encode() + b"\n")


def write_manifest(folder: Path, content: Manifest, kept: Iterable[str] = ()) -> None:
    """Write the manifest last: it lists the files that are in `folder` now, and those `kept` from an earlier export."""
    files = sorted({*list_files(folder), *kept, MANIFEST_NAME})
    write_json(folder / MANIFEST_NAME, {"format_version": FORMAT_VERSION, "files": files, **content} | {"files": files})


def describe_source(model: "GgufModel") -> SourceRecord:
    """A local file is named without its folder, as exports get shared."""
    origin = Path(model.origin)
    return {
        "origin": origin.name if origin.is_absolute() else model.origin,
        "name": model.name,
        "architecture": model.architecture,
        "tensor_bytes": sum(tensor.nbytes for tensor in model.tensors.values()),
    }


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST_NAME
    try:
        manifest = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError) as error:
        raise OutputError(
            f"{folder} is not a gguf2ir export, as it has no {MANIFEST_NAME}; export to it first."
        ) from error
    except (OSError, ValueError, RecursionError) as error:
        raise OutputError(f"Cannot read {path} ({error}); export again, to a new folder.") from error
    match manifest:
        case {"format_version": int(version)} if version > FORMAT_VERSION:
            raise OutputError(f"{folder} was written by a newer gguf2ir (format {version}); upgrade gguf2ir.")
        case {"format_version": int(), "files": list(files)} if all(map(is_inner_name, files)):
            return cast(Manifest, manifest)
    raise OutputError(f"{path} is not a manifest that gguf2ir wrote; export again, to a new folder.")


@contextmanager
def damage_explained(folder: Path) -> Iterator[None]:
    """For code that takes values from a manifest, of which `read_manifest` checks only the list of files."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise OutputError(f"{folder / MANIFEST_NAME} is damaged ({error!r}); export again.") from error


def list_files(folder: Path) -> list[str]:
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if not path.is_dir())


def is_inner_name(name: object) -> bool:
    """Whether `name` is a relative path that stays inside its folder, on every system."""
    if not isinstance(name, str) or "\0" in name:
        return False
    path = PureWindowsPath(name)  # splits at both kinds of slash, and knows drives
    return bool(path.parts) and not path.anchor and ".." not in path.parts
