"""Very narrow models with the depth, layer pattern and head sizes of published ones, which decide the NPU's cuts."""

import numpy as np

from tests.support.tiny_architectures import VOCABULARY
from tests.support.tiny_models import tensor_names, write_model

WIDTH = 64
_PER_LAYER = 256


def write_deep_model(path, kind, heads=2):
    """In F32. The kinds are "gpt-oss" (20B), "gemma3n" (E2B) and "gemma4" (E2B)."""
    settings, outer, layers = {"gpt-oss": _gpt_oss, "gemma3n": _gemma3n, "gemma4": _gemma4}[kind](heads)
    tensors = tensor_names({"token_embd": (VOCABULARY, WIDTH), "output_norm": (WIDTH,)} | outer, layers)
    for name, shape in tensors.items():
        if name.endswith("attn_k_norm.weight"):  # Gemma does not scale its scores, so training makes this norm do so.
            tensors[name] = np.full(shape, shape[0] ** -0.5, np.float32)
    common = {"block_count": len(layers), "embedding_length": WIDTH, "feed_forward_length": WIDTH}
    common |= {"attention.head_count": heads, "attention.head_count_kv": 1, "attention.layer_norm_rms_epsilon": 1e-6}
    return write_model(path, kind, common | {"context_length": 131072, "rope.freq_base": 1e6} | settings, tensors)


def _vectors(size, *names):
    return dict.fromkeys(names, (size,))


def _head_size(size, suffix=""):
    return {f"attention.key_length{suffix}": size, f"attention.value_length{suffix}": size}


def _attention(heads, head):
    shapes = {"attn_q": (heads * head, WIDTH), "attn_k": (head, WIDTH), "attn_v": (head, WIDTH)}
    return shapes | {"attn_output": (WIDTH, heads * head)}


def _gpt_oss(heads):
    layer = _attention(heads, 64) | {f"ffn_{name}_exps": (32, WIDTH, WIDTH) for name in ("gate", "up", "down")}
    layer["ffn_gate_inp"] = (32, WIDTH)
    layer |= {f"{name}.bias": shape[:-1] for name, shape in layer.items()}
    layer |= _vectors(WIDTH, "attn_norm", "post_attention_norm") | {"attn_sinks": (heads,)}
    settings = {"expert_count": 32, "expert_used_count": 4, "expert_feed_forward_length": WIDTH}
    settings |= {"rope.freq_base": 1.5e5, "rope.scaling.type": "yarn", "rope.scaling.factor": 32.0}
    settings |= {"rope.scaling.original_context_length": 4096, "attention.sliding_window": 128}
    return settings | _head_size(64), {"output": (VOCABULARY, WIDTH)}, [layer] * 24


def _gemma_layer(heads, head, hidden=WIDTH):
    layer = _attention(heads, head) | _vectors(head, "attn_q_norm", "attn_k_norm")
    layer |= {"ffn_gate": (hidden, WIDTH), "ffn_up": (hidden, WIDTH), "ffn_down": (WIDTH, hidden)}
    layer |= _vectors(WIDTH, "attn_norm", "ffn_norm", "post_attention_norm", "post_ffw_norm", "post_norm")
    return layer | {"inp_gate": (_PER_LAYER, WIDTH), "proj": (WIDTH, _PER_LAYER)}


def _per_layer_tables(depth):
    tables = {"per_layer_token_embd": (VOCABULARY, _PER_LAYER * depth), "per_layer_proj_norm": (_PER_LAYER,)}
    return tables | {"per_layer_model_proj": (_PER_LAYER * depth, WIDTH)}


def _gemma3n(heads):
    layer = _gemma_layer(heads, 256) | {"laurel_l": (64, WIDTH), "laurel_r": (WIDTH, 64)}
    layer |= {"altup_correct_coef": (4, 4), "altup_predict_coef": (16, 4), "altup_router": (4, WIDTH)}
    layer |= _vectors(WIDTH, "altup_correct_scale", "altup_router_norm", "laurel_post_norm")
    outer = _per_layer_tables(30) | dict.fromkeys(("altup_proj", "altup_unembd_proj"), (3, WIDTH, WIDTH))
    return _head_size(256) | {"context_length": 32768, "attention.sliding_window": 512}, outer, [layer] * 30


def _gemma4(heads):
    """Windowed layers have smaller heads, and the last twenty borrow a cache and have twice the hidden size."""
    windowed, hidden = [True, True, True, True, False] * 7, [WIDTH] * 15 + [2 * WIDTH] * 20
    layers = [_gemma_layer(heads, 256 if each else 512, size) for each, size in zip(windowed, hidden, strict=True)]
    settings = _head_size(512) | _head_size(256, "_swa") | {"feed_forward_length": hidden}
    settings |= {"attention.sliding_window": 512, "attention.sliding_window_pattern": windowed}
    settings |= {"attention.shared_kv_layers": 20, "embedding_length_per_layer_input": _PER_LAYER}
    settings |= {"rope.freq_base_swa": 1e4, "rope.dimension_count": 512, "rope.dimension_count_swa": 256}
    return settings | {"final_logit_softcapping": 30.0}, _per_layer_tables(35) | {"rope_freqs": (256,)}, layers
