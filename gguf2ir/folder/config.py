"""config.json: the model's sizes, under the names that transformers gives them."""

import tomllib
from pathlib import Path
from typing import Any

import numpy as np

from gguf2ir.source import GgufModel

CONFIG_NAME = "config.json"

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
}


def model_sizes(model: GgufModel) -> dict[str, int]:
    """The sizes that the file states. Of one that differs between layers, the largest."""
    sizes = {}
    for name, key in _SIZES.items():
        values = np.asarray(model.metadata.get(f"{model.architecture}.{key}", 0))
        if values.dtype.kind in "iu" and values.max(initial=0) > 0:
            sizes[name] = int(values.max())
    if "num_attention_heads" in sizes:
        sizes.setdefault("num_key_value_heads", sizes["num_attention_heads"])
    if embedding := model.tensors.get("token_embd.weight"):
        sizes["vocab_size"] = embedding.shape[0]
    return sizes


def model_config(model: GgufModel, context_length: int | None, token_ids: dict[str, int | None]) -> dict[str, Any]:
    renamed = tomllib.loads(Path(__file__).with_name("model_types.toml").read_text("utf-8"))
    config: dict[str, Any] = {"model_type": renamed.get(model.architecture, model.architecture.replace("-", "_"))}
    config |= model_sizes(model)
    if context_length:
        config["max_position_embeddings"] = context_length
    # Other readers would fill in defaults of their own for these, so absent ones are written as null.
    return config | token_ids
