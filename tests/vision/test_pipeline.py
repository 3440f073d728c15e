"""Each family through a stock VLMPipeline: it writes libmtmd's tokens, with libmtmd's probabilities."""

import numpy as np
import openvino_genai as genai
import pytest
from PIL import Image

from gguf2ir.npu.properties import for_vlm
from tests.lower.harness import EXACT, NPU_ON_CPU
from tests.vision.pairs import FAMILIES, TWO_IMAGES, answers, generate, write_pair

# In log probability. A wrong position or mask causes 0.1 or more.
ON_THE_CPU, WITH_F16_CACHE = 1e-3, 2e-2
EXACT_FOR_NPU = 'version = 1\nextends = "cpu"\ndevice = "NPU"\n'


def chat(pipeline, pair):
    """An image, a question about it, and another image in a later turn."""
    history, tokenizer, images = genai.ChatHistory(), pipeline.get_tokenizer(), [pair.image(0), pair.image(1)]
    for text, new in (("See <ov_genai_image_0>.", images[:1]), ("Why?", []), ("And <ov_genai_image_1>?", images[1:])):
        history.append({"role": "user", "content": text})
        tokens, log_probability = generate(pipeline, history, new, count=4)
        yield tokenizer.apply_chat_template(history, add_generation_prompt=True), images, tokens, log_probability
        history.append({"role": "assistant", "content": tokenizer.decode(tokens)})


@pytest.mark.parametrize(
    "family", [name for name in FAMILIES if name != "smolvlm"]
)  # That is tried with its real weights.
def test_with_the_default_backend(tmp_path, family):
    pair = write_pair(tmp_path, family)
    pipeline = genai.VLMPipeline(pair.export(verify=False).output, "CPU", **EXACT)
    found = list(answers(pipeline, pair, "Only some text", TWO_IMAGES))
    if family not in ("internvl", "qwen2.5-vl", "gemma4", "gemma4-unified"):  # Another family has the same chat.
        found += chat(pipeline, pair)
    pair.assert_as_libmtmd(*found, tolerance=ON_THE_CPU)


@pytest.mark.parametrize("family", ["qwen2-vl", "qwen3-vl"])
def test_later_turns_have_the_right_positions_without_paged_attention(tmp_path, family):
    pair = write_pair(tmp_path, family)
    pipeline = genai.VLMPipeline(pair.export(verify=False).output, "CPU", ATTENTION_BACKEND="SDPA", **EXACT)
    pair.assert_as_libmtmd(*chat(pipeline, pair), tolerance=ON_THE_CPU)


def test_llava_sees_the_whole_of_an_image_that_is_not_square(tmp_path):
    pair = write_pair(tmp_path, "llava")
    pipeline = genai.VLMPipeline(pair.export(verify=False).output, "CPU", **EXACT)
    side = len(pair.image(0))
    for size in ((40, 160), (90, 11)):
        image = np.random.default_rng(0).integers(256, size=(*size, 3), dtype=np.uint8)
        stretched = np.array(Image.fromarray(image).resize((side, size[0])).resize((side, side)))  # in GenAI's order
        (tokens, log_probability), expected = (generate(pipeline, "See?", [each]) for each in (image, stretched))
        assert (tokens, log_probability) == (expected[0], pytest.approx(expected[1], abs=ON_THE_CPU))


def test_an_image_across_the_chunks_of_a_scheduler(tmp_path):
    pair, scheduler = write_pair(tmp_path, "qwen3-vl"), genai.SchedulerConfig()
    scheduler.max_num_batched_tokens = 24
    pipeline = genai.VLMPipeline(pair.export(verify=False).output, "CPU", scheduler_config=scheduler, **EXACT)
    pair.assert_as_libmtmd(*answers(pipeline, pair, TWO_IMAGES), tolerance=ON_THE_CPU)


def test_a_window_shorter_than_an_image_leaves_paged_attention_out(tmp_path):
    """Gemma 3 then runs on SDPA, where GenAI gives its first new token the position of the prompt's last."""
    pair = write_pair(tmp_path, "gemma3", settings={"attention.sliding_window": 8})
    result = pair.export(verify=False)
    assert "shorter than an image" in result.backends["pa"]["note"]
    pipeline = genai.VLMPipeline(result.output, "CPU", **EXACT)
    pair.assert_as_libmtmd(*answers(pipeline, pair, TWO_IMAGES), *chat(pipeline, pair), tolerance=ON_THE_CPU)


@pytest.mark.parametrize("family", ["gemma3", "qwen3-vl", "qwen3.5", "gemma4"])
def test_in_the_npu_pipeline_with_a_prompt_longer_than_a_chunk(tmp_path, family):
    (profile := tmp_path / "exact.toml").write_text(EXACT_FOR_NPU)
    pair = write_pair(tmp_path, family)
    result = pair.export(profile=profile, verify=False)
    sizes = {"MAX_PROMPT_LEN": 640 if family == "gemma4" else 192, "NPUW_LLM_PREFILL_CHUNK_SIZE": 32}
    properties = for_vlm("NPU", NPU_ON_CPU | sizes | result.backends["npu"]["properties"])
    properties["DEVICE_PROPERTIES"]["AUTO"] = {"EXECUTION_MODE_HINT": "ACCURACY"}  # The encoder might use bf16.
    pipeline = genai.VLMPipeline(result.output, "NPU", **properties)
    found = list(answers(pipeline, pair, "Only some text", TWO_IMAGES))
    if result.backends["pa"]["supported"]:  # The same folder, on a machine without an NPU
        found += answers(genai.VLMPipeline(result.output, "CPU", ATTENTION_BACKEND="PA", **EXACT), pair, TWO_IMAGES)
    pair.assert_as_libmtmd(*found, *(chat(pipeline, pair) if family != "gemma4" else ()), tolerance=WITH_F16_CACHE)
