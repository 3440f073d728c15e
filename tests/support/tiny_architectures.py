"""The settings and tensor shapes of tiny models, one for each mechanism that gguf2ir translates."""

from dataclasses import dataclass, field

VOCABULARY, WIDTH, HIDDEN, HEADS, KV_HEADS, HEAD, EXPERTS = 288, 256, 256, 4, 2, 64, 8


@dataclass
class Architecture:
    """`layers` and `outer` map tensor names to shapes. ".weight" is implied, and so are the embedding and the head."""

    layers: list[dict]
    settings: dict = field(default_factory=dict)
    outer: dict = field(default_factory=lambda: norms("output_norm"))


def norms(*names, size=WIDTH):
    return dict.fromkeys(names, (size,))


def with_biases(tensors):
    return tensors | {f"{name}.bias": shape[:-1] or shape for name, shape in tensors.items()}


def experts_settings(**more):
    return {"expert_count": EXPERTS, "expert_used_count": 2, "expert_feed_forward_length": HIDDEN} | more


NORMS = norms("attn_norm", "ffn_norm")
QK_NORMS = norms("attn_q_norm", "attn_k_norm", size=HEAD)
POST_NORMS = norms("post_attention_norm", "post_ffw_norm")
OUTPUT = {"attn_output": (WIDTH, HEADS * HEAD)}
ATTENTION = {"attn_q": (HEADS * HEAD, WIDTH)} | dict.fromkeys(("attn_k", "attn_v"), (KV_HEADS * HEAD, WIDTH)) | OUTPUT
FULL_ATTENTION = dict.fromkeys(("attn_q", "attn_k", "attn_v"), (HEADS * HEAD, WIDTH)) | OUTPUT
FUSED_ATTENTION = {"attn_qkv": ((HEADS + 2 * KV_HEADS) * HEAD, WIDTH)} | OUTPUT
LATENT_ATTENTION = {
    "attn_q_a": (256, WIDTH),
    "attn_q_b": (HEADS * 96, 256),
    "attn_kv_a_mqa": (128 + 32, WIDTH),
    "attn_k_b": (HEADS, 128, 64),
    "attn_v_b": (HEADS, HEAD, 128),
    "attn_q_a_norm": (256,),
    "attn_kv_a_norm": (128,),
} | OUTPUT
PLAIN = {"ffn_up": (HIDDEN, WIDTH), "ffn_down": (WIDTH, HIDDEN)}
GATED = PLAIN | {"ffn_gate": (HIDDEN, WIDTH)}
MIXTURE = {"ffn_gate_inp": (EXPERTS, WIDTH)} | {f"{name}_exps": (EXPERTS, *shape) for name, shape in GATED.items()}
SHARED_EXPERT = {f"{name}_shexp": shape for name, shape in GATED.items()}
PER_LAYER_INPUT = {"inp_gate": (32, WIDTH), "proj": (WIDTH, 32), "post_norm": (WIDTH,)}
CLASSIC_LAYER = with_biases(NORMS | FUSED_ATTENTION | PLAIN)
SHORT_CONVOLUTION = {
    "shortconv.in_proj": (3 * WIDTH, WIDTH),
    "shortconv.conv": (WIDTH, 3),
    "shortconv.out_proj": (WIDTH, WIDTH),
}
DELTA_NET = {
    "attn_qkv": (512, WIDTH),
    "attn_gate": (256, WIDTH),
    "ssm_conv1d": (512, 4),
    "ssm_alpha": (4, WIDTH),
    "ssm_beta": (4, WIDTH),
    "ssm_dt.bias": (4,),
    "ssm_a": (4,),
    "ssm_norm": (64,),
    "ssm_out": (WIDTH, 256),
}
LINEAR_ATTENTION = {"attn_qkv": (3 * WIDTH, WIDTH), "attn_gate": (WIDTH, WIDTH)} | norms("attn_norm_2") | OUTPUT
MAMBA = {
    "ssm_in": (1024, WIDTH),
    "ssm_conv1d": (512, 4),
    "ssm_conv1d.bias": (512,),
    "ssm_x": (16 + 2 * 16, 512),
    "ssm_dt": (512, 16),
    "ssm_dt.bias": (512,),
    "ssm_a": (512, 16),
    "ssm_d": (512,),
    "ssm_out": (WIDTH, 512),
}
MAMBA2 = {
    "ssm_in": (2 * 512 + 4 * 32 + 8, WIDTH),
    "ssm_conv1d": (512 + 4 * 32, 4),
    "ssm_conv1d.bias": (512 + 4 * 32,),
    "ssm_dt.bias": (8,),
    "ssm_a": (8, 1),
    "ssm_d": (8, 1),
    "ssm_norm": (2, 256),
    "ssm_out": (WIDTH, 512),
}


def state_space(inner, state, rank, groups):
    sizes = {"conv_kernel": 4, "inner_size": inner, "state_size": state, "time_step_rank": rank, "group_count": groups}
    return {f"ssm.{key}": size for key, size in sizes.items()}


