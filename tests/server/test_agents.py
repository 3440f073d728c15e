"""The Responses API and Anthropic's, through the real clients."""

import json

import anthropic
import openai
import pytest

from tests.server.harness import CITY, COUNTED, FUNCTION, HELLO, TOOLS

CALL = {"id": "1", "function": {"name": "get_weather", "arguments": '{"city": "Bern"}'}}
AS_A_CHAT = [
    {"role": "system", "content": "Be brief.\n\nBe kind."},
    *HELLO,
    {"role": "assistant", "reasoning_content": "Hm", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "1", "content": "9"},
]


def test_responses_call_a_tool_and_answer(server):
    tools = [
        {"type": "web_search"},
        {"type": "namespace", "name": "mcp", "tools": []},
        {"type": "function", **FUNCTION},
    ]
    asked = {"model": "any", "instructions": "Be brief.", "tools": tools}
    history = [{"role": "developer", "content": "Be kind."}, *HELLO]
    with server.openai.responses.stream(input=history, **asked) as stream:
        done = [event.item for event in stream if event.type == "response.output_item.done"]
        assert stream.get_final_response().status == "completed"
    for reasoning, call in (done, server.openai.responses.create(input=history, **asked).output):
        assert (reasoning.content[0].text, call.name, json.loads(call.arguments)) == (
            "Hm",
            "get_weather",
            {"city": "Bern"},
        )
    history += [reasoning, call, {"type": "function_call_output", "call_id": call.call_id, "output": "9"}]
    with server.openai.responses.stream(input=history, **asked) as stream:
        assert "".join(event.delta for event in stream if event.type == "response.output_text.delta") == "Sun!"
        answer = stream.get_final_response()
    assert answer.output_text == "Sun!"
    assert answer.usage.input_tokens == server.chat(AS_A_CHAT, tools=TOOLS).usage.prompt_tokens


def test_a_response_that_is_cut_off_is_incomplete_and_none_is_stored(server):
    cut = server.openai.responses.create(model="any", input="Hello", max_output_tokens=2)
    assert (cut.output_text, cut.status, cut.incomplete_details.reason) == ("12", "incomplete", "max_output_tokens")
    with pytest.raises(openai.BadRequestError, match="previous_response_id"):
        server.openai.responses.create(model="any", input="Hello", previous_response_id=cut.id)


def test_messages_call_a_tool_and_answer(server):
    tools = [
        {"type": "web_search_20250305", "name": "web_search"},
        {"name": "get_weather", "description": "Weather", "input_schema": CITY},
    ]
    system = [{"type": "text", "text": text} for text in ("x-anthropic-billing-header: 1", "Be brief.\n\nBe kind.")]
    asked, messages = {"model": "any", "tools": tools, "system": system}, server.anthropic.messages
    with messages.stream(messages=HELLO, max_tokens=99, **asked) as stream:
        from_stream = stream.get_final_message()
    for called in (from_stream, messages.create(messages=HELLO, max_tokens=99, **asked)):
        reasoning, call = called.content
        assert (reasoning.thinking, call.input, called.stop_reason) == ("Hm", {"city": "Bern"}, "tool_use")
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "9"}
    history = [*HELLO, {"role": "assistant", "content": called.content}, {"role": "user", "content": [result]}]
    answer = messages.create(messages=history, max_tokens=99, **asked)
    assert (answer.content[0].text, answer.stop_reason) == ("Sun!", "end_turn")
    counted = messages.count_tokens(messages=history, **asked).input_tokens
    assert counted == answer.usage.input_tokens == server.chat(AS_A_CHAT, tools=TOOLS).usage.prompt_tokens


def test_messages_say_why_they_end(server):
    def ending(messages=HELLO, **fields):
        with server.anthropic.messages.stream(model="any", messages=messages, **fields) as stream:
            return stream.get_final_text(), *map(
                stream.get_final_message().__getattribute__, ("stop_reason", "stop_sequence")
            )

    assert ending(max_tokens=99) == (COUNTED, "end_turn", None)
    assert ending(max_tokens=2) == ("12", "max_tokens", None)
    assert ending(max_tokens=99, stop_sequences=["鑫"]) == ("12", "stop_sequence", "鑫")
    with pytest.raises(anthropic.BadRequestError, match=r"prompt is too long: \d+ tokens > 2047 maximum"):
        ending([{"role": "user", "content": "x" * 3000}], max_tokens=9)
