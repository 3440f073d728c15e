"""Which of GenAI's ways to run a model suit this one."""

import math
from dataclasses import dataclass, field, replace
from typing import Literal

from gguf2ir.graph import ops
from gguf2ir.graph.nodes import Limit, Node
from gguf2ir.weights import Quirk

BackendName = Literal["sdpa", "pa", "npu"]
NPU_SIZE_STEP = 64  # The NPU pipeline rounds the room for a prompt and for an answer up to this.
_NO_ATTENTION = "the model has no attention layer"
# When the cache holds a whole prompt, GenAI runs the last token again, on a state that has already taken it in.
_RECURRENT = {ops.CausalConv, ops.DeltaNet}
_OFF_BY_DEFAULT = "its prefix cache corrupts recurrent layers; to serve without one, export with --paged-attention"
_WITHOUT_PREFIX_CACHE = "with the prefix cache on, a repeated prompt can raise an error"
_WHOLE_IMAGES = "a scheduler that cuts a prompt inside an image raises an error"
_WITHOUT_COMPUTED_SIZES = (
    ops.Input, ops.Positions, ops.Constant, ops.Lookup, ops.Linear, ops.Unary, ops.Binary, ops.Affine, ops.Clamp,
    ops.Gated, ops.Cast, ops.Normalize, ops.Reshape, ops.Rearrange, ops.Rope, ops.KeyValues, ops.Attention,
)  # fmt: skip


@dataclass(frozen=True)
class Support:
    supported: bool = True
    note: str = ""  # why not, or else a limit
    properties: dict[str, str | int] = field(default_factory=dict)  # that the pipeline must be given
    needs_prefix_cache_off: bool = False
    needs_whole_images: bool = False  # No step of the prefill may end inside an image.
    most_tokens: int | None = None  # that the NPU pipeline may be built for: MAX_PROMPT_LEN plus MIN_RESPONSE_LEN
    cache_bytes_per_token: int | None = None  # of one copy of the NPU's keys and values


def judge_backends(
    nodes: list[Node], device: str, paged_attention: bool, image_tokens: int
) -> dict[BackendName, Support]:
    """For a text-generation model that is exported for `device`.

    `paged_attention` keeps that backend even where it is wrong with GenAI's default settings.
    """
    kinds = {type(node.op) for node in nodes}
    backends: dict[BackendName, Support] = {"sdpa": Support(), "pa": Support(), "npu": Support()}
    if ops.Attention not in kinds:
        return backends | {"pa": Support(False, _NO_ATTENTION), "npu": Support(False, _NO_ATTENTION)}
    obstacles = (_beyond_paged_attention(node, device, image_tokens) for node in nodes)
    if obstacle := _choice_of_keys(nodes) or _images_beside_shared_caches(nodes) or next(filter(None, obstacles), None):
        backends["pa"] = Support(False, f"it cannot express {obstacle}")
    elif kinds & _RECURRENT:
        asked_for = Support(note=_WITHOUT_PREFIX_CACHE, needs_prefix_cache_off=True)
        backends["pa"] = asked_for if paged_attention else Support(False, _OFF_BY_DEFAULT)
    has_two_way_images = any(isinstance(node.op, ops.Attention) and node.op.mask.two_way_images for node in nodes)
    if has_two_way_images and (paged := backends["pa"]).supported:
        backends["pa"] = replace(paged, note=paged.note or _WHOLE_IMAGES, needs_whole_images=True)
    if device != "NPU":
        backends["npu"] = Support(False, f"this export is arranged for the {device}; export with --device NPU")
    elif obstacle := _beyond_the_npu(nodes):
        backends["npu"] = Support(False, f"it cannot run {obstacle}")
    elif has_two_way_images or ops.ImageFeatures in kinds:
        # In chunks, an image that is cut in two changes the answer, and deepstack fails on a prompt without images.
        backends["npu"] = Support(properties={"NPUW_LLM_PREFILL_HINT": "STATIC"}, needs_whole_images=True)
    return backends


def within_limit(
    backends: dict[BackendName, Support], limit: Limit | None, nodes: list[Node], device: str
) -> dict[BackendName, Support]:
    """Where the graph is wrong beyond its limit, each backend must be able to stop there."""
    if not backends or not limit or limit.is_exact_beyond:
        return backends
    if backends["npu"].supported:  # It cannot raise an error as it runs, so it loads no cache that is too long.
        most = limit.tokens // NPU_SIZE_STEP * NPU_SIZE_STEP
        too_short = Support(False, f"its shortest cache is longer than this export's {limit.tokens} tokens")
        return backends | {"npu": replace(backends["npu"], most_tokens=most) if most > NPU_SIZE_STEP else too_short}
    if backends["pa"].supported and device == "GPU" and not survives_errors_on_gpu(nodes):
        return backends | {"pa": Support(False, f"on a GPU it could not stop this model at {limit.tokens} tokens")}
    return backends


