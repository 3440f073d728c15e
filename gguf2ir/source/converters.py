"""How the matrices of a GGUF relate to those of its Hugging Face checkpoint, which PEFT adapters are made for."""

import tomllib
from functools import cache
from pathlib import Path

from gguf2ir.source.model import GgufModel

# The modules of a layer, as transformers' Llama, Qwen, Gemma, Phi-3 and DeepSeek name them.
_MODULES = {
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_qkv": "self_attn.qkv_proj",
    "attn_output": "self_attn.o_proj",
    "attn_q_a": "self_attn.q_a_proj",
    "attn_q_b": "self_attn.q_b_proj",
    "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
    "attn_kv_b": "self_attn.kv_b_proj",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}
QUERIES_AND_KEYS = (".attn_q.weight", ".attn_k.weight", ".attn_qkv.weight")
_ROTATED_BASIS = "prism.hadamard.version"


def module_of(model: GgufModel, layer: str, kind: str) -> str | None:
    """The checkpoint's name, within its layer, for the matrix `blk.LAYER.KIND.weight`."""
    up, down = (model.tensors.get(f"blk.{layer}.{name}.weight") for name in ("ffn_up", "ffn_down"))
    if kind == "ffn_up" and up and down and up.shape[0] == 2 * down.shape[-1]:
        return "mlp.gate_up_proj"
    return _MODULES.get(kind)


def treatment_of(model: GgufModel) -> str | None:
    """What the converter did to the matrices, as a key of `converters.toml`; None if that is not known."""
    return None if _ROTATED_BASIS in model.metadata else _treatments().get(model.architecture)


@cache
def _treatments() -> dict[str, str]:
    table = tomllib.loads(Path(__file__).with_name("converters.toml").read_text("utf-8"))
    return {architecture: treatment for treatment, architectures in table.items() for architecture in architectures}
