"""Tiny models for the tests of one mechanism each: RWKV, sparse attention, compressed caches and hashed n-grams."""

from dataclasses import replace

import numpy as np

from tests.support.tiny_architectures import (
    ARCHITECTURES,
    ATTENTION,
    DELTA_NET,
    EXPERTS,
    GATED,
    HEAD,
    HEADS,
    HIDDEN,
    MIXTURE,
    NORMS,
    QK_NORMS,
    SHARED_EXPERT,
    VOCABULARY,
    WIDTH,
    Architecture,
    experts_settings,
    norms,
    with_biases,
)

RANK, STREAMS, INDEX_HEADS, INDEX, KEPT = 32, 4, 32, 128, 6


def _prefixed(prefix, entries):
    return {prefix + name: value for name, value in entries.items()}


def _rwkv_models():
    square = dict.fromkeys(("key", "value", "receptance", "output"), (WIDTH, WIDTH))
    common = {"wkv.head_size": HEAD, "attention.head_count_kv": 0, "token_shift_count": 2}
    layer_norms = with_biases(norms("attn_norm", "attn_norm_2", "time_mix_ln"))
    outer = with_biases(norms("output_norm", "token_embd_norm"))
    channel_mix = {"key": (HIDDEN, WIDTH), "value": (WIDTH, HIDDEN), "lerp_k": (WIDTH,)}

    six = square | {"gate": (WIDTH, WIDTH), "w1": (5 * RANK, WIDTH), "w2": (5, WIDTH, RANK), "lerp_x": (WIDTH,)}
    six |= {"lerp_fused": (5, 1, 1, WIDTH), "decay": (WIDTH,), "decay_w1": (RANK, WIDTH), "decay_w2": (WIDTH, RANK)}
    six_settings = common | {"time_mix_extra_dim": RANK, "time_decay_extra_dim": RANK, "rescale_every_n_layers": 2}
    finch = _prefixed("time_mix_", six | {"first": (HEADS, HEAD)}) | layer_norms
    finch |= _prefixed("channel_mix_", channel_mix | {"lerp_r": (WIDTH,), "receptance": (WIDTH, WIDTH)})
    grouped = _prefixed("time_mix_", six | dict.fromkeys(("key", "value"), (2 * HEAD, WIDTH)))

    seven = square | norms("w0", "a0", "v0", "k_k", "k_a", "r_k") | {"lerp_fused": (6, 1, 1, WIDTH)}
    seven |= {f"{name}1": (RANK, WIDTH) for name in "wavg"} | {f"{name}2": (WIDTH, RANK) for name in "wavg"}
    ranks = ("decay", "iclr", "value_residual_mix", "gate")
    seven_settings = common | {f"attention.{name}_lora_rank": RANK for name in ranks}
    goose = _prefixed("time_mix_", seven) | layer_norms | _prefixed("channel_mix_", channel_mix)
    one_shift = {"token_shift_count": 1}
    return {
        "rwkv6": Architecture([finch] * 2, six_settings, outer),
        "rwkv6qwen2": Architecture(
            [grouped | NORMS | GATED] * 2, six_settings | one_shift | {"attention.head_count_kv": 2}
        ),
        "rwkv7": Architecture([goose] * 2, seven_settings, outer),
        "arwkv7": Architecture([_prefixed("time_mix_", seven) | NORMS | GATED] * 2, seven_settings | one_shift),
    }


_INDEXER = _prefixed("attention.indexer.", {"head_count": INDEX_HEADS, "key_length": INDEX, "top_k": KEPT})


def _ngram_settings(layers):
    """Multipliers whose products overflow 64 bits, and a table of its own prime size for each id."""
    sizes = np.array([53, 59, 61, 67, 71, 73, 79, 83][: 4 * len(layers)])
    hashes = {"layers": layers, "ngram_size": 3, "heads_per_ngram": 2, "head_vocab_sizes": sizes}
    hashes |= {"head_offsets": sizes.cumsum() - sizes}
    hashes |= {"layer_multipliers": np.random.default_rng(0).integers(2**60, 2**62, 3 * len(layers))}
    settings = _prefixed("ple.", hashes) | {"embedding_length_per_layer_input": HEAD}
    return settings, {"per_layer_token_embd": (int(sizes.sum()), HEAD)}


def _sparse_latent_attention():
    dense = ARCHITECTURES["deepseek2"]
    indexer = {"proj": (INDEX_HEADS, WIDTH), "attn_k": (INDEX, WIDTH), "attn_q_b": (INDEX_HEADS * INDEX, 256)}
    indexer = _prefixed("indexer.", indexer | with_biases(norms("k_norm", size=INDEX)))
    return replace(dense, layers=[layer | indexer for layer in dense.layers], settings=dense.settings | _INDEXER)


