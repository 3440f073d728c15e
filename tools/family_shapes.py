"""The most downloaded model families, each with the metadata, layer pattern and depth of its smallest published size.

The numbers were written down without access to the published files. Tensor names imply ".weight".
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from tests.support.tiny_architectures import VOCABULARY
from tests.support.tiny_models import tensor_names, write_model

Shapes = dict[str, tuple[int, ...]]
_BLOCK = 256  # A row that is no multiple of this gets other types in Q4_K_M.
# llama.cpp ties the width of these to their heads, so both are divided by this.
_HEADS_FILL_WIDTH = {"qwen2": 2, "phi3": 4, "lfm2": 4, "granitehybrid": 1}


@dataclass(frozen=True)
class Family:
    architecture: str
    depth: int
    width: int
    hidden: int
    heads: int
    kv_heads: int
    head: int
    context: int
    rope_base: float
    layer: "Callable[[Family, int], Shapes]"
    settings: dict[str, Any] = field(default_factory=dict)
    outer: "Callable[[Family], Shapes]" = lambda _: {}
    tied: bool = True
    scales_scores: bool = True  # Otherwise training makes the keys' norm do so.

    def narrowed(self) -> Self:
        """Thinner residual and hidden layers. Rows that are no multiple of a block stay so."""
        thinner = replace(self, hidden=self.hidden % _BLOCK + _BLOCK)
        if by := _HEADS_FILL_WIDTH.get(self.architecture):
            return replace(thinner, width=self.width // by, heads=self.heads // by, kv_heads=self.kv_heads // by)
        return replace(thinner, width=self.width % _BLOCK + _BLOCK)

    def write(self, path: Path) -> Path:
        """In F32, with random weights."""
        tensors = tensor_names(self.outer_shapes(), self.layers())
        for name, shape in tensors.items():
            if name.endswith("attn_k_norm.weight") and not self.scales_scores:
                tensors[name] = np.full(shape, shape[0] ** -0.5, np.float32)
        write_model(path, self.architecture, self.metadata(), tensors)
        return path

    def layers(self) -> list[Shapes]:
        return [self.layer(self, number) for number in range(self.depth)]

    def outer_shapes(self) -> Shapes:
        norm = "token_embd_norm" if self.architecture == "lfm2" else "output_norm"
        matrices = ["token_embd"] if self.tied else ["token_embd", "output"]
        return dict.fromkeys(matrices, (VOCABULARY, self.width)) | {norm: (self.width,)} | self.outer(self)

    def metadata(self) -> dict[str, Any]:
        layers = self.layers()
        hidden = [layer.get("ffn_down", (0, self.hidden))[1] for layer in layers]
        kv_heads = [self.kv_heads * ("attn_output" in layer or self.architecture == "qwen35") for layer in layers]
        return {
            "block_count": self.depth,
            "context_length": self.context,
            "embedding_length": self.width,
            "feed_forward_length": hidden if len(set(hidden)) > 1 else self.hidden,
            "attention.head_count": self.heads,
            "attention.head_count_kv": kv_heads if 0 in kv_heads else self.kv_heads,
            "attention.key_length": self.head,
            "attention.value_length": self.head,
            "attention.layer_norm_rms_epsilon": 1e-6,
            "rope.freq_base": self.rope_base,
            **({"expert_feed_forward_length": self.hidden} if "expert_count" in self.settings else {}),
            **self.settings,
        }


def _norms(size: int, *names: str) -> Shapes:
    return dict.fromkeys(names, (size,))


def _biases(shapes: Shapes) -> Shapes:
    return {f"{name}.bias": shape[:-1] for name, shape in shapes.items()}


def _qkv(f: Family) -> Shapes:
    return {"attn_q": (f.heads * f.head, f.width)} | dict.fromkeys(("attn_k", "attn_v"), (f.kv_heads * f.head, f.width))


def _attention(f: Family) -> Shapes:
    return _qkv(f) | {"attn_output": (f.width, f.heads * f.head)}


def _gated(f: Family) -> Shapes:
    return dict.fromkeys(("ffn_gate", "ffn_up"), (f.hidden, f.width)) | {"ffn_down": (f.width, f.hidden)}


def _without_mixer(f: Family) -> Shapes:
    return _norms(f.width, "attn_norm", "ffn_norm") | _gated(f)


def _llama(f: Family, _: int) -> Shapes:
    return _without_mixer(f) | _attention(f)


def _qwen2(f: Family, number: int) -> Shapes:
    return _llama(f, number) | _biases(_qkv(f))


def _qwen3(f: Family, number: int) -> Shapes:
    return _llama(f, number) | _norms(f.head, "attn_q_norm", "attn_k_norm")


def _qwen35(f: Family, number: int) -> Shapes:
    common = _norms(f.width, "attn_norm", "post_attention_norm") | _gated(f)
    if number % 4 == 3:
        gated_queries: Shapes = {"attn_q": (2 * f.heads * f.head, f.width)}
        return common | _attention(f) | gated_queries | _norms(f.head, "attn_q_norm", "attn_k_norm")
    common |= {"attn_qkv": (6144, f.width), "attn_gate": (2048, f.width), "ssm_out": (f.width, 2048)}
    common |= {"ssm_conv1d": (6144, 4), "ssm_alpha": (16, f.width), "ssm_beta": (16, f.width), "ssm_norm": (128,)}
    return common | _norms(16, "ssm_a", "ssm_dt.bias")


def _gemma3(f: Family, number: int) -> Shapes:
    return _qwen3(f, number) | _norms(f.width, "post_attention_norm", "post_ffw_norm")


def _per_layer_input(f: Family) -> Shapes:
    return {"inp_gate": (256, f.width), "proj": (f.width, 256), "post_norm": (f.width,)}


def _per_layer_tables(f: Family) -> Shapes:
    tables: Shapes = {"per_layer_token_embd": (VOCABULARY, 256 * f.depth), "per_layer_proj_norm": (256,)}
    return tables | {"per_layer_model_proj": (256 * f.depth, f.width)}


def _gemma3n(f: Family, number: int) -> Shapes:
    shapes = _gemma3(f, number) | _per_layer_input(f) | {"laurel_l": (64, f.width), "laurel_r": (f.width, 64)}
    shapes |= {"altup_correct_coef": (4, 4), "altup_predict_coef": (16, 4), "altup_router": (4, f.width)}
    return shapes | _norms(f.width, "altup_correct_scale", "altup_router_norm", "laurel_post_norm")


def _gemma3n_outer(f: Family) -> Shapes:
    return _per_layer_tables(f) | dict.fromkeys(("altup_proj", "altup_unembd_proj"), (3, f.width, f.width))


def _gemma4(f: Family, number: int) -> Shapes:
    """Windowed layers have smaller heads, and those that borrow a cache have twice the hidden size."""
    own = replace(f, head=f.head if number % 5 == 4 else 256, hidden=f.hidden * (1 + (number >= 15)))
    return _gemma3(own, number) | _per_layer_input(f)


def _phi3(f: Family, _: int) -> Shapes:
    shapes: Shapes = {"attn_qkv": ((f.heads + 2 * f.kv_heads) * f.head, f.width), "attn_output": (f.width, f.width)}
    shapes |= {"ffn_up": (2 * f.hidden, f.width), "ffn_down": (f.width, f.hidden)}
    return shapes | _norms(f.width, "attn_norm", "ffn_norm")


def _gpt_oss(f: Family, _: int) -> Shapes:
    shapes = _attention(f) | {f"{name}_exps": (32, *shape) for name, shape in _gated(f).items()}
    shapes["ffn_gate_inp"] = (32, f.width)
    return shapes | _biases(shapes) | _norms(f.width, "attn_norm", "post_attention_norm") | {"attn_sinks": (f.heads,)}


def _granite(f: Family, number: int) -> Shapes:
    if number in (10, 13, 17, 27):
        return _llama(f, number)
    shapes: Shapes = {"ssm_in": (2 * 1536 + 256 + 48, f.width), "ssm_out": (f.width, 1536), "ssm_norm": (1, 1536)}
    shapes |= {"ssm_conv1d": (1792, 4), "ssm_conv1d.bias": (1792,), "ssm_dt.bias": (48,)}
    return shapes | {"ssm_a": (48, 1), "ssm_d": (48, 1)} | _without_mixer(f)


def _lfm2(f: Family, number: int) -> Shapes:
    if number in (2, 5, 8, 10, 12, 14):
        return _qwen3(f, number)
    shapes: Shapes = {"in_proj": (3 * f.width, f.width), "conv": (f.width, 3), "out_proj": (f.width, f.width)}
    return {f"shortconv.{name}": shape for name, shape in shapes.items()} | _without_mixer(f)


def _rope_factors(pairs: int) -> "Callable[[Family], Shapes]":
    return lambda _: {"rope_freqs": (pairs,)}


def _long_rope(pairs: int) -> "Callable[[Family], Shapes]":
    return lambda _: _norms(pairs, "rope_factors_long", "rope_factors_short")


def _ssm(inner: int, heads: int, groups: int) -> dict[str, Any]:
    sizes = {"conv_kernel": 4, "state_size": 128, "inner_size": inner, "time_step_rank": heads, "group_count": groups}
    return {f"ssm.{key}": size for key, size in sizes.items()}


_WINDOW = {"attention.sliding_window": 512}
_QWEN35 = _ssm(2048, 16, 16) | {"full_attention_interval": 4, "rope.dimension_count": 64}
_QWEN35 |= {"rope.dimension_sections": [11, 11, 10, 0]}
_GEMMA4 = _WINDOW | {
    "attention.sliding_window_pattern": [True, True, True, True, False] * 7,
    "attention.shared_kv_layers": 20,
    "attention.key_length_swa": 256,
    "attention.value_length_swa": 256,
    "embedding_length_per_layer_input": 256,
    "final_logit_softcapping": 30.0,
    "rope.freq_base_swa": 1e4,
    "rope.dimension_count": 512,
    "rope.dimension_count_swa": 256,
}
_PHI4 = {"rope.dimension_count": 96, "rope.scaling.original_context_length": 4096, "rope.scaling.attn_factor": 1.19}
_GPT_OSS = {"expert_count": 32, "expert_used_count": 4, "attention.sliding_window": 128, "rope.scaling.type": "yarn"}
_GPT_OSS |= {"rope.scaling.factor": 32.0, "rope.scaling.original_context_length": 4096}
_GRANITE = _ssm(1536, 48, 1) | {"embedding_scale": 12.0, "residual_scale": 0.246, "logit_scale": 3.0}
_GRANITE |= {"attention.scale": 1 / 64, "rope.scaling.finetuned": False}
_MINICPM = {
    "embedding_scale": 12.0,
    "residual_scale": 1.4 / 24**0.5,
    "logit_scale": 4.0,
    "rope.scaling.type": "longrope",
}

# fmt: off
FAMILIES = {
    "Llama 3.2 1B": Family("llama", 16, 2048, 8192, 32, 8, 64, 131072, 5e5, _llama, {}, _rope_factors(32)),
    "Qwen 2.5 0.5B": Family("qwen2", 24, 896, 4864, 14, 2, 64, 32768, 1e6, _qwen2),
    "Qwen 3 0.6B": Family("qwen3", 28, 1024, 3072, 16, 8, 128, 40960, 1e6, _qwen3),
    "Qwen 3.5 0.8B": Family("qwen35", 24, 1024, 3584, 8, 2, 256, 262144, 1e7, _qwen35, _QWEN35),
    "Gemma 3 270M": Family("gemma3", 18, 640, 2048, 4, 1, 256, 32768, 1e6, _gemma3, _WINDOW),
    "Gemma 3n E2B": Family(
        "gemma3n", 30, 2048, 8192, 8, 2, 256, 32768, 1e6, _gemma3n, _WINDOW, _gemma3n_outer,
        scales_scores=False,
    ),
    "Gemma 4 E2B": Family(
        "gemma4", 35, 1536, 6144, 8, 1, 512, 131072, 1e6, _gemma4, _GEMMA4,
        lambda f: _per_layer_tables(f) | {"rope_freqs": (256,)}, scales_scores=False,
    ),
    "Phi-3 mini": Family("phi3", 32, 3072, 8192, 32, 32, 96, 4096, 1e4, _phi3, tied=False),
    "Phi-4 mini": Family("phi3", 32, 3072, 8192, 24, 8, 128, 131072, 1e4, _phi3, _PHI4, _long_rope(48)),
    "Mistral 7B": Family("llama", 32, 4096, 14336, 32, 8, 128, 32768, 1e6, _llama, tied=False),
    "gpt-oss 20B": Family("gpt-oss", 24, 2880, 2880, 64, 8, 64, 131072, 1.5e5, _gpt_oss, _GPT_OSS, tied=False),
    "Granite 4.0 H 350M": Family("granitehybrid", 32, 768, 2048, 12, 4, 64, 32768, 1e4, _granite, _GRANITE),
    "LFM2 350M": Family("lfm2", 16, 1024, 4608, 16, 8, 64, 128000, 1e6, _lfm2, {"shortconv.l_cache": 3}),
    "MiniCPM 4 0.5B": Family("minicpm", 24, 1024, 4096, 16, 2, 64, 32768, 1e4, _llama, _MINICPM, _long_rope(32)),
    "Hunyuan 0.5B": Family("hunyuan-dense", 24, 1024, 3584, 16, 8, 128, 262144, 1.116e7, _qwen3),
}
# fmt: on
