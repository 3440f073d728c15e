"""Reasoning and tool calls are learnt from a template, and read from a reply however it is split or cut."""

import json
import pickle
import random
import re

import pytest

from gguf2ir.tokenizer.chat.markup.scanner import Scanner
from gguf2ir.tokenizer.chat.replies import Call, Reasoning, ReplyFormat, Text
from tests.tokenizer.reply_templates import FAMILIES, STOPS, each, template
from tests.tokenizer.round_trip import CALLS, QUESTION, STRING, TOOLS, Model, as_message, read, round_trip, tool

WRITE = Call("files.write-one", {"path": "a", "mode": 7})
NOW = '<tool_call>{"name": "now", "arguments": {}}</tool_call>'
NEXT = "<|end|><|start|>assistant"
every_family = pytest.mark.parametrize("family", FAMILIES)


def read_as(model, text, **options):
    """Whole and character by character."""
    prompt = options.pop("prompt", model.prompt([QUESTION]))
    whole = read(model.format, text, prompt, **options)
    assert read(model.format, text, prompt, sizes=[1] * len(text), **options) == whole
    return whole


@every_family
def test_a_call_its_result_and_the_next_answer_round_trip(family, model):
    round_trip(model(family))
    assert pickle.loads(pickle.dumps(model(family).format)) == model(family).format


@every_family
def test_a_reply_is_read_as_a_model_would_write_it(family, model):
    reply = FAMILIES[family][1]
    assert read_as(model(family), reply) == [Reasoning("Hmm")] * ("Hmm" in reply) + [WRITE]
    assert not any(isinstance(piece, Call) for piece in read_as(model(family), reply, tools=[]))


@every_family
def test_a_cut_reply_gives_no_part_of_a_call_and_no_markup(family, model):
    reply, prompt = FAMILIES[family][1], model(family).prompt([QUESTION])
    for end in range(len(reply)):
        for piece in read(model(family).format, reply[:end], prompt, cut_off=True):
            if isinstance(piece, Call):
                assert (piece, "7" in reply[: end - 1]) == (WRITE, True)
            elif family == "bare json":  # Until it names a tool it may be an answer.
                assert WRITE.name not in piece.text
            else:
                assert "Hmm".startswith(piece.text.rstrip("\n<[{"))


@every_family
def test_a_garbled_reply_is_read_the_same_however_it_is_split(family, model):
    chance, prompt = random.Random(family), model(family).prompt([QUESTION])
    parts = re.findall(r"(?s)<[^<>]*>|\w+|.", f"{FAMILIES[family][1]} and \\ 'so' {FAMILIES[family][1]}")
    for _ in range(60):
        garbled = list(parts)
        for _ in range(chance.randint(1, 4)):
            at = chance.randrange(len(garbled))
            garbled[at : at + chance.randint(0, 2)] = chance.choices(parts, k=chance.randint(0, 2))
        text, cut_off = "".join(garbled[: chance.randint(1, 2 * len(parts))]), chance.random() < 0.5
        pieces = read(model(family).format, text, prompt, cut_off=cut_off)
        assert pieces == read(model(family).format, text, prompt, TOOLS, cut_off, [chance.randint(1, 5) for _ in text])
        json.dumps([piece.arguments for piece in pieces if isinstance(piece, Call)], allow_nan=False)


@every_family
def test_no_text_is_read_again_and_again(family, model, monkeypatch):
    held, add = [], Scanner.add

    def counting(scanner, text):
        add(scanner, text)
        held.append(len(scanner._text))

    monkeypatch.setattr(Scanner, "add", counting)
    start = FAMILIES[family][1].partition("path")[0]
    for text in (start * 30, start + " " * 3000, start + "[" * 3000):
        read(model(family).format, text, sizes=[10] * len(text))
    assert max(held) < 300


@pytest.mark.parametrize(
    ("family", "text", "expected"),
    [
        ("json in tags", " Plain, a < b.\n", [Text(" Plain, a < b.\n")]),
        ("json in tags", "<think>\n\n</think>\n\n    indented", [Text("    indented")]),
        ("json in tags", "Write <think> and </think>.", [Text("Write <think> and </think>.")]),
        ("json in tags", f"Sure.\n{NOW}\nDone.", [Text("Sure."), Call("now", {}), Text("Done.")]),
        ("json in tags", NOW.removesuffix("</tool_call>"), [Call("now", {})]),
        ("json in tags", f"<think>Say {NOW}?</think>No.", [Reasoning(f"Say {NOW}?"), Text("No.")]),
        ("json in tags", f"<think>Say {NOW}?", [Reasoning(f"Say {NOW}?")]),
        ("json in tags", f"<think>So\n{NOW}", [Reasoning("So"), Call("now", {})]),
        ("no tools", "<think>a</think>b", [Reasoning("a"), Text("b")]),
        ("wrapped text", "<|r|>a<|/r|><|say|>b<|said|>", [Reasoning("a"), Text("b")]),
        ("harmony", f"<|channel|>analysis<|message|>a{NEXT}<|channel|>final<|message|>b", [Reasoning("a"), Text("b")]),
        ("harmony", "<|channel|>final <|constrain|>json<|message|>{}", [Text("{}")]),
        (
            "harmony",
            f"<|channel|>commentary<|message|>Wait.{NEXT}<|channel|>analysis to=functions.now<|message|>{{}}",
            [Text("Wait."), Call("now", {})],
        ),
    ],
)
def test_text_and_reasoning(family, text, expected, model):
    assert read_as(model(family), text) == expected


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("json in tags", "Use <tool_call> tags."),
        ("json in tags", NOW.replace("now", "then")),
        ("json in tags", NOW.replace("{}", "[]")),
        ("json in tags", NOW.replace("{}", '{"a": 1e999}')),
        ("json in tags", NOW.replace("{}", '{"a": ' + "[" * 2000 + "]" * 2000 + "}")),
        ("json in tags", '<tool_call>{"name": "files.write-one", "path": "a"}</tool_call>'),
        ("json in tags", '<tool_call>{"name": "files.write-one", "arguments": {"path": "a"'),
        ("bare json", '{"name": "Bob", "age": 3}'),
        ("bare json", 'Such as {"name": "now", "parameters": {}}'),
        ("keys and values", "<call>files.write-one<k>path</k><v>a</v>"),
        ("python", "<|go|>[now(1)]<|stop|>"),
    ],
    ids=lambda value: value[:60],
)
def test_what_only_looks_like_a_call_is_text(family, text, model):
    assert read_as(model(family), text) == [Text(text)]


