"""Files as Ollama's converter writes them, each beside what llama.cpp's converter writes for the same model."""

import base64
from typing import NamedTuple

import numpy as np

from tests.support.gguf_bytes import gguf_bytes


class Layout(NamedTuple):
    """A key that begins with a dot gets the architecture before it."""

    architecture: str
    metadata: dict
    tensors: dict

    def whole_metadata(self):
        keys = {self.architecture * key.startswith(".") + key: value for key, value in self.metadata.items()}
        return {"general.architecture": self.architecture} | keys

    def to_bytes(self):
        return gguf_bytes(self.whole_metadata(), self.tensors)


def numbers(*shape, first=0):
    return np.arange(first, first + np.prod(shape), dtype=np.float32).reshape(shape)


def ints(*values):
    return np.array(values, np.int32)


def vocabulary(tokens, types):
    return {
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": ints(*types),
        "tokenizer.ggml.scores": numbers(len(tokens)),
    }


A, B, C = numbers(3, 4), numbers(4, 3, first=20), numbers(2, 6, 4, first=40)
TEXT = {"token_embd.weight": A}
EYES = {"v.blk.0.attn_q.weight": B, "mm.0.weight": B}
PRE, MODEL = "tokenizer.ggml.pre", "tokenizer.ggml.model"
EPSILON = ".attention.layer_norm_rms_epsilon"
SECTIONS = ".rope.dimension_sections"
LATENT = {".attention.kv_lora_rank": 512, ".rope.dimension_count": 64, "tokenizer.ggml.eos_token_ids": ints(7, 8, 9)}
CHARACTER_MAP = "tokenizer.ggml.precompiled_charsmap"