def _pooled_keys_and_ngrams():
    def streams(prefix):
        return _prefixed(prefix, {"norm": (STREAMS, WIDTH), "down": (RANK, 1024), "up": (1024, RANK)})

    common = MIXTURE | SHARED_EXPERT | {"ffn_gate_inp_shexp": (WIDTH,)} | streams("hc_attn_") | streams("hc_ffn_")
    common |= dict.fromkeys(("hc_attn_inject", "hc_ffn_inject"), (STREAMS, STREAMS * WIDTH))
    ngrams = {"key": (STREAMS * WIDTH, 4 * HEAD), "value": (WIDTH, 4 * HEAD), "conv1d": (STREAMS * WIDTH, 4)}
    ngrams |= dict.fromkeys(("norm_key", "norm_query", "norm_conv"), (STREAMS, WIDTH))
    indexer = {"q_proj": (INDEX_HEADS * INDEX, WIDTH), "k_proj": (INDEX, WIDTH)} | norms("q_norm", "k_norm", size=INDEX)
    attention = QK_NORMS | ATTENTION | {"attn_q": (2 * HEADS * HEAD, WIDTH)} | _prefixed("indexer.", indexer)
    settings, table = _ngram_settings([0])
    settings |= ARCHITECTURES["qwen35"].settings | experts_settings(expert_shared_feed_forward_length=HIDDEN) | _INDEXER
    settings |= {"hyper_connection.count": STREAMS, "hyper_connection.low_rank": RANK, "attention.indexer.top_k": 12}
    settings |= {"attention.compress_ratios": [0, 4], "ple.conv_kernel": 4, "ple.eos_token_id": 7}
    layers = [common | DELTA_NET | _prefixed("ple_", ngrams), common | attention]
    return Architecture(layers, settings, table | streams("output_hc_"))


def _compressed_models():
    def compressor(prefix, width, size):
        return _prefixed(prefix, {"kv": (width, WIDTH), "gate": (width, WIDTH), "norm": (size,)})

    def streams(prefix, mixes=24, scales=3):
        return _prefixed(prefix, {"fn": (mixes, STREAMS * WIDTH), "base": (mixes,), "scale": (scales,)})

    attention = {"q_a": (HEAD, WIDTH), "q_b": (HEADS * HEAD, HEAD), "kv": (HEAD, WIDTH), "sinks": (HEADS,)}
    attention |= {"output_a": (2 * RANK, 2 * HEAD), "output_b": (WIDTH, 2 * RANK)}
    window = _prefixed("attn_", attention | norms("q_a_norm", "kv_a_norm", size=HEAD)) | NORMS | MIXTURE | SHARED_EXPERT
    window |= streams("hc_attn_") | streams("hc_ffn_") | {"exp_probs_b.bias": (EXPERTS,)}
    indexer = {"indexer.proj": (INDEX_HEADS, WIDTH), "indexer.attn_q_b": (INDEX_HEADS * INDEX, HEAD)}
    settings = experts_settings(expert_shared_count=1, expert_weights_scale=1.5, expert_weights_norm=True) | _INDEXER
    settings |= {"expert_gating_func": 4, "swiglu_clamp_exp": 10.0, "swiglu_clamp_shexp": 10.0, "hash_layer_count": 0}
    settings |= _prefixed("hyper_connection.", {"count": STREAMS, "sinkhorn_iterations": 2, "epsilon": 1e-6})
    settings |= _prefixed("attention.", {"head_count_kv": 1, "q_lora_rank": HEAD, "sliding_window": 8})
    settings |= _prefixed("attention.", {"output_group_count": 2, "output_lora_rank": RANK})
    settings |= {"attention.compress_rope_freq_base": 1000.0, "rope.dimension_count": 32}

    overlapping = compressor("attn_compressor_", 2 * HEAD, HEAD) | compressor("indexer_compressor_", 2 * INDEX, INDEX)
    overlapping |= {"attn_compressor_ape": (4, 2 * HEAD), "indexer_compressor_ape": (4, 2 * INDEX)}
    plain = compressor("attn_compressor_", HEAD, HEAD)
    four = Architecture(
        [window | overlapping | indexer, window | plain | {"attn_compressor_ape": (128, HEAD)}],
        settings | {"attention.compress_ratios": [4, 128]},
        norms("output_norm") | streams("output_hc_", STREAMS, 1),
    )

    source = window | plain | indexer | {"indexer.attn_k": (INDEX, HEAD), "indexer.k_norm": (INDEX,)}
    ungated = {name: shape for name, shape in source.items() if name != "attn_compressor_gate"}
    ngrams = {"engram_kv": ((STREAMS + 1) * WIDTH, 4 * HEAD), "engram_gate": (STREAMS, WIDTH)}
    hashes, table = _ngram_settings([0, 2])
    sharing = {"compress_ratios": [2, 1, 1], "kv_source_layers": [0, 1], "indexer.source_layers": [0, 1, 2]}
    sharing |= _prefixed("indexer.candidate_", {"source_layer": np.int32(1), "top_k_blocks": 4, "block_size": 4})
    merged = {"engram.pad_token_id": 2, "engram.token_map": [token // 2 for token in range(VOCABULARY)]}
    later = Architecture(
        [source | ngrams, ungated, window | indexer | ngrams],
        settings | hashes | merged | _prefixed("attention.", sharing),
        norms("output_norm") | table,
    )
    return {"deepseek4": four, "deepseek41": later}


RARE_ARCHITECTURES = {
    **_rwkv_models(),
    **_compressed_models(),
    "deepseek32": _sparse_latent_attention(),
    "qwen4exp": _pooled_keys_and_ngrams(),
}
