"""RWKV, sparse attention, compressed caches and hashed n-grams give llama.cpp's logits."""

import numpy as np
import openvino as ov
import pytest

import gguf2ir
from gguf2ir.graph import ops
from tests.lower.harness import MAX_ERROR, assert_agrees, errors, make_pair, tokens
from tests.support.rare_architectures import KEPT, RARE_ARCHITECTURES
from tests.support.tiny_models import write_tiny_model

CHOICES = {"deepseek32": 2, "qwen4exp": 1, "deepseek4": 1, "deepseek41": 4}


@pytest.mark.parametrize("kind", RARE_ARCHITECTURES)
def test_a_padded_batch_has_llama_cpps_logits_in_the_prompt_and_after_it(pair, kind):
    assert pair(kind).count(ops.DroppedBlocks) == CHOICES.get(kind, 0)
    assert_agrees(pair(kind), tokens(41), tokens(22), tokens(5))


@pytest.mark.parametrize("kind", ["rwkv7", *CHOICES])
def test_genai_runs_it_statefully_and_cannot_load_it_for_paged_attention(pair, kind):
    model = pair(kind)
    assert model.regrets(model.pipeline("sdpa"), tokens(20), tokens(1)).max() < 0.01
    assert not model.part.lowered.backends["pa"].supported
    with pytest.raises(RuntimeError):
        model.pipeline("pa")


@pytest.mark.parametrize("kind", ["deepseek32", "deepseek4"])
def test_a_cache_that_genai_cuts_back_inside_a_block_goes_on_rightly(pair, kind):
    row, request = tokens(30), pair(kind).compiled().create_infer_request()

    def run(ids, start):
        end = start + len(ids)
        return request.infer([ids[None], np.ones((1, end), np.int64), np.arange(start, end)[None], np.int32([0])])[0][0]

    run(np.append(row[:14], tokens(9)), 0)
    for state in request.query_state():
        state.state = ov.Tensor(state.state.data[:, :, :14].copy())
    assert errors(pair(kind).expected(row)[0][14:], run(row[14:], 14)).max() < MAX_ERROR


def test_blocks_of_128_tokens_count_once_they_are_finished(tmp_path):
    model = make_pair(tmp_path, "deepseek4", settings={"attention.indexer.top_k": 512})
    assert model.count(ops.DroppedBlocks) == 0
    assert_agrees(model, tokens(258), tokens(130), context=512)


def test_the_end_of_text_cuts_n_grams_off(pair):
    assert_agrees(pair("qwen4exp"), np.array([7, 30, 31, 7, 32, 33, 34, 7, 7, 35, 7, 36, 37]))


def test_a_context_that_the_selection_covers_keeps_paged_attention(tmp_path, pair):
    assert f"--context-length {KEPT} " in pair("deepseek32").part.lowered.backends["pa"].note
    model = make_pair(tmp_path, "deepseek32", context_length=32, settings={"attention.indexer.top_k": 32})
    assert model.count(ops.BlockScores) == 0
    assert model.regrets(model.pipeline("pa"), tokens(20)).max() < 0.01


def test_a_selection_that_llama_cpp_leaves_out_of_the_trace_limits_the_context(tmp_path):
    blocks = {"attention.indexer.top_k": 16, "attention.indexer.block_size": 4}
    source = write_tiny_model(tmp_path / "model.gguf", settings=blocks)
    assert gguf2ir.inspect(source).context_length == 64
    assert "pass --context-length 64" in gguf2ir.inspect(source, context_length=65).refusal


@pytest.mark.parametrize(("kind", "file_type"), [("rwkv6", "Q4_K_M"), ("rwkv7", "Q8_0"), ("deepseek41", "Q8_0")])
def test_a_quantized_file_passes_the_exports_own_check(tmp_path, kind, file_type):
    result = gguf2ir.export(write_tiny_model(tmp_path / "model.gguf", kind, file_type), tmp_path / "out")
    assert result.verification["kl_divergence"] < 0.01