TEXT_MODELS = {
    "gemma3 4b": (
        Layout("gemma3", {".context_length": 131072} | vocabulary(list("abcd"), [1, 1, 1, 3]), TEXT | EYES),
        Layout(
            "gemma3",
            {".context_length": 131072, EPSILON: 1e-6, ".rope.freq_base": 1e6, ".rope.freq_base_swa": 1e4}
            | {".rope.scaling.type": "linear", ".rope.scaling.factor": 8.0}
            | vocabulary(list("abc"), [1, 1, 1]),
            TEXT,
        ),
    ),
    "gemma3 1b": (
        Layout(
            "gemma3",
            {".context_length": 32768, EPSILON: 1e-5, ".rope.global.freq_base": 5e5, ".rope.local.freq_base": 2e4},
            TEXT,
        ),
        Layout(
            "gemma3",
            {".context_length": 32768, EPSILON: 1e-5, ".rope.freq_base": 5e5, ".rope.freq_base_swa": 2e4},
            TEXT,
        ),
    ),
    "embeddinggemma": (
        Layout(
            "gemma3",
            {".pooling_type": 1, ".attention.causal": False, ".attention.sliding_window_pattern": np.ones(2, bool)},
            {"dense.0.weight": B, "dense.1.weight": A, "norm.weight": C},
        ),
        Layout(
            "gemma-embedding",
            {".pooling_type": 1, ".rope.freq_base_swa": 1e4}
            | {".dense_2_feat_in": 3, ".dense_2_feat_out": 4, ".dense_3_feat_in": 4, ".dense_3_feat_out": 3},
            {"dense_2.weight": B, "dense_3.weight": A, "output_norm.weight": C},
        ),
    ),
    "gemma3n": (
        Layout(
            "gemma3n",
            {MODEL: "gpt2"} | vocabulary(["<0x0A>", "<unused0>", "a", "<image>"], [1, 3, 1, 3]),
            {"token_embd.weight": B, "per_layer_token_embd.weight": A},
        ),
        Layout(
            "gemma3n",
            {MODEL: "llama"} | vocabulary(["<0x0A>", "<unused0>", "a"], [6, 1, 1]),
            {"token_embd.weight": B[:3], "per_layer_token_embd.weight": A},
        ),
    ),
    "gemma4": (
        Layout(
            "gemma4",
            {MODEL: "llama", "tokenizer.ggml.merges": ["a b"]},
            {"blk.0.ffn_gate_inp.per_expert_scale": A, "a.conv.weight": B, "model.vision_tower.std_bias": B} | EYES,
        ),
        Layout("gemma4", {MODEL: "gemma4", "tokenizer.ggml.merges": ["a b"]}, {"blk.0.ffn_down_exps.scale": A}),
    ),
    "snowflake-arctic-embed2": (
        Layout("bert", {CHARACTER_MAP: list(base64.b64encode(b"\0\1\xfe\xff").decode())}, TEXT),
        Layout("bert", {CHARACTER_MAP: np.array([0, 1, 254, 255], np.uint8)}, TEXT),
    ),
    "glm-4.7-flash": (
        Layout(
            "glm4moelite",
            LATENT | {".attention.head_count_kv": 20, ".attention.key_length": 256, ".attention.key_length_mla": 576},
            TEXT,
        ),
        Layout(
            "deepseek2",
            LATENT
            | {".attention.head_count_kv": 1, ".attention.key_length": 576, ".attention.value_length": 512}
            | {".attention.key_length_mla": 256, ".attention.value_length_mla": 256}
            | {".expert_group_count": 1, ".expert_group_used_count": 1}
            | {PRE: "glm4", "tokenizer.ggml.eot_token_id": 8, "tokenizer.ggml.eom_token_id": 9},
            TEXT,
        ),
    ),
    "gpt-oss": (
        Layout(
            "gptoss",
            {".block_count": 1, PRE: "default"},
            {"blk.0.attn_out.bias": A, "blk.0.attn_sinks": B, "blk.0.ffn_norm.weight": A + 1}
            | {"blk.0.ffn_gate_exps.weight": C},
        ),
        Layout(
            "gpt-oss",
            {".block_count": 1, PRE: "gpt-4o", ".expert_feed_forward_length": 6, ".rope.scaling.type": "yarn"},
            {"blk.0.attn_output.bias": A, "blk.0.attn_sinks.weight": B, "blk.0.post_attention_norm.weight": A + 1}
            | {"blk.0.ffn_gate_exps.weight": C},
        ),
    ),
    "laguna": (
        Layout("laguna", {".rope.swa.dimension_count": 64, ".rope.swa.freq_base": 2e4}, {"blk.0.attn_g.weight": A}),
        Layout("laguna", {".rope.dimension_count_swa": 64, ".rope.freq_base_swa": 2e4}, {"blk.0.attn_gate.weight": A}),
    ),
    "lfm2": (
        Layout("lfm2", {".feed_forward_length": 6}, {"output_norm.weight": A, "blk.0.ffn_gate.weight": B}),
        Layout(
            "lfm2", {".feed_forward_length": 4, PRE: "lfm2"}, {"token_embd_norm.weight": A, "blk.0.ffn_gate.weight": B}
        ),
    ),
    "llama4": (Layout("llama4", {}, TEXT | EYES), Layout("llama4", {}, TEXT)),
    "mistral3": (
        Layout(
            "mistral3",
            {".rope.scaling.beta_fast": 16.0, ".rope.scaling.beta_slow": 2.0, ".rope.scaling.mscale_all_dim": 1.0}
            | {".rope.scaling_beta": 0.1, PRE: "default"},
            TEXT,
        ),
        Layout(
            "mistral3",
            {".rope.scaling.yarn_beta_fast": 16.0, ".rope.scaling.yarn_beta_slow": 2.0}
            | {".rope.scaling.yarn_log_multiplier": 1.0, ".attention.temperature_scale": 0.1, PRE: "tekken"},
            TEXT,
        ),
    ),
    "nemotron3": (
        Layout(
            "nemotron_h_omni",
            {".expert_count": 8},
            {"blk.1.ffn_latent_in.weight": A, "blk.1.ffn_latent_out.weight": B, "mtp.layers.0.norm": C} | EYES,
        ),
        Layout(
            "nemotron_h_moe",
            {".expert_count": 8, ".moe_latent_size": 3},
            {"blk.1.ffn_latent_down.weight": A, "blk.1.ffn_latent_up.weight": B},
        ),
    ),
    "olmo3": (Layout("olmo3", {".block_count": 1}, TEXT), Layout("olmo2", {".block_count": 1}, TEXT)),
    "qwen2.5vl": (
        Layout("qwen25vl", {".rope.mrope_section": ints(16, 24, 24)}, TEXT | EYES),
        Layout("qwen2vl", {".rope.mrope_section": ints(16, 24, 24), SECTIONS: ints(16, 24, 24, 0)}, TEXT),
    ),
    "qwen3-vl": (
        Layout("qwen3vlmoe", {".vision.deepstack_visual_indexes": ints(8, 16)}, TEXT | EYES),
        Layout(
            "qwen3vlmoe",
            {".vision.deepstack_visual_indexes": ints(8, 16), SECTIONS: ints(24, 20, 20, 0), ".n_deepstack_layers": 2},
            TEXT,
        ),
    ),
    "qwen3.5": (
        Layout(
            "qwen35",
            {".attention.head_count_kv": np.array([0, 0, 0, 4], np.uint32), SECTIONS: ints(11, 11, 10)},
            {"blk.0.ssm_dt": A, "mtp.fc.weight": B} | EYES,
        ),
        Layout("qwen35", {".attention.head_count_kv": 4, SECTIONS: ints(11, 11, 10, 0)}, {"blk.0.ssm_dt.bias": A}),
    ),
    "qwen3-next": (
        Layout("qwen3next", {".attention.head_count_kv": np.array([0, 2], np.uint32)}, {"blk.0.ssm_dt": A}),
        Layout("qwen3next", {".attention.head_count_kv": 2}, {"blk.0.ssm_dt.bias": A}),
    ),
    "mixtral": (  # from llama.cpp's own converter of 2023
        Layout("llama", {}, {f"blk.0.ffn_up.{number}.weight": A + number for number in (10, *range(10))}),
        Layout("llama", {}, {"blk.0.ffn_up_exps.weight": np.stack([A + number for number in range(11)])}),
    ),
}


