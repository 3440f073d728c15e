"""The command on SmolLM2, with llama.cpp's server as the oracle."""

import json

import pytest

from benchmarks import servers
from tests.server.harness import TOOLS, Server

CAPITAL = [{"role": "user", "content": "What is the capital of France?"}]
PARTS = [{"type": "text", "text": text} for text in ("Count from one", "to five.")]
ANSWER = {"type": "object", "properties": {"capital": {"type": "string"}}, "required": ["capital"]}
REQUESTS = [
    {"messages": CAPITAL},
    {"messages": CAPITAL, "stop": "pital"},
    {"messages": CAPITAL, "max_tokens": 3},
    {"messages": [{"role": "developer", "content": "Be brief."}, *CAPITAL]},
    {"messages": [{"role": "user", "content": PARTS}], "max_tokens": 2},
    {"messages": [*CAPITAL, {"role": "assistant", "content": "Paris."}, {"role": "user", "content": "And of Italy?"}]},
]


@pytest.fixture(scope="module")
def served(exported):
    with servers.ours(exported(), "--property", "INFERENCE_PRECISION_HINT=f32") as (url, _):
        yield Server(url, None, "none")


def test_the_answers_are_llama_servers(served, sample):
    def answers(server):
        replies = [server.chat(**{"temperature": 0, "max_tokens": 7} | request) for request in REQUESTS]
        return [(x.choices[0].message.content, x.choices[0].finish_reason, x.usage.total_tokens) for x in replies]

    if not (program := servers.llama_server_program()):
        pytest.skip("It needs llama-server, or micromamba to install it")
    with servers.llama_cpps(program, sample("Q8_0"), "--ctx-size", "512", "--threads", "1") as (url, _):
        assert answers(served) == answers(Server(url, None, "none"))


def test_a_seed_gives_the_same_answer_once_its_prompt_is_cached(served):
    story = [{"role": "user", "content": "Tell me a story about a lighthouse, a gull and a storm. " * 4}]
    assert served.says(story, seed=7, temperature=1.5, max_tokens=24) == served.says(
        story, seed=7, temperature=1.5, max_tokens=24
    )


def test_a_schema_and_a_required_call(served):
    wanted = {"type": "json_schema", "json_schema": {"name": "answer", "schema": ANSWER}}
    assert "capital" in json.loads(served.says(CAPITAL, response_format=wanted, temperature=0, max_tokens=60))
    called = served.chat(
        CAPITAL, tools=TOOLS, tool_choice="required", parallel_tool_calls=False, temperature=0, max_tokens=80
    )
    assert "city" in json.loads(called.choices[0].message.tool_calls[0].function.arguments)


@pytest.mark.parametrize("device", ["CPU", "NPU"])
def test_from_a_gguf_to_an_answer(sample, exported, device):
    """The NPU's export is made beforehand, without the calibration that the command would spend a minute on."""
    on_npu = "--property", "NPUW_DEVICES=CPU", "--property", "CACHE_DIR=", "--max-prompt", "128"
    arguments = (sample("Q8_0"),) if device == "CPU" else (exported("Q8_0", "NPU"), *on_npu)
    with servers.ours(*arguments) as (url, _):
        assert "Paris" in Server(url, None, "none").says(CAPITAL, temperature=0, max_tokens=12)
