"""The graphs that are spelled for the NPU give llama.cpp's logits, in its pipeline and on the other backends."""

from collections import Counter
from xml.etree import ElementTree

import numpy as np
import openvino as ov
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gguf2ir.graph import build, ops
from gguf2ir.lower.inputs import Inputs
from gguf2ir.lower.npu.masks import build_mask
from tests.lower.harness import EXACT, assert_agrees, make_pair, tokens
from tests.support.tiny_architectures import WIDTH


@pytest.mark.parametrize("kind", ["gpt2", "bloom", "qwen35", "granitehybrid", "llama4", "deepseek2", "minimax-01"])
def test_a_shallow_model_loads_in_the_npu_pipeline_and_agrees(tmp_path, kind):
    model = make_pair(tmp_path, kind, device="NPU")
    assert model.regrets(model.pipeline("npu"), tokens(20), tokens(11)).max() < 0.05


@pytest.mark.parametrize(("kind", "repeat"), [("gemma4", 1), ("qwen35", 3), ("granitehybrid", 6)])
def test_a_model_whose_layers_share_code_agrees(tmp_path, kind, repeat):
    model = make_pair(tmp_path, kind, device="NPU", repeat=repeat)
    assert model.regrets(model.pipeline("npu"), tokens(20), tokens(11)).max() < 0.05


@pytest.mark.parametrize(("kind", "repeat"), [("lfm2", 3), ("gemma3", 5), ("granitehybrid", 3)])
def test_a_prompt_in_chunks_agrees(tmp_path, kind, repeat):
    """Padding then lies between a state and its tokens, and layers with different masks share code."""
    model = make_pair(tmp_path, kind, device="NPU", repeat=repeat)
    pipeline = model.pipeline("npu", NPUW_LLM_PREFILL_CHUNK_SIZE=16)
    assert model.regrets(pipeline, tokens(17), tokens(34), tokens(47)).max() < 0.05


@pytest.mark.parametrize(("kind", "f16_between_parts"), [("lfm2", "NO"), ("qwen35", "YES")])
def test_a_wide_hybrid_is_cut_between_its_layers_and_agrees(tmp_path, monkeypatch, kind, f16_between_parts):
    """Without conversions to f16, the part between two layers has only its own ops."""
    monkeypatch.setattr("gguf2ir.lower.npu.periods._WIDE", WIDTH)
    model, plan = make_pair(tmp_path, kind, device="NPU", repeat=6), tmp_path / "plan.xml"
    settings = {"++NPUW_LLM_GENERATE_CONFIG": {"NPUW_ONLINE_DUMP_PLAN": str(plan)}, "NPUW_LLM_PREFILL_CHUNK_SIZE": 16}
    pipeline = model.pipeline("npu", NPUW_F16IC=f16_between_parts, **settings)
    assert model.regrets(pipeline, tokens(17), tokens(47)).max() < 0.05
    repeats = Counter(group.get("repeated") for group in ElementTree.parse(plan).iterfind(".//group[@repeated]"))
    assert list(repeats.values()) == [6, 6]


@pytest.mark.parametrize("kind", ["gemma3", "gemma4", "bloom", "gpt-oss"])
def test_paged_attention_finds_the_window_and_the_slopes(tmp_path, kind):
    model = make_pair(tmp_path, kind, device="NPU")
    assert model.regrets(model.pipeline("pa"), tokens(20), tokens(11)).max() < 0.01


@pytest.mark.parametrize("kind", ["granitehybrid", "minimax-01"])
def test_a_scan_carries_its_state_over_whole_and_partial_chunks(tmp_path, kind):
    model = make_pair(tmp_path, kind, device="NPU")
    assert not any(node.get_type_name() == "Loop" for node in model.part.lowered.model.get_ops())
    assert_agrees(model, tokens(600), tokens(310), context=1024)


def test_a_delta_net_carries_its_state_over_whole_and_partial_chunks(tmp_path):
    assert_agrees(make_pair(tmp_path, "qwen35", device="NPU"), tokens(300), tokens(140), context=512)


def test_only_an_export_for_the_npu_lists_it(pair):
    support = pair("lfm2").part.lowered.backends["npu"]
    assert not support.supported
    assert "--device NPU" in support.note


def mask_of(mask, slopes, real, new, precision):
    inputs = Inputs([build.token_ids()], stateful=True)
    model = ov.Model([build_mask(mask, slopes, inputs).output(0)], inputs.parameters)
    compiled = ov.Core().compile_model(model, "CPU", EXACT | {"INFERENCE_PRECISION_HINT": precision})
    ids = np.zeros((1, new), np.int64)
    return compiled([ids, real[None], ids, np.int32([0])])[0][0]


@settings(max_examples=25)
@given(
    past=st.sampled_from([0, 5, 300, 70_000]),
    gap=st.integers(0, 40),
    new=st.sampled_from([1, 7, 300]),
    window=st.sampled_from([None, 1, 8, 257, 4096]),
    chunk=st.sampled_from([None, 16, 8192]),
)
def test_the_mask_hides_padding_later_keys_and_those_out_of_reach(past, gap, new, window, chunk):
    real = np.repeat([1, 0, 1], [past, gap, new])
    key = real.cumsum() - 1
    query = key[-new:, None]
    visible = (real == 1) & (key <= query) & (query - key < (window or 2**31))
    visible &= key // (chunk or 2**31) == query // (chunk or 2**31)
    [added] = mask_of(ops.Mask(window=window, chunk=chunk), None, real, new + gap, "f32")
    assert (added[gap:][visible] == 0).all()
    assert (added[gap:][~visible] <= -30_000).all()
    assert (added.max(axis=1) == 0).all()  # no row is empty, those of padding included
    assert added.min() >= np.finfo(np.float16).min


def test_alibi_measures_distances_in_positions():
    real = np.repeat([1, 0, 1], [700, 9, 3])
    added = mask_of(ops.Mask(), (0.5, 0.125), real, 3, "f32")
    np.testing.assert_allclose(added[:, -1, real == 1], np.outer([0.5, 0.125], np.arange(-702, 1)))
