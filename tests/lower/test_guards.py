"""A graph that would answer wrongly raises an error instead, and its pipeline goes on working."""

import numpy as np
import openvino as ov
import openvino_genai as genai
import pytest

from gguf2ir.npu.properties import pipeline as pipeline_properties
from tests.lower.harness import EXACT, make_pair, tokens
from tests.vision.pairs import write_pair

LIMIT = 256  # llama.cpp rounds its context up to this, and chooses LongRoPE's factors by that.
BLOCKS = {"attention.indexer.top_k": LIMIT // 4, "attention.indexer.block_size": 4}
# The kind of model, how it is made, and words of the error.
REASONS = {
    "trained": ("llama", {"settings": {"context_length": LIMIT}}, "trained on no more"),
    "asked": ("llama", {"settings": {"context_length": 64}, "context_length": LIMIT}, "larger --context-length"),
    "shorter": ("bloom", {"settings": {"context_length": LIMIT}, "context_length": 32}, "trained on no more"),
    "hybrid": ("lfm2", {"settings": {"context_length": LIMIT}, "paged_attention": True}, "trained on no more"),
    "longrope": ("phi3", {"settings": {"rope.scaling.original_context_length": LIMIT}}, "short contexts"),
    "indexer": ("deepseek32", {"settings": {"attention.indexer.top_k": LIMIT}, "context_length": 64}, "choice of keys"),
    "blocks": ("llama", {"settings": BLOCKS}, "blocks of keys"),
    "learned": (
        "gpt2",
        {"settings": {"context_length": LIMIT}, "tensors": {"position_embd.weight": (LIMIT, 256)}},
        "no further positions",
    ),
}


def limited(folder, reason, **options):
    kind, usual, _ = REASONS[reason]
    return make_pair(folder, kind, **usual | options)


def generate(pipeline, prompt, count):
    settings = genai.GenerationConfig(max_new_tokens=count, ignore_eos=True)
    return pipeline.generate(ov.Tensor(prompt[None].copy()), settings).tokens[0]


@pytest.mark.parametrize("reason", REASONS)
def test_the_last_token_that_fits_is_right_and_the_next_is_an_error(tmp_path, reason):
    model, row = limited(tmp_path, reason), tokens(2 * LIMIT)
    for backend in ("sdpa", "pa"):
        pipeline = model.pipeline(backend)
        for prompt, count in ((row, 1), (row[: LIMIT + 1], 1), (row[: LIMIT - 3], 5)):
            with pytest.raises(RuntimeError, match=f"limited to {LIMIT} tokens .*{REASONS[reason][2]}"):
                generate(pipeline, prompt, count)
        # PagedAttention takes most of this prompt from what the failed ones left in its prefix cache.
        answer = generate(pipeline, row[: LIMIT - 11], 12)
        [expected] = model.expected(np.append(row[: LIMIT - 11], answer[:-1]), context=LIMIT)
        assert answer == expected[-12:].argmax(axis=1).tolist()


def test_a_model_without_attention_has_no_limit(tmp_path):
    model = make_pair(tmp_path, "mamba", settings={"context_length": 32})
    assert model.regrets(model.pipeline("sdpa"), tokens(40)).max() < 0.01


def test_longrope_whose_two_sets_of_factors_are_one_keeps_its_whole_context(tmp_path):
    factors = dict.fromkeys(("rope_factors_long.weight", "rope_factors_short.weight"), np.full(24, 2, np.float32))
    model = limited(tmp_path, "longrope", tensors=factors)
    assert model.part.facts()["context_length"] == 1024
    assert model.regrets(model.pipeline("pa"), tokens(300)).max() < 0.01


def test_an_embedder_refuses_a_text_beyond_its_positions(tmp_path):
    compiled = (model := make_pair(tmp_path, "bert")).compiled()
    ids = np.ones((1, model.part.facts()["context_length"] + 1), np.int64)
    assert np.isfinite(compiled([ids[:, 1:], ids[:, 1:]])[0]).all()
    with pytest.raises(RuntimeError, match="no further positions"):
        compiled([ids, ids])


@pytest.mark.parametrize("reason", ["longrope", "learned"])
def test_the_npu_pipeline_loads_no_cache_beyond_the_limit(tmp_path, reason):
    model = limited(tmp_path, reason, device="NPU")
    assert model.part.lowered.backends["npu"].most_tokens == LIMIT
    with pytest.raises(RuntimeError, match=f"limited to {LIMIT} tokens .*MAX_PROMPT_LEN"):
        model.pipeline("npu", MIN_RESPONSE_LEN=LIMIT - 63)
    pipeline, prompt = model.pipeline("npu", MIN_RESPONSE_LEN=LIMIT - 64), tokens(20)
    answer = generate(pipeline, prompt, 12)
    [expected] = model.expected(np.append(prompt, answer[:-1]), context=LIMIT)
    assert answer == expected[-12:].argmax(axis=1).tolist()


def test_past_the_trained_context_the_npu_pipeline_is_right_and_the_cpu_raises(tmp_path):
    model = limited(tmp_path, "trained", device="NPU")
    assert model.regrets(model.pipeline("npu", MAX_PROMPT_LEN=320), tokens(300)).max() < 0.05
    with pytest.raises(RuntimeError, match="trained on no more"):
        generate(model.pipeline("pa"), tokens(320), 2)


@pytest.mark.parametrize("kind", ["lfm2", "qwen35"])
def test_a_token_that_the_prefix_cache_feeds_a_recurrent_layer_twice_is_an_error(tmp_path, kind):
    model, row = make_pair(tmp_path, kind, paged_attention=True), tokens(300)
    plain = genai.LLMPipeline(model.folder, "CPU", **EXACT)
    uncached = genai.LLMPipeline(model.folder, "CPU", scheduler_config=genai.SchedulerConfig(), **EXACT)
    for prompt in (row[:255], row[:255], row[:256]):
        assert generate(plain, prompt, 8) == generate(uncached, prompt, 8)
    for _ in range(3):
        with pytest.raises(RuntimeError, match="enable_prefix_caching"):
            generate(plain, row[:256], 8)


def test_the_npu_pipeline_does_not_load_two_way_images_for_a_prompt_in_chunks(tmp_path):
    folder = write_pair(tmp_path, "gemma3").export(device="NPU", quality="fast", verify=False).output
    properties = pipeline_properties(2048) | {"NPUW_DEVICES": "CPU"}
    with pytest.raises(RuntimeError, match="NPUW_LLM_PREFILL_HINT to STATIC"):
        ov.Core().compile_model(folder / "openvino_language_model.xml", "NPU", properties)
