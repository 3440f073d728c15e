"""Real embedding and reranking GGUFs, with what llama.cpp's converter would put in them, made without PyTorch."""

import json
from pathlib import Path

import gguf
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

from tests.support.gguf_bytes import gguf_bytes

REPOSITORIES = {"embedding": "sentence-transformers/all-MiniLM-L6-v2", "rerank": "cross-encoder/ms-marco-MiniLM-L6-v2"}
_SIZES = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.layer_norm_epsilon": "layer_norm_eps",
}
_BY_TASK = {"embedding": {"pooling_type": 1}, "rerank": {"classifier.output_labels": ["LABEL_0"]}}
_ROLES = {
    "bos": "[CLS]",
    "eos": "[SEP]",
    "seperator": "[SEP]",
    "unknown": "[UNK]",
    "padding": "[PAD]",
    "mask": "[MASK]",
}


def write_sample_encoder(path, task):
    """Write the F16 file of the model in `REPOSITORIES`, which is downloaded on first use."""
    files = ["config.json", "model.safetensors", "vocab.txt"]
    checkpoint = {name: Path(hf_hub_download(REPOSITORIES[task], name)) for name in files}
    config = json.loads(checkpoint["config.json"].read_bytes())
    settings = {key: config[name] for key, name in _SIZES.items()} | {"attention.causal": False} | _BY_TASK[task]
    metadata = {"general.architecture": "bert"} | {f"bert.{key}": value for key, value in settings.items()}
    metadata |= {f"tokenizer.ggml.{key}": value for key, value in _vocabulary(checkpoint).items()}
    path.write_bytes(gguf_bytes(metadata, dict(_tensors(checkpoint, config))))
    return path


def _vocabulary(checkpoint):
    words = checkpoint["vocab.txt"].read_text("utf-8").removesuffix("\n").split("\n")
    is_control = np.isin(words, list(_ROLES.values()))
    # WordPiece marks the pieces that continue a word, and llama.cpp those that begin one.
    marked = [word[2:] if word.startswith("##") else f"▁{word}" for word in words]
    return {
        "model": "bert",
        "tokens": [word if control else mark for word, mark, control in zip(words, marked, is_control, strict=True)],
        "token_type": np.where(is_control, gguf.TokenType.CONTROL, gguf.TokenType.NORMAL).astype(np.int32),
        "token_type_count": 2,
        "add_bos_token": True,
        "add_eos_token": True,
        "add_sep_token": False,
    } | {f"{role}_token_id": words.index(word) for role, word in _ROLES.items()}


def _tensors(checkpoint, config):
    names = gguf.TensorNameMap(gguf.MODEL_ARCH.BERT, config["num_hidden_layers"])
    for name, values in load_file(checkpoint["model.safetensors"]).items():
        module, _, kind = name.removeprefix("bert.").replace("classifier", "classifier.out_proj").rpartition(".")
        if module == "pooler.dense" or kind == "position_ids":
            continue
        is_halved = values.ndim == 2 and names[module] not in ("position_embd", "token_types")
        halved = (values.shape, gguf.GGMLQuantizationType.F16, values.astype("f2").tobytes())
        yield f"{names[module]}.{kind}", halved if is_halved else values