def half(values):
    return values.shape, 1, values.astype(np.float16).tobytes()


def _projector(architecture, metadata, kind, settings, mean, deviation, tensors):
    """`tensors` maps Ollama's names to libmtmd's, or is two dicts of tensors by those names."""
    if isinstance(tensors, dict):
        values = [numbers(4, 2, first=number) for number in range(len(tensors))]
        tensors = [dict(zip(names, values, strict=True)) for names in (tensors, tensors.values())]
    sizes = {".vision.block_count": 2, ".vision.patch_size": 2, ".vision.attention.head_count": 3}
    expected = {f"clip{key}": value for key, value in sizes.items()} | settings
    expected |= {"general.type": "mmproj", "clip.has_vision_encoder": True, "clip.projector_type": kind}
    expected |= {"clip.vision.projection_dim": 64, "clip.vision.attention.layer_norm_epsilon": 1e-6}
    expected |= {"clip.vision.image_mean": np.float32(mean), "clip.vision.image_std": np.float32(deviation)}
    return (
        Layout(architecture, sizes | {".embedding_length": 64, MODEL: "gpt2"} | metadata, TEXT | tensors[0]),
        Layout("clip", expected, tensors[1]),
    )


_KERNEL = numbers(5, 3, 2, 2, 2)  # outputs, colours, frames, height, width
_NORMS = {f"v.blk.{layer}.norm1.weight": B + layer for layer in range(2)}

