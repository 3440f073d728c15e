"""Make a small, real GGUF and its projector from HuggingFaceTB/SmolVLM-256M-Instruct (Apache-2.0), without PyTorch.

    python -m examples.sample_vision Q8_0

prints the paths of the model and of the projector. They are kept where `examples.sample_model` keeps its files.
"""

import json
import re
import sys
from pathlib import Path
from typing import Any

import gguf

from examples.sample_model import Tensors, download, finish, kept, quantize, read_checkpoint, write_llama

REPOSITORY = "HuggingFaceTB/SmolVLM-256M-Instruct"
_NAME = "SmolVLM 256M Instruct"
_ENCODER_NAMES = {  # transformers' parts of a name, and libmtmd's
    "model.connector.modality_projection.proj": "mm.model.fc",
    "model.vision_model": "v",
    "embeddings.patch_embedding": "patch_embd",
    "embeddings.position_embedding": "position_embd",
    "encoder.layers": "blk",
    "post_layernorm": "post_ln",
    "layer_norm": "ln",
    "mlp.fc1": "ffn_up",
    "mlp.fc2": "ffn_down",
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in ("q", "k", "v", "out")},
}


def sample_vision_pair(file_type: str = "Q8_0") -> tuple[Path, Path]:
    """The language model in any of llama.cpp's file types, and the projector in F16, made on first use."""
    file_type = file_type.upper()
    model = kept("SmolVLM-256M-Instruct-F16.gguf", _write_model) if file_type == "F16" else _quantized(file_type)
    return model, kept("mmproj-SmolVLM-256M-Instruct-F16.gguf", _write_projector)


def _quantized(file_type: str) -> Path:
    name = f"SmolVLM-256M-Instruct-{file_type}.gguf"
    return kept(name, lambda target: quantize(sample_vision_pair("F16")[0], target, file_type))


def _settings(name: str) -> dict[str, Any]:
    return json.loads(download(f"{name}.json", REPOSITORY))


def _write_model(target: Path) -> None:
    tokenizer = _settings("tokenizer")
    end_of_turn = next(each["id"] for each in tokenizer["added_tokens"] if each["content"] == "<end_of_utterance>")
    config = _settings("config")["text_config"] | {"eos_token_id": end_of_turn}
    tensors = (
        (name.replace("text_model.", ""), values)
        for name, values in read_checkpoint(REPOSITORY)
        if name.startswith(("model.text_model.", "lm_head."))
    )
    write_llama(target, _NAME, config, tokenizer, _settings("chat_template")["chat_template"], tensors)


def _write_projector(target: Path) -> None:
    config, images = _settings("config"), _settings("preprocessor_config")
    vision = config["vision_config"]
    writer = gguf.GGUFWriter(target, "clip")
    writer.add_type("mmproj")
    writer.add_name(_NAME)
    writer.add_license("apache-2.0")
    writer.add_string("clip.projector_type", "idefics3")
    for flag in ("has_vision_encoder", "use_gelu"):
        writer.add_bool(f"clip.{flag}", True)
    for key, value in {
        "embedding_length": vision["hidden_size"],
        "feed_forward_length": vision["intermediate_size"],
        "block_count": vision["num_hidden_layers"],
        "attention.head_count": vision["num_attention_heads"],
        "image_size": vision["image_size"],
        "patch_size": vision["patch_size"],
        "preproc_image_size": images["size"]["longest_edge"],
        "projection_dim": config["text_config"]["hidden_size"],
        "projector.scale_factor": config["scale_factor"],
    }.items():
        writer.add_uint32(f"clip.vision.{key}", value)
    writer.add_float32("clip.vision.attention.layer_norm_epsilon", vision["layer_norm_eps"])
    for key in ("image_mean", "image_std"):
        writer.add_array(f"clip.vision.{key}", images[key])
    finish(writer, _encoder_tensors())


def _encoder_tensors() -> Tensors:
    parts = re.compile("|".join(map(re.escape, _ENCODER_NAMES)))
    for name, values in read_checkpoint(REPOSITORY):
        if name.startswith(("model.vision_model.", "model.connector.")):
            is_matrix = values.ndim == 2 and "embedding" not in name
            yield parts.sub(lambda part: _ENCODER_NAMES[part[0]], name), values.astype("f2" if is_matrix else "f4")


if __name__ == "__main__":
    print(*sample_vision_pair(*sys.argv[1:]), sep="\n")
