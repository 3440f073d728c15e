"""Models as optimum-intel exports them to int4."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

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

_RANDOM_CHECKPOINT = """
import json, sys, torch, transformers
config = transformers.AutoConfig.for_model(**json.loads(sys.argv[1]))
transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float16).save_pretrained(sys.argv[2])
"""


def for_npu(optimum_cli: Path, model: str | dict[str, Any], group: int, folder: Path) -> Path:
    """Of a repository, or of random weights for a transformers config. A `group` of -1 is one scale a row."""
    with tempfile.TemporaryDirectory(dir=folder.parent) as checkpoint:
        if isinstance(model, dict):  # The Python beside `optimum-cli` has PyTorch.
            python = optimum_cli.with_stem("python")
            subprocess.run([python, "-c", _RANDOM_CHECKPOINT, json.dumps(model), checkpoint], check=True)
        source = checkpoint if isinstance(model, dict) else model
        _export(optimum_cli, source, folder, "--sym", "--group-size", str(group))
    return folder


def llama_1b(optimum_cli: Path) -> Path:
    """With the defaults: groups of 128 with zero points, and an int8 head. It is kept beside the samples."""

    def export(folder: Path) -> None:
        with tempfile.TemporaryDirectory(dir=folder.parent) as checkpoint:
            _write_checkpoint(Path(checkpoint))
            _export(optimum_cli, checkpoint, folder)

    return kept("llama-1b-optimum-int4", export)


def _export(optimum_cli: Path, source: str, folder: Path, *options: str) -> None:
    usual = ["--task", "text-generation-with-past", "--weight-format", "int4"]
    command = [str(optimum_cli), "export", "openvino", "-m", source, *usual, *options, str(folder)]
    subprocess.run(command, check=True, stdout=sys.stderr)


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
