"""config.json: the model's sizes, under the names that transformers gives them."""

import tomllib
from pathlib import Path
from typing import Any

import numpy as np

from gguf2ir.folder.manifest import TokenizerRecord, write_json
from gguf2ir.source import GgufModel

CONFIG_NAME = "config.json"
_CONVENTIONS = "5.0.0"  # Without a version, Optimum assumes the cache layouts of 2023.

_SIZES = {
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_hidden_layers": "block_count",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "max_position_embeddings": "context_length",
    "sliding_window": "attention.sliding_window",
    "num_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "q_lora_rank": "attention.q_lora_rank",
    "kv_lora_rank": "attention.kv_lora_rank",
    "state_size": "ssm.state_size",
    "conv_kernel": "ssm.conv_kernel",
}


def model_sizes(model: GgufModel) -> dict[str, int]:
    """The sizes that the file states. Of one that differs between layers, the largest."""
    sizes = {name: size for name, key in _SIZES.items() if (size := _largest(model, key))}
    if "num_hidden_layers" in sizes:  # llama.cpp counts the layers that draft further tokens, and does not run them.
        sizes["num_hidden_layers"] -= _largest(model, "nextn_predict_layers")
    if heads := sizes.get("num_attention_heads"):
        sizes.setdefault("num_key_value_heads", heads)
        sizes.setdefault("head_dim", sizes.get("hidden_size", 0) // heads)
        if "kv_lora_rank" in sizes:  # Of latent attention, these two describe llama.cpp's cache and not the heads.
            sizes["num_key_value_heads"] = heads
            del sizes["head_dim"]
    inner, ssm_heads = _largest(model, "ssm.inner_size"), _largest(model, "ssm.time_step_rank")
    if inner and ssm_heads and _largest(model, "ssm.group_count") and "hidden_size" in sizes:
        sizes |= {"ssm_heads": ssm_heads, "ssm_head_dim": inner // ssm_heads, "expand": inner // sizes["hidden_size"]}
    if embedding := model.tensors.get("token_embd.weight"):
        sizes["vocab_size"] = embedding.shape[0]
    return sizes


def write_image_configs(folder: Path, settings: dict[str, Any]) -> None:
    """Before 2026.2, GenAI reads only the first file, and must fail on it.

    Those releases crash on LLaVA's stretching, or give Qwen wrong positions in a chat.
    """
    advice = "This folder needs a newer OpenVINO GenAI, which reads processor_config.json."
    write_json(folder / "preprocessor_config.json", {"patch_size": advice})
    write_json(folder / "processor_config.json", dict.fromkeys(("image_processor", "video_processor"), settings))


def token_ids(tokenizer: TokenizerRecord) -> dict[str, int | None]:
    """Other readers would fill in ids of their own, so absent ones are written as null."""
    roles = {name: tokenizer[name] for name in ("bos_token_id", "eos_token_id", "pad_token_id")}
    return {**roles, **tokenizer["pair_token_ids"]}


def model_config(model: GgufModel, task: str, context_length: int) -> dict[str, Any]:
    names = tomllib.loads(Path(__file__).with_name("transformers_names.toml").read_text("utf-8"))
    model_type = names["model_types"].get(model.architecture, model.architecture.replace("-", "_"))
    if task == "rerank":
        model_type = names["reranker_types"].get(model_type, model_type)
    spellings = names["sizes"] | names["sizes_by_model_type"].get(model_type, {})
    sizes = model_sizes(model) | {"max_position_embeddings": context_length}
    spelled = {spelling: size for name, size in sizes.items() for spelling in spellings.get(name, [name])}
    config: dict[str, Any] = {"model_type": model_type, "transformers_version": _CONVENTIONS} | spelled
    if layer_types := names["layer_types"].get(model_type):
        attends = (f"blk.{layer}.attn_output.weight" in model.tensors for layer in range(sizes["num_hidden_layers"]))
        config["layer_types"] = [layer_types["attention" if each else "other"] for each in attends]
    return config


def _largest(model: GgufModel, key: str) -> int:
    values = np.asarray(model.metadata.get(f"{model.architecture}.{key}", 0))
    return int(values.max(initial=0)) if values.dtype.kind in "iu" else 0