ARCHITECTURES = {
    "llama": Architecture([NORMS | ATTENTION | GATED] * 2),
    "qwen3": Architecture([NORMS | QK_NORMS | ATTENTION | GATED] * 2),
    "phi3": Architecture(
        [NORMS | FUSED_ATTENTION | PLAIN | {"ffn_up": (2 * HIDDEN, WIDTH)}] * 2,
        {"rope.dimension_count": 48, "rope.scaling.original_context_length": 256, "rope.scaling.attn_factor": 1.2},
        norms("output_norm") | norms("rope_factors_long", "rope_factors_short", size=24),
    ),
    "gemma2": Architecture(
        [NORMS | POST_NORMS | ATTENTION | GATED] * 2,
        {"attention.sliding_window": 8, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 5.0},
    ),
    "gemma3": Architecture(
        [NORMS | POST_NORMS | QK_NORMS | ATTENTION | GATED] * 2,
        {"attention.sliding_window": 8, "attention.sliding_window_pattern": 2},
    ),
    "gemma4": Architecture(
        [NORMS | POST_NORMS | QK_NORMS | ATTENTION | GATED | PER_LAYER_INPUT] * 10,
        {
            "embedding_length_per_layer_input": 32,
            "attention.shared_kv_layers": 5,
            "attention.sliding_window": 8,
            "attention.sliding_window_pattern": [True, True, True, True, False] * 2,
            "attention.key_length_swa": HEAD,
            "attention.value_length_swa": HEAD,
        },
        norms("output_norm")
        | norms("rope_freqs", "per_layer_proj_norm", size=32)
        | {"per_layer_token_embd": (VOCABULARY, 320), "per_layer_model_proj": (320, WIDTH)},
    ),
    "granite": Architecture(
        [NORMS | ATTENTION | GATED] * 2, {"logit_scale": 4.0, "residual_scale": 0.5, "embedding_scale": 3.0}
    ),
    "gpt2": Architecture(
        [CLASSIC_LAYER] * 2, outer=with_biases(norms("output_norm")) | {"position_embd": (1024, WIDTH)}
    ),
    "bloom": Architecture([CLASSIC_LAYER] * 2, outer=with_biases(norms("output_norm", "token_embd_norm"))),
    "qwen3moe": Architecture([NORMS | QK_NORMS | ATTENTION | MIXTURE] * 2, experts_settings()),
    "gpt-oss": Architecture(
        [norms("attn_norm", "post_attention_norm") | with_biases(ATTENTION | MIXTURE) | {"attn_sinks": (HEADS,)}] * 2,
        experts_settings() | {"attention.sliding_window": 8},
    ),
    "llama4": Architecture(
        [NORMS | ATTENTION | GATED, NORMS | ATTENTION | MIXTURE | SHARED_EXPERT] * 2,
        experts_settings(interleave_moe_layer_step=2),
    ),
    "deepseek2": Architecture(
        [NORMS | LATENT_ATTENTION | GATED, NORMS | LATENT_ATTENTION | MIXTURE | SHARED_EXPERT],
        experts_settings(expert_shared_count=1, expert_group_count=2, expert_group_used_count=1, expert_gating_func=2)
        | {
            "leading_dense_block_count": 1,
            "expert_weights_scale": 2.5,
            "expert_weights_norm": True,
            "rope.dimension_count": 32,
            "attention.head_count_kv": 1,
            "attention.q_lora_rank": 256,
            "attention.kv_lora_rank": 128,
            "attention.key_length": 160,
            "attention.value_length": 128,
            "attention.key_length_mla": 96,
            "attention.value_length_mla": HEAD,
        },
    ),
    "lfm2": Architecture(
        [NORMS | SHORT_CONVOLUTION | GATED, NORMS | QK_NORMS | ATTENTION | GATED],
        {"attention.head_count_kv": [0, KV_HEADS], "shortconv.l_cache": 3},
        norms("token_embd_norm"),
    ),
    "qwen35": Architecture(
        [
            norms("attn_norm", "post_attention_norm") | mixer | GATED
            for mixer in (DELTA_NET, QK_NORMS | ATTENTION | {"attn_q": (2 * HEADS * HEAD, WIDTH)})
        ],
        state_space(inner=256, state=64, rank=4, groups=2)
        | {"full_attention_interval": 2, "rope.dimension_count": 16, "rope.dimension_sections": [3, 3, 2, 0]},
    ),
    "granitehybrid": Architecture(
        [NORMS | MAMBA2 | GATED, NORMS | ATTENTION | GATED],
        state_space(inner=512, state=32, rank=8, groups=2) | {"attention.head_count_kv": [0, KV_HEADS]},
    ),
    "minimax-01": Architecture(
        [NORMS | LINEAR_ATTENTION | MIXTURE, NORMS | ATTENTION | MIXTURE],
        experts_settings() | {"full_attention_interval": 2, "residual_scale": 1.5},
    ),
    "mamba": Architecture([norms("attn_norm") | MAMBA] * 2, state_space(inner=512, state=16, rank=16, groups=0)),
    "bert": Architecture(
        [with_biases(norms("attn_output_norm", "layer_output_norm") | FULL_ATTENTION | PLAIN)] * 2,
        {"attention.head_count_kv": HEADS, "attention.causal": False, "pooling_type": 1},
        with_biases(norms("token_embd_norm")) | {"position_embd": (1024, WIDTH), "token_types": (2, WIDTH)},
    ),
}
