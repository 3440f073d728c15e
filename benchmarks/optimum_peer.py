"""The 1B model as optimum-intel exports it to int4 by default: groups of 128 with zero points, and an int8 head."""

import json
import subprocess
import tempfile
from pathlib import Path

import gguf
from safetensors.numpy import save_file

from benchmarks import models
from examples.sample_model import download, kept

_MODULES = {
    "token_embd": "embed_tokens",
    "output_norm": "norm",
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "attn_output": "self_attn.o_proj",
    **{f"attn_{name}": f"self_attn.{name}_proj" for name in "qkv"},
    **{f"ffn_{name}": f"mlp.{name}_proj" for name in ("gate", "up", "down")},
}


def llama_1b(optimum_cli: Path) -> Path:
    """Made on first use, and kept beside the samples."""

    def export(folder: Path) -> None:
        with tempfile.TemporaryDirectory(dir=folder.parent) as checkpoint:
            _write_checkpoint(Path(checkpoint))
            options = ["--task", "text-generation-with-past", "--weight-format", "int4"]
            subprocess.run([optimum_cli, "export", "openvino", "-m", checkpoint, *options, folder], check=True)

    return kept("llama-1b-optimum-int4", export)


def _write_checkpoint(folder: Path) -> None:
    """The rows of Q and K stay in llama.cpp's order, which does not change the speed."""
    shape, tensors = models.LLAMA_1B, {}
    for tensor in gguf.GGUFReader(models.llama_1b("F16")).tensors:
        *layer, module, _ = tensor.name.replace("blk", "layers").split(".")
        tensors[".".join(["model", *layer, _MODULES[module], "weight"])] = tensor.data.astype("f2", copy=False)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (folder / name).write_bytes(download(name))
    sizes = {
        "hidden_size": shape.width,
        "intermediate_size": shape.hidden,
        "num_hidden_layers": shape.layers,
        "num_attention_heads": shape.width // models.HEAD_SIZE,
        "num_key_value_heads": shape.kv_heads,
        "torch_dtype": "float16",
    }
    (folder / "config.json").write_text(json.dumps(json.loads(download("config.json")) | sizes))