def with_states(backends: dict[BackendName, Support], shapes: list[tuple[int, ...]]) -> dict[BackendName, Support]:
    """A size of 0 is the axis of the tokens. The NPU's prefix cache takes every state for keys or values."""
    if not backends or not backends["npu"].supported:
        return backends
    numbers = sum(math.prod(filter(None, shape)) for shape in shapes if 0 in shape)
    is_recurrent = any(0 not in shape for shape in shapes)
    npu = replace(backends["npu"], cache_bytes_per_token=2 * numbers, needs_prefix_cache_off=is_recurrent)
    return backends | {"npu": npu}


def needs_recent_paged_attention(nodes: list[Node]) -> bool:
    """Before OpenVINO 2026.3, PagedAttention loads these and gives wrong tokens."""
    return any(
        node.op.mask.window or node.op.mask.chunk or node.op.mask.two_way_images or len(node.inputs) > 2
        for node in nodes
        if isinstance(node.op, ops.Attention)
    )


def survives_errors_on_gpu(nodes: list[Node]) -> bool:
    """With PagedAttention. After a node has failed, the plugin goes on with stale values for all computed sizes."""
    return all(isinstance(node.op, _WITHOUT_COMPUTED_SIZES) for node in nodes)


def fuses_only_on_cpu(experts: ops.Experts) -> bool:
    """The GPU's and NPU's kernels for a clamped swish know one set of limits, and might take any other for it."""
    activation = experts.activation
    if isinstance(activation, ops.Gated):
        return False
    limit = activation.high
    return activation != ops.ClampedSwish(activation.beta, limit, -limit, limit, shift=1)


def has_many_decays(node: Node) -> bool:
    """Whether it is a recurrence with more than one decay for each head. No plugin has a kernel for those."""
    if isinstance(node.op, ops.DeltaNet):
        return node.inputs[3].shape[-1] > 1
    return isinstance(node.op, ops.SelectiveScan) and node.inputs[2].shape[-1] > 1


def _choice_of_keys(nodes: list[Node]) -> str | None:
    """These need states beside the attention's own, which only the stateful backend keeps."""
    if any(isinstance(node.op, ops.CompressedKeys) for node in nodes):
        return "attention over a compressed cache"
    limits = [node.op.count * node.op.period for node in nodes if isinstance(node.op, ops.DroppedBlocks)]
    return f"sparse attention, which an export with --context-length {min(limits)} does not need" if limits else None


def _images_beside_shared_caches(nodes: list[Node]) -> str | None:
    """The guard against a cut image has a cache of its own, and GenAI finds none that follows a shared one."""
    readers = [node for node in nodes if isinstance(node.op, ops.Attention)]
    is_shared = len({node.inputs[1] for node in readers}) < len(readers)
    has_images = any(isinstance(node.op, ops.Attention) and node.op.mask.two_way_images for node in readers)
    return "two-way attention within an image, with shared caches" if is_shared and has_images else None


def _beyond_the_npu(nodes: list[Node]) -> str | None:
    if any(isinstance(node.op, ops.HashedRows) for node in nodes):
        return "a hash of n-grams, which needs exact 32-bit integers"
    return _choice_of_keys(nodes)


def _beyond_paged_attention(node: Node, device: str, image_tokens: int) -> str | None:
    match node.op:
        case ops.Attention(softcap=float()):
            return "capped attention scores"
        case ops.Attention(mask=ops.Mask(chunk=int())) if Quirk.NPU_COMPARES_SLOWLY.holds_for(device) or node.op.slopes:
            return "chunked attention arranged for the NPU, or with ALiBi"
        case ops.Attention(mask=ops.Mask(window=int()), slopes=tuple()):
            return "ALiBi within a window"
        case ops.Attention(mask=ops.Mask(window=int(window), two_way_images=True)) if window < image_tokens:
            return "a sliding window that is shorter than an image"
        case ops.Attention(mask=ops.Mask(two_way_images=True)) if (
            device == "NPU" or Quirk.GPU_PAGES_NO_IMAGES.holds_for(device)
        ):  # The NPU cannot compile the guard against an image that is cut in two.
            return f"two-way attention within an image, in an export for the {device}"
        case ops.KeyValues() if Quirk.GPU_PAGES_KEYS_BY_16.holds_for(device) and node.inputs[0].shape[-1] % 16:
            return "keys whose size is no multiple of 16, on a GPU"
        case ops.DistanceBias():
            return "a learned bias for each distance"
        case ops.DeltaNet() if has_many_decays(node):
            return "a delta net with a decay for each channel"
        case ops.SelectiveScan():  # Its kernel saves no state without the prefix cache, which corrupts the state.
            return "a state space model"
        case ops.CausalConv() if Quirk.NPU_PADS_LAST_CHUNK.holds_for(device):
            return "convolutions arranged for the NPU"
    return None
