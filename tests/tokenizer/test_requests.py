"""Each shape of request that OpenAI's clients send gives the prompt of llama.cpp's server."""

import functools

import pytest

from gguf2ir.source import ChatSettings
from gguf2ir.tokenizer.chat.check import check_template
from gguf2ir.tokenizer.chat.conversations import Conversation
from gguf2ir.tokenizer.chat.engines import GenAI, Jinja, RenderError
from gguf2ir.tokenizer.chat.request import Request


def loop(content="{{ m.content }}", before="", after=""):
    return before + "{% for m in messages %}({{ m.role }})" + content + after + "{% endfor %}"


def calling(arguments):
    calls = "{% for c in m.tool_calls %}" + arguments + "{% else %}{{ raise_exception('no call') }}{% endfor %}"
    return loop(before="{{ tools|tojson if tools }}", after="{% if 'tool_calls' in m %}" + calls + "{% endif %}")


PLAIN = loop()
NO_SYSTEM = loop(after="{{ raise_exception('no') if m.role not in ['user', 'assistant'] }}")
KNOWS_DEVELOPER = loop(after="{{ '!' if m.role == 'developer' }}")
EACH_PART = "{% for p in m.content %}{{ '<image>' if p.type == 'image' else p.text }}{% endfor %}"
ONLY_PARTS = loop(EACH_PART)
EITHER = loop("{% if m.content is string %}{{ m.content }}{% else %}" + EACH_PART + "{% endif %}")
OBJECTS = calling("{{ c.function.arguments|tojson }}")
PAIRS = calling("{% for k, v in c.function.arguments.items() %}{{ k }}={{ v }}{% endfor %}")
TEXT = calling("{{ 'f' + c.function.arguments }}")
BOTH = calling("{{ c.function.arguments if c.function.arguments is string else c.function.arguments|tojson }}")


def said(role, content, **fields):
    return {"role": role, "content": content, **fields}


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


def called(arguments):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": arguments}}
    return said("assistant", None, tool_calls=[call])


Q = said("user", "Q")


@pytest.fixture(scope="module")
def engines(tmp_path_factory):
    folder = tmp_path_factory.mktemp("empty")

    @functools.cache
    def load(source, **options):
        outcome = check_template(Request(source, {}, False, **options), folder)
        assert (outcome.failures, outcome.unchecked, outcome.unusable, outcome.tool_failure) == ({}, None, None, None)
        return GenAI(outcome.form, {}, folder), Jinja(outcome.form, {})

    return load


def prompts(engines, messages, tools=None):
    return {engine.render(Conversation("", messages, (), tools)) for engine in engines}


@pytest.mark.parametrize(
    ("source", "messages", "expected"),
    [
        (PLAIN, [said("developer", "D"), Q], "(system)D(user)Q"),
        (KNOWS_DEVELOPER, [said("developer", "D"), Q], "(developer)D!(user)Q"),
        (NO_SYSTEM, [said("system", "S"), said("developer", parts("D", "E")), Q], "(user)S\nD\nE\nQ"),
        (PLAIN, [said("system", parts("S")), said("user", parts("", "a", "b"))], "(system)S(user)a\nb"),
        (PLAIN, [Q, said("assistant", []), Q], "(user)Q(assistant)(user)Q"),
        (EITHER, [said("user", parts("a", "b"))], "(user)ab"),
        (EITHER, [said("user", [{"type": "image"}, *parts("b")])], "(user)<image>b"),
        (ONLY_PARTS, [said("developer", "D"), said("user", parts("a", "b"))], "(system)D(user)ab"),
        (PLAIN, [Q, said("assistant", "A", tool_calls=[], refusal=None)], "(user)Q(assistant)A"),
        (OBJECTS, [Q, said("assistant", "A", tool_calls=[])], "(user)Q(assistant)A"),
        (OBJECTS, [Q, said("assistant", "A", tool_calls=None)], "(user)Q(assistant)A"),
        (OBJECTS, [Q, called({"x": 1}), said("tool", parts("R"))], '(user)Q(assistant){"x": 1}(tool)R'),
        (TEXT, [Q, called({"x": 1})], '(user)Q(assistant)f{"x": 1}'),
        (TEXT, [Q, called('{"x":1}')], '(user)Q(assistant)f{"x":1}'),
    ],
)
def test_messages(source, messages, expected, engines):
    assert prompts(engines(source), messages) == {expected}


@pytest.mark.parametrize(("source", "expected"), [(OBJECTS, '{"x": "é"}'), (BOTH, '{"x": "é"}'), (PAIRS, "x=é")])
def test_genai_parses_arguments_that_come_as_json_text(source, expected, engines):
    assert prompts(engines(source)[:1], [Q, called('{"x":"\\u00e9"}')]) == {f"(user)Q(assistant){expected}"}


@pytest.mark.parametrize(
    ("source", "message", "cause"),
    [
        (PLAIN, said("user", [{"type": "image"}]), "part of type image"),
        (EITHER, said("user", [*parts("a"), {"type": "image_url", "image_url": {}}]), "part of type image_url"),
        (OBJECTS, called('{"x": '), "must be a JSON object"),
    ],
)
def test_what_the_template_would_drop_or_garble_raises(source, message, cause, engines):
    for engine in engines(source):
        with pytest.raises(RenderError, match=cause):
            prompts([engine], [Q, message])


def test_a_tool_has_a_name_a_description_and_parameters(engines):
    tools = [{"function": {"strict": True, "name": "f"}, "type": "function"}]
    expected = '[{"type": "function", "function": {"name": "f", "description": "", "parameters": {}}}](user)Q'
    assert prompts(engines(OBJECTS), [Q], tools) == {expected}


def test_tools_are_still_improvised_as_genai_does_for_a_template_without_them(engines, tmp_path):
    messages, tools = [Q, called('{"x": [1]}'), said("tool", "R", name="f", tool_call_id="1")], [{"name": "f"}]
    assert prompts(engines(PLAIN)[:1], messages, tools) == prompts([GenAI(PLAIN, {}, tmp_path)], messages, tools)


def test_a_stand_in_for_a_template_with_tools_raises_on_them(engines, capfd):
    stand_in = engines(PLAIN, lacks_tools=True)
    assert prompts(stand_in, [Q]) == {"(user)Q"}
    for messages, tools in (([Q], [{"name": "f"}]), ([Q, called({})], None)):
        with pytest.raises(RenderError, match="cannot use tools"):
            prompts(stand_in[:1], messages, tools)
    assert capfd.readouterr().err == ""


def test_examples_follow_the_system_message(engines):
    with_examples = engines.__wrapped__(PLAIN, chat=ChatSettings(examples=(said("user", "a"), said("assistant", "b"))))
    assert prompts(with_examples, [said("system", "S"), Q]) == {"(system)S(user)a(assistant)b(user)Q"}
