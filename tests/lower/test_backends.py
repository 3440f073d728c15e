"""Each of GenAI's backends is right, or fails to load, and the export says which."""

from dataclasses import replace

import numpy as np
import openvino as ov
import openvino_genai as genai
import pytest

from gguf2ir.lift import masks
from tests.lower.harness import EXACT, errors, make_pair, tokens
from tests.lower.test_architectures import GENERATING

BEYOND_PAGED_ATTENTION = {
    "gemma2": "capped",
    "mamba": "no attention",
    "granitehybrid": "state space",
    "minimax-01": "state space",
}
HYBRIDS = ["lfm2", "qwen35", "granitehybrid", "minimax-01"]


@pytest.mark.parametrize("kind", GENERATING)
def test_the_stateful_backend_forgets_one_request_before_the_next(pair, kind):
    model = pair(kind)
    assert model.regrets(model.pipeline("sdpa"), tokens(20), tokens(11)).max() < 0.01


@pytest.mark.parametrize("kind", [kind for kind in GENERATING if kind not in BEYOND_PAGED_ATTENTION])
def test_paged_attention_keeps_windows_slopes_sinks_and_states(pair, tmp_path, kind):
    model = make_pair(tmp_path, kind, paged_attention=True) if kind in HYBRIDS else pair(kind)
    assert model.part.lowered.backends["pa"].supported
    assert model.regrets(model.pipeline("pa"), tokens(20), tokens(11)).max() < 0.01


@pytest.mark.parametrize("kind", HYBRIDS)
def test_a_hybrid_answers_a_prompt_that_fills_the_prefix_cache_alike_each_time(pair, kind):
    pipeline, prompt = genai.LLMPipeline(pair(kind).folder, "CPU", **EXACT), tokens(256)[None]
    first, second = (pipeline.generate(ov.Tensor(prompt), max_new_tokens=8, ignore_eos=True, logprobs=1) for _ in "12")
    assert (second.tokens, second.scores) == (first.tokens, pytest.approx(first.scores, abs=1e-4))
    assert ("--paged-attention" in pair(kind).part.lowered.backends["pa"].note) == (kind not in BEYOND_PAGED_ATTENTION)


@pytest.mark.parametrize("cache", ["f32", "u8"])
def test_chunked_attention_is_exact_as_a_window_with_marked_keys(tmp_path, monkeypatch, cache):
    """Llama 4's chunks have 8,192 tokens, so shorter ones are compared with the NPU's form, which has a plain mask."""
    fit = masks._fit_mask
    monkeypatch.setattr(masks, "_fit_mask", lambda site: replace(fit(site), chunk=fit(site).chunk and 10))
    (tmp_path / "npu").mkdir()
    marked, plain = make_pair(tmp_path, "llama4"), make_pair(tmp_path / "npu", "llama4", device="NPU")
    properties, prompt = EXACT | {"KV_CACHE_PRECISION": cache}, tokens(35)
    assert np.median(errors(*plain.logits(prompt), *marked.logits(prompt, properties=properties))[10:]) < 1e-3
    pipeline = genai.LLMPipeline(marked.folder, "CPU", ATTENTION_BACKEND="PA", **properties)
    [answer] = pipeline.generate(ov.Tensor(prompt[None]), max_new_tokens=12, ignore_eos=True).tokens
    expected = plain.logits(np.append(prompt, answer))[0][-13:-1]
    assert (expected.max(axis=1) - expected[range(12), answer]).max() < 0.1 * expected.std()


def test_a_state_space_model_stays_off_paged_attention_even_if_that_is_asked_for(tmp_path):
    assert not make_pair(tmp_path, "granitehybrid", paged_attention=True).part.lowered.backends["pa"].supported


@pytest.mark.parametrize(("kind", "reason"), BEYOND_PAGED_ATTENTION.items())
def test_paged_attention_fails_to_load_what_it_cannot_express(pair, kind, reason):
    support = pair(kind).part.lowered.backends["pa"]
    assert not support.supported
    assert reason in support.note
    with pytest.raises(RuntimeError, match="ScaledDotProductAttention" if kind in ("mamba", "gemma2") else reason):
        pair(kind).pipeline("pa")
