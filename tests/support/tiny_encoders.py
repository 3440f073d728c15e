"""Tiny embedding and reranking models, each with the tensors and metadata that llama.cpp's converter gives its kind."""

from dataclasses import dataclass, field, replace
from unittest import mock

import numpy as np

from tests.support.gguf_bytes import edited
from tests.support.tiny_architectures import (
    ARCHITECTURES,
    EXPERTS,
    FULL_ATTENTION,
    GATED,
    HEADS,
    HIDDEN,
    NORMS,
    OUTPUT,
    PLAIN,
    WIDTH,
    Architecture,
    norms,
    with_biases,
)
from tests.support.tiny_models import VOCABULARY, write_tiny_model

MEAN, CLS, LAST, RANK = 1, 2, 3, 4
RERANK_TEMPLATE = "<|im_start|>Judge.\n<Query>: {query}\n<Document>: {document}<|im_end|>\n"

_BOTH_WAYS = {"attention.head_count_kv": HEADS, "attention.causal": False}
_LATE_NORMS = with_biases(norms("attn_output_norm", "layer_output_norm"))
_QKV = {"attn_qkv": (3 * WIDTH, WIDTH)} | OUTPUT
_FUSED_GATE = PLAIN | {"ffn_up": (2 * HIDDEN, WIDTH)}
_EXPERTS = {"ffn_gate_inp": (EXPERTS, WIDTH)} | {f"{name}_exps": (EXPERTS, *shape) for name, shape in PLAIN.items()}
_EMBEDDINGS = with_biases(norms("token_embd_norm")) | {"token_types": (2, WIDTH)}
_ENCODERS = {
    "bert": replace(ARCHITECTURES["bert"], settings=_BOTH_WAYS),
    "nomic-bert": Architecture([_LATE_NORMS | _QKV | GATED] * 2, _BOTH_WAYS | {"rope.freq_base": 1000.0}, _EMBEDDINGS),
    "nomic-bert-moe": Architecture(
        [_LATE_NORMS | with_biases(_QKV) | mixer for mixer in (with_biases(PLAIN), _EXPERTS)],
        _BOTH_WAYS | {"moe_every_n_layers": 2, "expert_count": EXPERTS, "expert_used_count": 2},
        _EMBEDDINGS,
    ),
    "jina-bert-v2": Architecture(
        [_LATE_NORMS | with_biases(FULL_ATTENTION) | _FUSED_GATE | {"ffn_down.bias": (WIDTH,)}] * 2,
        _BOTH_WAYS,
        _EMBEDDINGS,
    ),
    "jina-bert-v3": Architecture([_LATE_NORMS | with_biases(_QKV | PLAIN)] * 2, _BOTH_WAYS, _EMBEDDINGS),
    "modern-bert": Architecture(
        [norms("ffn_norm") | _QKV | _FUSED_GATE, NORMS | _QKV | _FUSED_GATE],
        _BOTH_WAYS | {"attention.sliding_window": 8, "attention.sliding_window_pattern": 3},
        norms("token_embd_norm", "output_norm"),
    ),
    "neo-bert": Architecture([NORMS | _QKV | _FUSED_GATE] * 2, _BOTH_WAYS, norms("enc.output_norm")),
    "eurobert": Architecture([NORMS | FULL_ATTENTION | GATED] * 2, _BOTH_WAYS),
    "gemma-embedding": ARCHITECTURES["gemma3"],
}

_FRAMED = {"tokenizer.ggml.add_bos_token": True, "tokenizer.ggml.add_eos_token": True}
_PIECES = [*"▁abcdefghijklmnopqrstuvwxyz.,?", "▁the", "▁is", "at", "in"]
_UNIGRAM = {
    f"tokenizer.ggml.{key}": value
    for key, value in {
        "model": "t5",
        "pre": "default",
        "merges": None,
        "tokens": ["<s>", "<pad>", "</s>", "<unk>", *_PIECES, *map(chr, range(0x400, 0x400 + VOCABULARY))][:VOCABULARY],
        "scores": -1 - np.arange(VOCABULARY, dtype=np.float32) / 100,
        "token_type": np.array([3, 3, 3, 2] + [1] * (VOCABULARY - 4), np.int32),
        "add_space_prefix": True,
        "add_sep_token": True,
        "bos_token_id": 0,
        "padding_token_id": 1,
        "eos_token_id": 2,
        "seperator_token_id": 2,
        "unknown_token_id": 3,
    }.items()
} | _FRAMED


