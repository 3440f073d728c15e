"""What `export`, `inspect` and `compile` return. Later releases may add fields, and keep these."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal, TypedDict

Task = Literal["text-generation", "embedding", "rerank"]
Pooling = Literal["MEAN", "CLS", "LAST_TOKEN"]  # the members of TextEmbeddingPipeline.PoolingType


class BackendSupport(TypedDict):
    supported: bool
    note: str  # why not, or else a limit
    properties: dict[str, Any]  # that the pipeline must be given


class TensorOrigin(TypedDict):
    tensor: str
    rows: str | None  # None: all, in their order


class TensorRecord(TypedDict):
    """What becomes of one matrix."""

    name: str
    made_of: list[TensorOrigin]  # If there are two, their rows take turns.
    source_type: str
    shape: list[int]
    roles: list[str]
    layout: str
    bytes: int
    exact: bool
    fallback: str  # why the layout is not the profile's first choice; empty if it is


class ExportFacts(TypedDict):
    """What the manifest, `ExportResult` and `Inspection` all say, under the same names."""

    task: Task
    pooling: Pooling | None
    context_length: int
    device: str
    profile: str
    bits_per_weight: float
    backends: dict[str, BackendSupport]  # "sdpa", "pa" and "npu"


@dataclass(frozen=True, kw_only=True)
class ExportResult:
    """The fields that describe the model are None, or empty, where only the tokenizer was exported."""

    output: Path
    source: str
    name: str
    architecture: str
    size_bytes: int  # of the whole folder
    task: Task | None = None
    pooling: Pooling | None = None
    context_length: int | None = None
    device: str | None = None
    profile: str | None = None
    quality: str | None = None
    bits_per_weight: float | None = None
    backends: dict[str, BackendSupport] = field(default_factory=dict)
    verification: dict[str, Any] | None = None  # None where the check did not run
    notices: list[str] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        """As `gguf2ir export --json` prints it."""
        return asdict(self) | {"output": str(self.output)}


@dataclass(frozen=True, kw_only=True)
class Inspection:
    """The fields after `refusal` are None, or empty, for a model that will not export."""

    source: str
    name: str
    architecture: str
    source_bytes: int  # of the tensors
    parameters: int
    sizes: dict[str, int]  # under the names that config.json gives them
    tensor_types: dict[str, dict[str, int]]  # by type: {"tensors", "bytes"}
    device: str
    profile: str
    exportable: bool
    refusal: str | None = None
    task: Task | None = None
    pooling: Pooling | None = None
    context_length: int | None = None
    size_bytes: int | None = None  # of the whole folder; an estimate
    bits_per_weight: float | None = None
    tensors: list[TensorRecord] = field(default_factory=list)  # what becomes of each, as in the manifest
    backends: dict[str, BackendSupport] = field(default_factory=dict)
    notices: list[str] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        """As `gguf2ir inspect --json` prints it."""
        return asdict(self)


@dataclass(frozen=True, kw_only=True)
class Compilation:
    blob: Path
    platform: str  # "3720", "4000" or "5010"
    max_prompt: int
    seconds: float
    properties: dict[str, Any]  # with which `LLMPipeline` loads the blob

    def to_dict(self) -> dict[str, Any]:
        """As `gguf2ir compile --json` prints it."""
        return asdict(self) | {"blob": str(self.blob)}