def test_a_word_at_the_cut_is_kept_though_markup_begins_like_it(model):
    assert read_as(model("harmony"), "<|channel|>final<|message|>I want to", cut_off=True) == [Text("I want to")]


def test_only_the_end_of_the_prompt_opens_reasoning(model):
    tagged = model("tagged arguments")
    assert read_as(tagged, "a", prompt="(assistant)<think>\n") == [Reasoning("a")]
    assert read_as(tagged, "a", prompt="(assistant)<think>\n\n</think>\n\n") == [Text("a")]
    assert read_as(tagged, "a", prompt="(user)What is <think>?(assistant)") == [Text("a")]


def test_text_and_calls_are_given_as_soon_as_they_are_known(model):
    reader = model("json in tags").format.reader("", TOOLS)
    fed = ("<think>So", "</think>It is <", "b", NOW, "\n")
    assert [reader.feed(text) for text in fed] == [[Reasoning("So")], [Text("It is")], [Text(" <b")], [], [CALLS[1]]]
    assert model("bare json").format.reader("", TOOLS).feed('{"city": "') == [Text('{"city": "')]


def test_without_a_template_all_is_text():
    assert read(ReplyFormat(), text := f" <think>{NOW} ") == [Text(text)]


@pytest.mark.parametrize(
    ("schema", "written", "expected"),
    [
        (STRING, "12", "12"),
        (STRING, ' "a"\n</v> b ', ' "a"\n</v> b '),
        ({"type": "integer"}, " 12.0 ", 12),
        ({"type": "boolean"}, "True", True),
        ({"type": "array"}, "['a', None]", ["a", None]),
        ({"type": "integer"}, "twelve", "twelve"),
        ({"type": ["string", "null"]}, "null", None),
        ({"anyOf": [STRING, {"type": "null"}]}, "12", "12"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"$ref": "#/properties/other"}, "1", "1"),
        ({"$ref": "#/properties/a key"}, "1", 1),
        ({"type": 5, "anyOf": 5, "enum": 5}, '{"a": 1}', {"a": 1}),
    ],
)
def test_bare_text_is_typed_by_the_schema(schema, written, expected, model):
    tools = [{"type": "web_search"}, tool("f", **{"a key": schema, "other": STRING})]
    (call,) = read_as(model("keys and values"), f"<call>f<k>a key</k><v>{written}</v></call>", tools=tools)
    assert repr(call) == repr(Call("f", {"a key": expected}))


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        (r'"\ud83e\udde5 \ud800 \u00e9\n\\n\"\d"', '🧥 \ufffd é\n\\n"\\d'),
        ("'it's\nso'", "it's\nso"),
        ('"say("hi")"', 'say("hi")'),
        ("12", "12"),
    ],
)
def test_strings(written, expected, model):
    pieces = read_as(model("python"), f"<|go|>[files.write-one(path={written}, mode=7)]<|stop|>")
    assert pieces == [Call(WRITE.name, {"path": expected, "mode": 7})]


def test_calls_that_would_be_misread_are_not_learnt(tmp_path):
    flattened = "{% for k, v in c.function.arguments.items() %}<{{ k }}>{{ v|string|replace(' ', '_') }};{% endfor %}"
    source = template(each("<call>{{ c.function.name }}:" + flattened + "</call>"))
    assert not Model.of(source, STOPS, tmp_path).format.has_calls


def test_reasoning_goes_back_under_the_key_that_the_template_reads(model):
    message = as_message([Reasoning("Hmm"), Text("Wait."), CALLS[1]])
    prompt = model("harmony").prompt([QUESTION, message, {"role": "tool", "content": "9"}])
    assert f"<|channel|>analysis<|message|>Hmm{NEXT} to=functions.now" in prompt


def test_a_result_has_the_id_of_its_call_where_ids_hold_names(model):
    turn = [as_message([CALLS[1]]), {"role": "tool", "tool_call_id": "Id0abcdef", "content": "!"}]
    prompt = model("name in the id").prompt([QUESTION, *turn, *turn])
    assert re.findall(r"functions\.now:\d!?", prompt) == [f"functions.now:{n}" for n in ("0", "0!", "1", "1!")]


@pytest.mark.parametrize("family", ["python, unwritten", "json, unwritten"])
def test_a_call_goes_back_as_the_model_wrote_it_where_the_template_writes_none(family, model):
    prompt = model(family).prompt([QUESTION, as_message([WRITE]), {"role": "tool", "content": "9"}])
    assert prompt.endswith(f"(assistant){FAMILIES[family][1]}</s>(tool)9</s>(assistant)")
