"""GenAI's serving features on SmolLM2. Each must give the plain pipeline's text, and be seen to take effect."""

import json

import openvino_genai as genai
import pytest

IN_F32 = {"INFERENCE_PRECISION_HINT": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0}
PASSAGE = (
    "The lighthouse keeper climbed the stairs each evening, trimmed the wick, wound the clockwork and wrote the "
    "weather in a green book. In winter the supply boat came only once a month, and he read each newspaper twice. "
)
PROMPTS = [f"{PASSAGE * 2}The lighthouse keeper", f"{PASSAGE * 2}In winter", "The capital of France is"]
NEW_TOKENS = 16


def greedy(**options):
    return genai.GenerationConfig(max_new_tokens=NEW_TOKENS, ignore_eos=True, apply_chat_template=False, **options)


def scheduler(**options):
    config = genai.SchedulerConfig()
    for name, value in options.items():
        setattr(config, name, value)
    return config


def run(pipeline, prompt, config):
    """The text that a continuous batching pipeline gives, and the number of steps that it takes."""
    handle, steps = pipeline.add_request(0, prompt, config), 0
    while pipeline.has_non_finished_requests():
        pipeline.step()
        steps += 1
    return pipeline.get_tokenizer().decode(handle.read_all()[0].generated_ids), steps


@pytest.fixture(scope="module")
def folder(exported):
    return exported("Q8_0", "CPU")


@pytest.fixture(scope="module")
def expected(folder):
    pipeline = genai.LLMPipeline(folder, "CPU", ATTENTION_BACKEND="SDPA", **IN_F32)
    return [str(pipeline.generate(prompt, greedy())) for prompt in PROMPTS]


@pytest.fixture(scope="module")
def server(folder):
    return genai.ContinuousBatchingPipeline(folder, scheduler(enable_prefix_caching=True), "CPU", IN_F32)


def test_a_cached_prefix_is_not_read_again(folder, expected):
    config = scheduler(enable_prefix_caching=True, max_num_batched_tokens=16)
    pipeline = genai.ContinuousBatchingPipeline(folder, config, "CPU", IN_F32)
    (first, cold_steps), (second, warm_steps) = (run(pipeline, prompt, greedy()) for prompt in PROMPTS[:2])
    assert [first, second] == expected[:2]
    assert warm_steps <= cold_steps - 4


def test_requests_of_different_lengths_share_a_batch(server, expected):
    results = server.generate(PROMPTS, [greedy()] * len(PROMPTS))
    assert [result.m_generation_ids[0] for result in results] == expected


def test_structured_output_follows_a_json_schema(server):
    properties = {"city": {"enum": ["Paris", "Rome"]}, "is_capital": {"type": "boolean"}}
    schema = {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}
    config = server.get_config()
    config.max_new_tokens = 60
    config.structured_output_config = genai.StructuredOutputConfig(json_schema=json.dumps(schema))
    [result] = server.generate(["Which city is the capital of France?"], [config])
    answer = json.loads(result.m_generation_ids[0])
    assert (answer["city"], type(answer["is_capital"])) == ("Paris", bool)


def test_prompt_lookup_copies_from_the_prompt(folder, expected):
    pipeline = genai.ContinuousBatchingPipeline(folder, scheduler(), "CPU", IN_F32 | {"prompt_lookup": True})
    text, steps = run(pipeline, PROMPTS[0], greedy(num_assistant_tokens=4, max_ngram_size=3))
    assert text == expected[0]
    assert steps < NEW_TOKENS / 2


def test_a_second_export_drafts_for_the_first(folder, exported, expected):
    draft = genai.draft_model(exported("Q4_0", "CPU"), "CPU", **IN_F32)
    pipeline = genai.LLMPipeline(folder, "CPU", draft_model=draft, **IN_F32)
    result = pipeline.generate(PROMPTS[:1], greedy(num_assistant_tokens=4))
    assert result.texts == expected[:1]
    assert result.extended_perf_metrics.get_num_accepted_tokens() > 0


def test_the_folder_has_what_model_server_reads(folder):
    models = [
        f"openvino_{name}.{suffix}" for name in ("model", "tokenizer", "detokenizer") for suffix in ("xml", "bin")
    ]
    assert {*models, "generation_config.json"} <= {path.name for path in folder.iterdir()}
    # It takes these two as plain strings, and hands them to the template.
    config = json.loads((folder / "tokenizer_config.json").read_bytes())
    assert (config["bos_token"], config["eos_token"]) == ("<|im_start|>", "<|im_end|>")
    assert "<|im_start|>" in (folder / "chat_template.jinja").read_text("utf-8")
