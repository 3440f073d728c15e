"""What `export`, `inspect`, `verify` and `compile` return."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal, NotRequired

from typing_extensions import TypedDict  # Before Python 3.12, pydantic validates only this one.

Task = Literal["text-generation", "embedding", "rerank"]
DraftKind = Literal["model", "eagle3", "mtp"]
Pooling = Literal["MEAN", "CLS", "LAST_TOKEN"]  # the members of TextEmbeddingPipeline.PoolingType


class BackendSupport(TypedDict):
    supported: bool
    note: str  # why not, or else a limit
    properties: dict[str, Any]  # that the pipeline must be given
    needs_prefix_cache_off: bool
    needs_whole_images: bool  # No step of the prefill may end inside an image.
    most_tokens: int | None  # of a prompt and its answer, if the NPU pipeline refuses to load for more
    cache_bytes_per_token: NotRequired[int | None]  # of one copy of the NPU's keys and values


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
    layout: str  # in words
    bits: int  # of a code; 16 for floats
    group: int  # the weights that share a scale; 0 for a whole row
    has_offsets: bool  # which are added after scaling, in place of zero points
    bytes: int
    exact: bool
    fallback: str  # why the layout is not the profile's first choice; empty if it is
    file: NotRequired[str]  # for a table of text embeddings in a folder for VLMPipeline


class ProfileEstimate(TypedDict):
    """What one profile would give. The memory is for the context length of the inspection."""

    profile: str
    device: str
    size_bytes: int  # of the whole folder
    bits_per_weight: float
    exact: bool
    cache_bytes: int  # keys and values, and recurrent states
    memory_bytes: int  # the weights, the cache and the runtime
    fits: bool  # in the memory that is free now
    longest_context: int  # that would fit, up to the context length; 0 if not even the weights do
    obstacle: str | None  # why it would not run on its device


class Figures(TypedDict, total=False):
    """How far outputs lie from llama.cpp's. Which keys there are depends on the task."""

    tokens: int
    texts: int
    kl_divergence: float
    top1_agreement: float
    perplexity: float
    source_perplexity: float
    mean_cosine: float
    least_cosine: float
    largest_score_difference: float


class MeasuredLoss(Figures):
    summary: str  # in plain words


class ProjectorFacts(TypedDict):
    source: str
    type: str  # llama.cpp's name for it
    model_type: str  # GenAI's
    parameters: int
    layers: int
    patch_size: int
    image_size: int | None  # the side of a tile; None if images may have any size
    tokens: list[int]  # the fewest and the most, for an image or a tile


class DraftTrial(TypedDict):
    """A short greedy generation during the export."""

    tokens: int
    accepted_tokens: int  # that the draft supplied


class DraftFacts(TypedDict):
    kind: DraftKind
    source: str
    folder: str  # within the export
    size_bytes: int  # of its weights
    backends: dict[str, BackendSupport]
    trial: DraftTrial | None  # None where the check did not run


class Serving(TypedDict):
    """For OpenVINO Model Server."""

    options: list[str]  # of `ovms`, other than the port and the model's name and path
    note: str  # a limit, if there is one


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
    projector: ProjectorFacts | None = None  # with it, the folder is for VLMPipeline
    draft: DraftFacts | None = None
    serving: Serving | None = None
    oldest_genai: str | None = None  # the first release of OpenVINO GenAI that the folder is for
    verification: MeasuredLoss | None = None  # None with verify=False
    notices: list[str] = field(default_factory=list)
    notice_codes: list[str] = field(default_factory=list)  # one for each notice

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
    profiles: list[ProfileEstimate] = field(default_factory=list)  # only with `compare`
    free_memory_bytes: int | None = None  # only with `compare`
    projector: ProjectorFacts | None = None  # with --mmproj
    draft: DraftFacts | None = None  # with --draft
    notices: list[str] = field(default_factory=list)
    notice_codes: list[str] = field(default_factory=list)  # one for each notice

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


class ErrorAndLimit(TypedDict):
    error: float | None  # relative; None where no outputs could be compared
    limit: float | None  # the tolerance


class Continuation(TypedDict):
    prompt: str
    text: str
    tokens: int
    same_tokens: int  # that are llama.cpp's first choice


class RunRecord(ErrorAndLimit, Figures):
    label: str
    backend: str
    device: str
    precision: str
    passed: bool
    same_weights: ErrorAndLimit | None  # against llama.cpp with the export's weights
    against_cpu: Figures | None
    continuation: Continuation | None


class TokenizerCounts(TypedDict):
    texts: int
    differences: int
    rare_differences: int
    conversations: int
    chat_differences: dict[str, str]


class BrokenRule(TypedDict):
    """Something that the device needs of an IR, and that this one lacks."""

    rule: str
    message: str
    is_fatal: bool  # If not, the model may only be slow, or the rule is unconfirmed.


class LayerError(TypedDict):
    node: str  # the first of the MatMuls that read these activations
    tensor: str  # its weight in the GGUF
    error: float | None  # relative; None if the export's values are not finite
    limit: float


@dataclass(frozen=True, kw_only=True)
class Verification:
    passed: bool  # there are no problems
    source: str
    output: Path
    name: str
    task: str
    profile: str
    device: str
    summary: str  # the loss, in plain words
    problems: list[str]
    notices: list[str]
    runs: list[RunRecord]  # one for each backend, device and precision; the first is the CPU in f32
    llama_cpp: Figures  # of llama.cpp as its users run it
    tokenizer: TokenizerCounts
    image_embeddings: ErrorAndLimit | None = None  # against libmtmd's, for a folder that takes images
    rules: list[BrokenRule]
    layers: list[LayerError]  # empty unless asked for
    first_divergence: str | None

    def to_dict(self) -> dict[str, Any]:
        """As `gguf2ir verify --json` prints it."""
        return asdict(self) | {"output": str(self.output)}
