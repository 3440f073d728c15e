"""SmolLM2-135M-Instruct, from GGUF to answers in LLMPipeline."""

from itertools import product

import openvino_genai as genai
import pytest

from tests.support.marks import thorough

QUESTION = "What is the capital of France?"
LIMIT = 100
BACKENDS = {
    "PA": ("CPU", {"ATTENTION_BACKEND": "PA"}),
    "SDPA": ("CPU", {"ATTENTION_BACKEND": "SDPA"}),
    "NPUW": ("NPU", {"NPUW_DEVICES": "CPU", "MAX_PROMPT_LEN": 64, "MIN_RESPONSE_LEN": 128}),
}
# Whatever the processor, so that a batch and its rows round alike.
EXACTLY = {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0}


def cases():
    """Each file type and each backend of each device always runs, but not each combination."""
    always = {("Q4_0", "CPU"), ("Q8_0", "CPU"), ("Q4_K_M", "GPU"), ("Q8_0", "NPU")}
    for file_type, device, backend in product(("Q4_0", "Q4_K_M", "Q8_0"), ("CPU", "GPU", "NPU"), BACKENDS):
        if backend != "NPUW" or device == "NPU":
            yield (pytest.param if (file_type, device) in always else thorough)(file_type, device, backend)


@pytest.mark.parametrize(("file_type", "device", "backend"), list(cases()))
def test_it_answers_and_stops_by_itself(exported, file_type, device, backend):
    runs_on, properties = BACKENDS[backend]
    pipeline = genai.LLMPipeline(exported(file_type, device), runs_on, **properties)
    # Asked plainly, it may go on about Paris for as long as it likes, depending on the processor's rounding.
    result = pipeline.generate([f"{QUESTION} Answer in one word."], max_new_tokens=LIMIT)
    assert "Paris" in result.texts[0]
    assert result.perf_metrics.get_num_generated_tokens() < LIMIT


@pytest.fixture(scope="module", params=["PA", "SDPA"])
def pipeline(request, exported):
    return genai.LLMPipeline(exported(), "CPU", ATTENTION_BACKEND=request.param, **EXACTLY)


@pytest.mark.parametrize("backend", ["PA", "SDPA"])
def test_a_second_turn_goes_on_from_the_first(exported, backend):
    # A pipeline of its own, as one that has taken a history takes no plain text any more.
    pipeline = genai.LLMPipeline(exported(), "CPU", ATTENTION_BACKEND=backend, **EXACTLY)
    history = genai.ChatHistory([{"role": "user", "content": "My name is Ada. Say hello."}])
    history.append({"role": "assistant", "content": pipeline.generate(history, max_new_tokens=12).texts[0]})
    history.append({"role": "user", "content": "What is my name?"})
    continued = pipeline.generate(history, max_new_tokens=12).texts
    pipeline.generate(genai.ChatHistory([{"role": "user", "content": QUESTION}]), max_new_tokens=1)
    from_scratch = pipeline.generate(genai.ChatHistory(history.get_messages()), max_new_tokens=12).texts
    assert continued == from_scratch
    assert "Ada" in continued[0]


def test_streaming_gives_the_answer_in_pieces(pipeline):
    pieces = []
    answer = pipeline.generate(QUESTION, streamer=pieces.append)
    assert "".join(pieces) == answer
    assert len(pieces) > 3


def test_a_padded_batch_answers_as_its_rows_do(pipeline):
    prompts = [QUESTION, "Hi", "In one short sentence, please, and in plain words: why is the sky blue by day?"]
    alone = [pipeline.generate(prompt, max_new_tokens=12) for prompt in prompts]
    assert pipeline.generate(prompts, max_new_tokens=12).texts == alone


def test_beam_search_finds_distinct_right_answers(pipeline):
    result = pipeline.generate([QUESTION], num_beams=3, num_return_sequences=3, max_new_tokens=12)
    assert len(set(result.texts)) == 3
    assert all("Paris" in text for text in result.texts)
