"""The projectors that GenAI can run, by `clip.projector_type`, and what it then expects of the language model."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal


@dataclass(frozen=True)
class Contract:
    """GenAI writes an image into the prompt as `before`, a `placeholder` for each of its tokens, and `after`."""

    before: str
    placeholder: str
    after: str
    tokens: tuple[str, ...]  # Each must encode to one token.
    position_rows: int = 1  # 3: time, row and column. 4: the position in the text comes first.
    first_position: int = 0
    token_types: bool = False  # GenAI can pass token_type_ids.
    deepstack: bool = False  # GenAI passes visual_pos_masks and deepstack_visual_embeds.
    per_layer_inputs: bool = False  # GenAI can pass per_layer_inputs.


@dataclass(frozen=True)
class Family:
    model_types: Mapping[str, str]  # GenAI's, by the language model's architecture; "*" for any that no family names
    adapter: Literal["tiles", "qwen", "gemma4"]
    output: tuple[str, ...]  # The first of these tensors that the file has is as long as an embedding ...
    output_axis: int = 0  # ... along this axis.
    merge: int = 1  # patches along a token's side, unless the file says otherwise
    frame: tuple[str, ...] = ()  # tokens that the model was trained to see around an image
    notice: str = ""
    most_tiles: int = 1  # that GenAI cuts an image into, with the thumbnail


def _framed(before: str, placeholder: str, after: str, *others: str) -> Contract:
    return Contract(before, placeholder, after, (before.strip(), placeholder, after.strip(), *others))


_QWEN = replace(_framed("<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>"), position_rows=3)
_GEMMA3 = _framed("\n\n<start_of_image>", "<image_soft_token>", "<end_of_image>\n\n")
_GEMMA4 = replace(_framed("<|image>", "<|image|>", "<image|>", "<|video|>"), token_types=True, per_layer_inputs=True)

CONTRACTS = {
    "llava": Contract("", "<image>", "\n", ("<image>",)),
    "internvl_chat": _framed("<img>", "<IMG_CONTEXT>", "</img>\n"),
    "gemma3": replace(_GEMMA3, first_position=1, token_types=True),
    "qwen2_vl": _QWEN,
    "qwen2_5_vl": _QWEN,
    "qwen3_vl": replace(_QWEN, deepstack=True),
    "qwen3_5": replace(_QWEN, position_rows=4),
    "qwen3_5_moe": replace(_QWEN, position_rows=4),
    "gemma4": _GEMMA4,
    "gemma4_unified": _GEMMA4,
}

_QWEN3 = {"qwen3vl": "qwen3_vl", "qwen3vlmoe": "qwen3_vl", "qwen35": "qwen3_5", "qwen35moe": "qwen3_5_moe"}

FAMILIES = {
    "gemma3": Family({"gemma3": "gemma3"}, "tiles", ("mm.input_projection.weight",), output_axis=1, merge=4),
    "internvl": Family(
        {"*": "internvl_chat"}, "tiles", ("mm.model.mlp.3.weight",), frame=("<img>", "</img>"), most_tiles=13
    ),
    "mlp": Family({"*": "llava"}, "tiles", ("mm.3.weight", "mm.2.weight")),
    "idefics3": Family(
        {"*": "llava"},
        "tiles",
        ("mm.model.fc.weight",),
        frame=("<fake_token_around_image>",),
        notice="VLMPipeline shows this model one tile, where llama.cpp cuts several, so small print reads less well.",
    ),
    "qwen2vl_merger": Family({"qwen2vl": "qwen2_vl"}, "qwen", ("mm.2.weight",), merge=2),
    "qwen2.5vl_merger": Family({"qwen2vl": "qwen2_5_vl"}, "qwen", ("mm.2.weight",), merge=2),
    "qwen3vl_merger": Family(_QWEN3, "qwen", ("mm.2.weight",), merge=2),
    "gemma4v": Family({"gemma4": "gemma4"}, "gemma4", ("mm.input_projection.weight",), merge=3),
    "gemma4uv": Family({"gemma4": "gemma4_unified"}, "gemma4", ("mm.input_projection.weight",), merge=3),
}