@dataclass
class Encoder:
    """`pooling` is None where the file states none. `settings` lack the architecture's prefix, `metadata` nothing."""

    kind: str
    pooling: int | None
    settings: dict = field(default_factory=dict)
    tensors: dict = field(default_factory=dict)
    metadata: dict = field(default_factory=lambda: _FRAMED)


_ONE_TYPE = {"token_types.weight": (1, WIDTH)}
_ROBERTA = _UNIGRAM | {"tokenizer.ggml.token_type_count": 1}
_DENSE = {"cls.weight": (WIDTH, WIDTH)}
_SCORE = {"cls.output.weight": (1, WIDTH), "cls.output.bias": (1,)}
_MODERN_HEAD = _DENSE | {"cls.norm.weight": (WIDTH,)}
_WITH_EOS = {"tokenizer.ggml.add_eos_token": True}

EMBEDDERS = {
    "bert": Encoder("bert", MEAN),
    "xlm-roberta": Encoder("bert", CLS, tensors=_ONE_TYPE, metadata=_ROBERTA),
    "nomic-bert": Encoder("nomic-bert", MEAN),
    "nomic-bert-moe": Encoder("nomic-bert-moe", MEAN),
    "jina-bert-v2": Encoder("jina-bert-v2", MEAN),
    "jina-bert-v3": Encoder("jina-bert-v3", MEAN),
    "modern-bert": Encoder("modern-bert", CLS),
    "modern-bert-masked-lm": Encoder("modern-bert", MEAN, tensors=_MODERN_HEAD),
    "neo-bert": Encoder("neo-bert", CLS),
    "eurobert": Encoder("eurobert", LAST),
    "gemma-embedding": Encoder(
        "gemma-embedding",
        MEAN,
        {"dense_2_feat_in": WIDTH, "dense_2_feat_out": 512, "dense_3_feat_in": 512, "dense_3_feat_out": WIDTH},
        {"dense_2.weight": (512, WIDTH), "dense_3.weight": (WIDTH, 512)},
    ),
    "qwen3": Encoder("qwen3", LAST, metadata=_WITH_EOS),
    "qwen3-both-ways": Encoder("qwen3", MEAN, {"attention.causal": False}),
    "llama": Encoder("llama", LAST, tensors={"output.weight": (VOCABULARY, WIDTH)}),
    "lfm2": Encoder("lfm2", LAST),
    "qwen35": Encoder("qwen35", LAST),
    "granitehybrid": Encoder("granitehybrid", MEAN),
}
RERANKERS = {
    "xlm-roberta-reranker": Encoder(
        "bert", None, tensors=_ONE_TYPE | _DENSE | {"cls.bias": (WIDTH,)} | _SCORE, metadata=_ROBERTA
    ),
    "modern-bert-reranker": Encoder("modern-bert", None, tensors=_MODERN_HEAD | _SCORE),
    "qwen3-reranker": Encoder(
        "qwen3",
        RANK,
        {"classifier.output_labels": ["yes", "no"]},
        {"cls.output.weight": (2, WIDTH)},
        {"tokenizer.chat_template.rerank": RERANK_TEMPLATE, "tokenizer.chat_templates": ["rerank"]},
    ),
}
# It has two token types, so llama.cpp's own scores are not the right ones.
BERT_RERANKER = Encoder("bert", None, tensors=_DENSE | {"cls.bias": (WIDTH,)} | _SCORE)


def write_tiny_encoder(path, encoder):
    settings = encoder.settings | ({"pooling_type": encoder.pooling} if encoder.pooling else {})
    with mock.patch.dict(ARCHITECTURES, _ENCODERS):
        write_tiny_model(path, encoder.kind, tied=True, settings=settings, tensors=encoder.tensors)
    path.write_bytes(edited(path, encoder.metadata))
    return path
