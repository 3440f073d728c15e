"""A folder's reply format, and its grammars on a real pipeline, whose random weights try whatever they allow."""

import json
import shutil
from dataclasses import replace

import openvino_genai as genai
import pytest

import gguf2ir
from gguf2ir.folder.manifest import MANIFEST_NAME, TEMPLATE_NAME, read_stored, write_json
from gguf2ir.runtime import reply_format as loading
from gguf2ir.runtime.export import Export
from gguf2ir.tokenizer.chat.markup.syntax import Around
from gguf2ir.tokenizer.chat.replies import Call, Reasoning, ReplyFormat, Text
from tests.support import tiny_models
from tests.tokenizer.reply_templates import FAMILIES
from tests.tokenizer.round_trip import STRING, read, tool

WRITE = Call("files.write-one", {"path": "a", "mode": 7})
SOURCE, REPLY = FAMILIES["python, unwritten"]
_SMALL = {"type": "integer", "minimum": 1, "maximum": 3}
_PLACE = {"type": "object", "properties": {"x": _SMALL}, "required": ["x"]}
PAINT = tool(
    "paint",
    ["colour"],
    wet={"type": "boolean"},
    colour={"type": "string", "enum": ["red", "7"]},
    coats={"type": "array", "items": _SMALL},
    place={"$ref": "#/$defs/place"},
)
PAINT["function"]["parameters"]["$defs"] = {"place": _PLACE}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    place = tmp_path_factory.mktemp("replies")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            tiny_models, "_CONTROL_TOKENS", ["<|tool_call_start|>", "<|tool_call_end|>", "<s>", "<|gone|>", "</s>"]
        )
        patch.setattr(tiny_models, "_TEMPLATE", SOURCE)
        source = tiny_models.write_tiny_model(place / "model.gguf")
    return gguf2ir.export(source, place / "out", verify=False).output


@pytest.fixture
def copy(folder, tmp_path):
    return shutil.copytree(folder, tmp_path / "copy")


def read_decoded(folder, reply):
    tokenizer = genai.Tokenizer(folder)
    (text,) = tokenizer.decode(tokenizer.encode(reply, add_special_tokens=False).input_ids)
    return text, read(loading.reply_format(Export.open(folder)), text)


def test_the_export_stores_the_format_and_decodes_its_markup(folder, monkeypatch):
    monkeypatch.delattr(loading, "learn_in_sandbox")
    assert read_decoded(folder, REPLY) == (REPLY, [WRITE])


@pytest.mark.parametrize("syntax", [None, {"calls": 5}])
def test_an_earlier_or_damaged_manifest_learns_the_same_at_load(syntax, folder, copy):
    manifest = read_stored(copy)
    record = manifest["tokenizer"].pop("reply_format")
    manifest["tokenizer"] |= {"reply_format": record | {"syntax": syntax}} if syntax else {}
    write_json(copy / MANIFEST_NAME, manifest)
    assert loading.reply_format(Export.open(copy)) == loading.reply_format(Export.open(folder))


def test_an_edited_template_is_learnt_without_the_tokens_that_decoding_drops(copy, model):
    reply = FAMILIES["python"][1].replace("<|go|>", "<|gone|>")
    (copy / TEMPLATE_NAME).write_text(model("python").form.replace("<|go|>", "<|gone|>"))
    assert read_decoded(copy, reply) == (reply.removeprefix("<|gone|>"), [WRITE])


def test_a_folder_without_a_template_passes_text_through(copy):
    (copy / TEMPLATE_NAME).unlink()
    assert loading.reply_format(Export.open(copy)) == ReplyFormat()


@pytest.fixture(scope="module")
def generate(folder):
    pipeline = genai.LLMPipeline(folder, "CPU", INFERENCE_NUM_THREADS=1)

    def run(grammar, seed, most=2000):
        config = pipeline.get_generation_config()
        config.structured_output_config = genai.StructuredOutputConfig(structural_tags_config=grammar)
        config.apply_chat_template, config.max_new_tokens = False, most
        config.do_sample, config.temperature, config.rng_seed = True, 100.0, seed
        return pipeline.generate(["Hi"], config).texts[0]

    return run


def unreasoning(model):
    """Random weights would never end their reasoning."""
    return ReplyFormat(replace(model.format.syntax, reasons=False))


def is_valid(call):
    if call.name == "now":
        return call.arguments == {}
    whole = {"wet": True, "coats": [], "place": {"x": 1}} | call.arguments
    numbers = {*whole.pop("coats"), *whole["place"].values()}
    is_typed = whole.pop("colour") in ("red", "7") and isinstance(whole.pop("wet"), bool) and numbers <= {1, 2, 3}
    return is_typed and list(whole.pop("place")) == ["x"] and not whole


@pytest.mark.parametrize("family", FAMILIES)
def test_a_grammar_forces_valid_calls(family, generate, model):
    reply_format, tools = unreasoning(model(family)), [PAINT, tool("now")]
    for seed, (offered, parallel) in enumerate([(tools[:1], False), (tools, True)]):
        text = generate(reply_format.grammar("", offered, required=True, parallel=parallel), seed)
        calls = read(reply_format, text, tools=offered)
        assert calls, text
        assert all(isinstance(call, Call) and is_valid(call) for call in calls), text
        assert parallel or len(calls) == 1
    if optional := reply_format.grammar("", tools, required=False, parallel=True):
        assert [type(piece) for piece in read(reply_format, generate(optional, 0, most=20), tools=tools)] == [Text]


@pytest.mark.parametrize(("prompt", "seeds"), [("(assistant)«", {True}), ("", {True, False}), ("«#", {False})])
def test_json_follows_any_reasoning_and_the_start_of_the_text(prompt, seeds, generate, model):
    syntax = replace(unreasoning(model("wrapped text")).syntax, reasoning=(Around("«", "#"),), reasons=True)
    reply_format, reasoned = ReplyFormat(syntax), set()
    for seed in range(6):
        *before, answer = read(reply_format, generate(reply_format.json_grammar(prompt, _PLACE), seed), prompt)
        assert json.loads(answer.text)["x"] in (1, 2, 3)
        reasoned.add([type(piece) for piece in before] == [Reasoning])
    assert reasoned == seeds


def test_a_free_string_ends_at_its_quote(generate, model):
    syntax = unreasoning(model("quote token")).syntax
    reply_format = ReplyFormat(replace(syntax, calls=(replace(syntax.calls[0], quote="#"),)))
    tools = [tool("say", ["words"], words=STRING)]
    text = generate(reply_format.grammar("", tools, required=True, parallel=False), 1)
    assert read(reply_format, text, tools=tools) == [Call("say", {"words": text.split("#")[1]})]


def test_a_schema_that_refers_to_itself_makes_a_small_grammar(model):
    endless = tool("f", **{f"key{number}": {"$ref": "#"} for number in range(16)})
    assert len(unreasoning(model("quote token")).grammar("", [endless], required=True, parallel=True)) < 10**6
