"""gguf2ir.json: where an export came from, how it was made, and which files are its own.

Keys may be added, but never change their meaning. `upgrade` reads the earlier formats.
"""

import functools
import json
from collections.abc import Iterable, Mapping
from pathlib import Path, PureWindowsPath
from typing import Any, Literal, NotRequired, cast

from typing_extensions import TypedDict

from gguf2ir import late
from gguf2ir.errors import OutputError
from gguf2ir.folder.upgrade import upgraded
from gguf2ir.results import BackendSupport, DraftFacts, MeasuredLoss, Pooling, ProjectorFacts, Task, TensorRecord
from gguf2ir.source import GgufModel

MANIFEST_NAME = "gguf2ir.json"
FORMAT_VERSION = 2
MODEL_NAME = "openvino_model.xml"
GENERATION_NAME, TEMPLATE_NAME, CARD_NAME = "generation_config.json", "chat_template.jinja", "README.md"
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
    sha256: list[str] | None  # of each part
    revision: str | None  # the commit on the Hub
    pinned_origin: str | None  # the address at that commit


class AdapterRecord(TypedDict):
    name: str
    scale: float


class Parsers(TypedDict):
    """By OpenVINO Model Server's names for them."""

    tools: str
    reasoning: str


class ReplyRecord(TypedDict):
    """How the model marks up reasoning and tool calls, as learnt from the template with that digest."""

    version: int
    template_sha256: str
    syntax: dict[str, Any]


# How the server's input for a reranker compares with llama.cpp's. Unformatted, it lacks the rerank template.
ServedPairs = Literal["same", "different", "unformatted"]


class TokenizerRecord(TypedDict):
    kind: str  # "supplied" with --tokenizer
    pre_tokenizer: str | None
    bos_token_id: int | None
    eos_token_id: int | None
    pad_token_id: int
    preserved_token_ids: list[int]  # control tokens that decoding keeps
    checked_texts: int
    differing_texts: int
    chat_templates: dict[str, str]  # by name: "unchanged", "rewritten" or "left out"
    chat_template_replaced: bool
    # What the template does to a request first. 0: nothing; 1: it parses earlier answers; 2: as llama-server.
    template_version: int
    parsers: Parsers | None  # None where the template writes no tool calls
    reply_format: NotRequired[ReplyRecord | None]
    served_pairs: ServedPairs | None
    pair_token_ids: dict[str, int]  # for a reranker's config.json


class BlobRecord(TypedDict):
    platform: str
    max_prompt: int
    openvino: str  # the build, as OpenVINO imports only its own blobs
    model_digest: str
    digest: str


class DraftWeights(TypedDict):
    tensors: list[TensorRecord]
    activation_divisors: dict[str, float]


class Manifest(TypedDict):
    """That of a tokenizer alone. A model's has the keys of `ModelManifest` too."""

    format_version: int
    upgraded_from: NotRequired[int]  # the format that the files were written with
    files: list[str]
    digests: dict[str, str]  # the SHA-256 of each text file as it was written, to tell the user's edits by
    source: SourceRecord
    settings: dict[str, Any]  # the options of `export` that differ from their defaults
    libraries: dict[str, str]
    oldest_genai: str
    notices: list[str]
    notice_codes: list[str]
    tokenizer: TokenizerRecord


class ModelManifest(Manifest):
    task: Task
    pooling: Pooling | None
    context_length: int
    device: str
    profile: str
    bits_per_weight: float
    backends: dict[str, BackendSupport]  # "sdpa", "pa" and "npu"; none for an embedder or a reranker
    chosen_profile: NotRequired[dict[str, Any]]  # measured for --max-size: the keys of a profile's TOML file
    quality: str
    verification: MeasuredLoss | None
    exact: bool
    adapters: list[AdapterRecord]
    tensors: list[TensorRecord]
    activation_divisors: dict[str, float]  # by place, where the graph is scaled into the range of f16
    projector: NotRequired[ProjectorFacts]
    draft: NotRequired[DraftFacts]
    draft_weights: NotRequired[DraftWeights]
    compiled: NotRequired[list[BlobRecord]]


def model_name(manifest: Mapping[str, Any]) -> str:
    """The file of the model, or of the language model where there are several."""
    is_split = "projector" in manifest or manifest.get("draft", {}).get("kind") == "mtp"
    return LANGUAGE_MODEL_NAME if is_split else MODEL_NAME


def weight_bytes(manifest: Mapping[str, Any]) -> int:
    return sum(each["bytes"] for each in manifest["tensors"])


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    # ASCII, since some readers of these files take the system's code page.
    path.write_bytes(json.dumps(content, indent=2).encode() + b"\n")


def write_manifest(folder: Path, content: Mapping[str, Any], kept: Iterable[str] = ()) -> None:
    """Write the manifest last: it lists the files that are in `folder` now, and those `kept` from an earlier export."""
    files = sorted({*list_files(folder), *kept, MANIFEST_NAME})
    write_json(folder / MANIFEST_NAME, {"format_version": FORMAT_VERSION, "files": files, **content} | {"files": files})


def describe_source(model: GgufModel, sha256: list[str] | None = None) -> SourceRecord:
    """A local file is named without its folder, as exports get shared."""
    origin = Path(model.origin)
    return {
        "origin": origin.name if origin.is_absolute() else model.origin,
        "name": model.name,
        "architecture": model.architecture,
        "tensor_bytes": sum(tensor.nbytes for tensor in model.tensors.values()),
        "sha256": sha256,
        "revision": model.provenance.revision,
        "pinned_origin": model.provenance.pinned_origin,
    }


def read_manifest(folder: Path) -> Manifest:
    """In today's format, with every key of the right type. One that has a `task` is a `ModelManifest`."""
    stored = read_stored(folder)
    try:
        manifest = upgraded(stored)
        _validator(ModelManifest if "task" in manifest else Manifest).validate_python(manifest, strict=True)
        if manifest.get("task") == "text-generation":
            for part in filter(None, (manifest, manifest.get("draft"))):
                if missing := {"sdpa", "pa", "npu"} - part["backends"].keys():
                    raise KeyError(f"backends.{min(missing)}")
    except late.pydantic.ValidationError as error:
        first = error.errors()[0]
        cause = f"{'.'.join(map(str, first['loc']))}: {first['msg'].lower()}"
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        cause = f"{error.args[0]} is missing" if isinstance(error, KeyError) else str(error)
    else:
        return cast(Manifest, manifest)
    raise OutputError(f"{folder / MANIFEST_NAME} is damaged ({cause})", "export again")


@functools.cache
def _validator(kind: type) -> Any:
    return late.pydantic.TypeAdapter(kind)


def read_stored(folder: Path) -> dict[str, Any]:
    """As it is in the file. Only `files` is checked, which is enough to replace the export."""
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
            return dict(manifest)
    raise OutputError(f"{path} is not a manifest that gguf2ir wrote; export again, to a new folder.")


def list_files(folder: Path) -> list[str]:
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if not path.is_dir())


def is_inner_name(name: object) -> bool:
    """Whether `name` is a relative path that stays inside its folder, on every system."""
    if not isinstance(name, str) or "\0" in name:
        return False
    path = PureWindowsPath(name)  # splits at both kinds of slash, and knows drives
    return bool(path.parts) and not path.anchor and ".." not in path.parts