PROJECTORS = {
    "gemma3": _projector(
        "gemma3",
        {".vision.image_size": 896},
        "gemma3",
        {"clip.vision.image_size": 896, "clip.use_gelu": True, "clip.vision.feed_forward_length": 4},
        [0.5] * 3,
        [0.5] * 3,
        {
            "v.patch_embedding.weight": "v.patch_embd.weight",
            "v.position_embedding.weight": "v.position_embd.weight",
            "v.post_layernorm.bias": "v.post_ln.bias",
            "v.blk.0.layer_norm2.weight": "v.blk.0.ln2.weight",
            "v.blk.0.attn_output.weight": "v.blk.0.attn_out.weight",
            "v.blk.0.mlp.fc1.weight": "v.blk.0.ffn_up.weight",
            "v.blk.0.mlp.fc2.weight": "v.blk.0.ffn_down.weight",
            "mm.mm_input_projection.weight": "mm.input_projection.weight",
            "mm.mm_soft_emb_norm.weight": "mm.soft_emb_norm.weight",
        },
    ),
    "gemma4": _projector(
        "gemma4",
        {".vision.projector.scale_factor": 3},
        "gemma4v",
        {"clip.vision.image_size": 224, "clip.vision.projector.scale_factor": 3},
        [0] * 3,
        [1] * 3,
        (
            {"v.patch_embd.weight": half(A), "mm.input_projection.weight": B, "a.conv.weight": A, "mm.a.fc.bias": A},
            {"v.patch_embd.weight": A, "mm.input_projection.weight": B},
        ),
    ),
    "qwen2.5vl": _projector(
        "qwen25vl",
        {".vision.fullatt_block_indexes": ints(3, 7)},
        "qwen2.5vl_merger",
        {"clip.vision.image_size": 560, "clip.use_silu": True, "clip.vision.n_wa_pattern": 4},
        [0.48145466, 0.4578275, 0.40821073],
        [0.26862954, 0.26130258, 0.27577711],
        {
            "v.merger.ln_q.weight": "v.post_ln.weight",
            "v.merger.mlp.2.bias": "mm.2.bias",
            "v.patch_embd_0.weight": "v.patch_embd.weight",
            "v.patch_embd_1.weight": "v.patch_embd.weight.1",
        },
    ),
    "qwen3-vl": _projector(
        "qwen3vl",
        {".vision.deepstack_visual_indexes": ints(1)},
        "qwen3vl_merger",
        {"clip.vision.image_size": 6, "clip.use_gelu": True, "clip.vision.feed_forward_length": 4}
        | {"clip.vision.is_deepstack_layers": np.array([False, True])},
        [0.5] * 3,
        [0.5] * 3,
        (
            _NORMS
            | {"v.patch_embed.weight": half(_KERNEL.reshape(15, 2, 2, 2)), "v.pos_embed.weight": half(numbers(9, 5))}
            | {"v.blk.0.attn_q.weight": half(A), "v.blk.0.attn_k.weight": half(A + 1), "v.blk.0.attn_v.weight": A + 2}
            | {f"v.blk.0.attn_{letter}.bias": A[number] for number, letter in enumerate("qkv")}
            | {"v.blk.0.mlp.linear_fc1.weight": B, "v.merger.linear_fc2.weight": A, "v.merger.norm.bias": C}
            | {"v.deepstack_merger.0.linear_fc1.weight": A, "v.deepstack_merger.0.norm.bias": B},
            {name.replace("norm", "ln"): values for name, values in _NORMS.items()}
            | {"v.patch_embd.weight": _KERNEL[:, :, 0], "v.patch_embd.weight.1": _KERNEL[:, :, 1]}
            | {"v.position_embd.weight": numbers(9, 5)}
            | {"v.blk.0.attn_qkv.weight": np.concatenate([A, A + 1, A + 2]), "v.blk.0.attn_qkv.bias": A.ravel()}
            | {"v.blk.0.ffn_up.weight": B, "mm.2.weight": A, "v.post_ln.bias": C}
            | {"v.deepstack.1.fc1.weight": A, "v.deepstack.1.norm.bias": B},
        ),
    ),
    "llava": (
        Layout("clip", {".has_vision_encoder": True}, EYES),
        Layout("clip", {".has_vision_encoder": True, ".projector_type": "mlp"}, EYES),
    ),
}
