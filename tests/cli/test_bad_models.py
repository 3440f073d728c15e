"""Each bad model gets one sentence with the cause and the next step, and leaves nothing behind."""

import re
import struct

import numpy as np
import psutil
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import gguf2ir
from tests.support.command import refuse
from tests.support.gguf_bytes import contents, edited, gguf_bytes
from tests.support.tiny_models import write_tiny_model

YARN = {"llama.rope.scaling.type": "yarn", "llama.rope.scaling.factor": 4.0}
FAULTS = {
    "empty": (lambda model: b"", "is empty; download"),
    "truncated": (lambda model: model.read_bytes()[:-1000], "cut short.*; download"),
    "web page": (lambda model: b"<!doctype html>", "web page.*; use"),
    "LFS pointer": (lambda model: b"version https://git-lfs.github.com/spec/v1\n", "LFS pointer.*; run"),
    "safetensors": (lambda model: struct.pack("<Q", 64) + b'{"lm_head"', "safetensors.*; get"),
    "old GGML": (lambda model: b"tjgg\3\0\0\0", "old GGML.*; get"),
    "big-endian": (lambda model: b"GGUF" + struct.pack(">IQQ", 3, 0, 0), "big-endian.*; get"),
    "projector": (lambda model: gguf_bytes({"general.architecture": "clip"}), "projector.*; give"),
    "importance matrix": (lambda model: gguf_bytes({"general.type": "imatrix"}), "importance matrix.*--imatrix"),
    "LoRA": (lambda model: edited(model, {"general.type": "adapter"}), "LoRA.*--lora"),
    "no weights": (lambda model: gguf_bytes(contents(model)[0], {}), "no weights.*--tokenizer-only"),
    "new architecture": (lambda model: edited(model, {"general.architecture": "llama9"}), "llama9.*upgrade"),
    "new pre-tokenizer": (lambda model: edited(model, {"tokenizer.ggml.pre": "novel"}), "novel.*upgrade"),
    "new type": (lambda model: edited(model, tensors={"output.weight": ((256,), 99, bytes(256))}), "99.*upgrade"),
    "wrong width": (lambda model: edited(model, {"llama.embedding_length": 512}), "wrong shape.*again"),
    "missing tensor": (lambda model: edited(model, tensors={"blk.1.attn_q.weight": None}), "attn_q.*again"),
    "extra tensor": (lambda model: edited(model, tensors={"extra": np.ones(4, "f4")}), "number of tensors.*again"),
    "no layers": (lambda model: edited(model, {"llama.block_count": 0}), "1 to 512 layers.*again"),
    "2,000 layers": (lambda model: edited(model, {"llama.block_count": 2000}), "1 to 512 layers.*again"),
    "llama.cpp aborts": (lambda model: edited(model, {"llama.expert_used_count": 1}), "llama.cpp stopped.*again"),
    "NaN weights": (
        lambda model: edited(model, tensors={"blk.1.ffn_up.weight": np.full((256, 256), np.nan, "f4")}),
        r"blk\.1\.ffn_up\.weight",
    ),
    "YaRN with base 1": (lambda model: edited(model, YARN | {"llama.rope.freq_base": 1.0}), "RoPE.*frequency base 1,"),
    "negative factor": (lambda model: edited(model, YARN | {"llama.rope.scaling.factor": -2.0}), "factor is -2.*again"),
    "negative base": (lambda model: edited(model, {"llama.rope.freq_base": -5.0}), "freq_base is -5.*again"),
    "NaN setting": (lambda model: edited(model, {"llama.attention.scale": float("nan")}), "scale is nan.*again"),
    "not causal": (lambda model: edited(model, {"llama.attention.causal": False}), "causal"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_export_refuses(tmp_path, tiny_gguf, fault):
    make, expected = FAULTS[fault]
    (source := tmp_path / "model.gguf").write_bytes(make(tiny_gguf))
    assert re.search(expected, refuse("export", source, tmp_path / "new" / "out"))
    assert list(tmp_path.iterdir()) == [source]
    assert not psutil.Process().children()


def test_a_context_past_the_learned_positions_is_refused(tmp_path):
    source = write_tiny_model(tmp_path / "model.gguf", "gpt2")
    assert "at most 1024" in refuse("export", source, tmp_path / "out", "--context-length", "1025")
    assert list(tmp_path.iterdir()) == [source]
    assert gguf2ir.inspect(source, context_length=1024).exportable


ODD_VALUES = st.sampled_from([None, 0, 1, 3, 2**31 - 1, -1.0, "", "text", True, [], np.zeros(2, np.int32)])


@settings(max_examples=12, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.data())
def test_any_metadata_is_inspected_or_refused_with_a_typed_error(tmp_path, tiny_gguf, data):
    keys = st.sampled_from(sorted(set(contents(tiny_gguf)[0]) - {"general.architecture"}))
    changes = data.draw(st.dictionaries(keys, ODD_VALUES, min_size=1, max_size=2))
    (source := tmp_path / "model.gguf").write_bytes(edited(tiny_gguf, changes))
    inspection = gguf2ir.inspect(source)
    assert inspection.exportable == (inspection.refusal is None)
