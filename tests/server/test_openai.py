"""Chat and text completions through the real client, with each engine."""

import json
import re

import openai
import pytest

from tests.server.harness import COUNTED, FUNCTION, HELLO, TOOLS

MORE = [{"role": "user", "content": "More"}]


def streamed(server, messages=HELLO, **fields):
    with server.openai.chat.completions.stream(model="any", messages=messages, **fields) as stream:
        return stream.until_done().current_completion_snapshot


def test_an_answer_is_the_same_whole_and_streamed(each_server):
    whole = each_server.chat()
    chunks = list(each_server.chat(stream=True, stream_options={"include_usage": True}))
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks[:-1]) == COUNTED
    assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == (COUNTED, "stop")
    assert (chunks[0].choices[0].delta.role, chunks[-2].choices[0].finish_reason) == ("assistant", "stop")
    assert (chunks[-1].choices, chunks[-1].usage) == ([], whole.usage)
    assert whole.usage.completion_tokens == len(COUNTED.encode()) + 1


@pytest.mark.parametrize(
    ("fields", "text", "reason"),
    [
        ({"max_tokens": 6}, "12鑫3", "length"),
        ({"stop": "45"}, "12鑫3", "stop"),
        ({"stop": ["46", "8", "鑫4"]}, "12鑫34567", "stop"),
        ({"stop": "9!"}, COUNTED, "stop"),
        ({"stop": "34", "max_completion_tokens": 6}, "12鑫3", "length"),
    ],
)
def test_an_answer_ends_where_it_is_told_to(each_server, fields, text, reason):
    choice = each_server.chat(**fields).choices[0]
    assert (choice.message.content, choice.finish_reason) == (text, reason)


def test_a_call_its_result_and_the_next_answer(each_server):
    for called in (each_server.chat(tools=TOOLS), streamed(each_server, tools=TOOLS)):
        message = called.choices[0].message
        (call,) = message.tool_calls
        assert (called.choices[0].finish_reason, message.reasoning_content) == ("tool_calls", "Hm")
        assert (call.function.name, json.loads(call.function.arguments)) == ("get_weather", {"city": "Bern"})
        assert not message.content
    function = {"name": "get_weather", "arguments": call.function.arguments}
    sent_back = {"role": "assistant", "content": None, "tool_calls": [{"id": call.id, "function": function}]}
    answered = each_server.chat(
        [*HELLO, sent_back, {"role": "tool", "tool_call_id": call.id, "content": "9"}], tools=TOOLS
    )
    assert answered.choices[0].message.content == "Sun!"
    once = '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Bern"}}\n</tool_call>'
    rendered = f"Tools get_weather user Hello assistantA{once}<|im_end|>tool 9 assistantB"
    plain = each_server.http.post("/v1/completions", json={"prompt": rendered}).json()
    assert (plain["choices"][0]["text"], plain["usage"]) == ("Sun!", answered.usage.to_dict())


def test_a_call_that_is_cut_off_is_not_handed_over(server):
    choice = server.chat(tools=TOOLS, max_tokens=6).choices[0]
    assert (choice.finish_reason, choice.message.tool_calls, choice.message.content) == ("length", None, "")


def test_tool_choice(server):
    assert server.says(tools=TOOLS, tool_choice="none") == COUNTED
    clock = {"name": "now", "parameters": {"type": "object", "properties": {}, "additionalProperties": False}}
    choice = {"type": "function", "function": {"name": "now"}}
    forced = server.chat(tools=[*TOOLS, {"type": "function", "function": clock}], tool_choice=choice, temperature=0)
    assert [call.function.name for call in forced.choices[0].message.tool_calls] == ["now"]


def test_a_strict_tools_schema_is_enforced(server):
    parameters = {"type": "object", "properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"]}
    function = FUNCTION | {"parameters": parameters | {"additionalProperties": False}, "strict": True}
    called = server.chat(tools=[{"type": "function", "function": function}], seed=1, max_tokens=200)
    assert json.loads(called.choices[0].message.tool_calls[0].function.arguments) == {"city": "Oslo"}


def test_a_tool_that_is_no_function_is_left_out(server):
    others = [{"type": "web_search"}, {"type": "custom", "custom": {"name": "shell"}}]
    assert server.chat(tools=[*others, *TOOLS]).usage == server.chat(tools=TOOLS).usage


def test_a_seed_repeats_an_answer_and_no_seed_does_not(each_server):
    def answer(**seed):
        return each_server.says(temperature=100, max_tokens=20, extra_body={"top_k": 0, "ignore_eos": True}, **seed)

    assert answer(seed=7) == answer(seed=7) != answer(seed=8)
    assert answer() != answer()


def test_a_schema_is_followed(each_server):
    schema = {
        "type": "object",
        "properties": {"is": {"enum": ["up"]}},
        "required": ["is"],
        "additionalProperties": False,
    }
    wanted = {"type": "json_schema", "json_schema": {"name": "state", "schema": schema}}
    assert json.loads(
        each_server.says([{"role": "user", "content": "JSON"}], response_format=wanted, seed=1, max_tokens=200)
    ) == {"is": "up"}


def test_a_long_prompt_is_refused_with_both_lengths_and_an_answer_ends_with_the_room(each_server):
    recipe = each_server.generator.recipe
    for stream in (False, True):
        with pytest.raises(openai.BadRequestError) as refusal:
            each_server.chat([{"role": "user", "content": "x" * 5000}], stream=stream)
        assert refusal.value.code == "context_length_exceeded"
        assert re.search(rf"50\d\d tokens > {recipe.longest_prompt} maximum", refusal.value.message)
    full = each_server.chat([{"role": "system", "content": "x" * (recipe.longest_prompt - 60)}, *MORE], max_tokens=9999)
    assert (full.choices[0].finish_reason, full.usage.total_tokens) == ("length", recipe.max_total)


def test_the_assistants_last_message_is_continued(server):
    assert server.says([*HELLO, {"role": "assistant", "content": "After 6"}]) == "789"


@pytest.mark.filterwarnings("ignore:deprecated")
def test_a_text_is_continued_without_the_template(each_server):
    complete = each_server.openai.completions.create
    assert complete(model="any", prompt=[ord("6")]).choices[0].text == "789"
    assert "".join(chunk.choices[0].text for chunk in complete(model="any", prompt=["A"], stream=True)).startswith(
        "<think>"
    )
    assert each_server.says() == COUNTED


def test_models_and_health(server):
    assert [model.id for model in server.openai.models.list()] == ["tiny"]
    assert server.http.get("/health").json() == {"status": "ok"}
