"""Messages reach a template as they would from llama.cpp's server, and the markup of an answer reaches the user."""

import json

import numpy as np
import openvino_genai
import pytest
from click.testing import CliRunner
from transformers import AutoTokenizer

import gguf2ir
from gguf2ir.cli import main
from gguf2ir.source import ChatSettings
from gguf2ir.tokenizer.chat.check import check_template
from gguf2ir.tokenizer.chat.conversations import Conversation
from gguf2ir.tokenizer.chat.engines import GenAI, Jinja
from gguf2ir.tokenizer.chat.request import Request
from tests.support import tiny_models
from tests.support.tiny_architectures import HIDDEN, VOCABULARY, WIDTH
from tests.tokenizer.vocabularies import CONTROL, bpe

Q = {"role": "user", "content": "Q"}
CALL = {"type": "function", "function": {"name": "f", "arguments": {"x": 1}}}


def template(answer, prompt=""):
    """`answer` writes the assistant's message `m`."""
    return (
        "{% for m in messages %}({{ m.role }}){% if m.role == 'assistant' %}" + answer
        + "{% else %}{{ m.content }}{% endif %}</s>{% endfor %}"
        "{% if add_generation_prompt %}(assistant)" + prompt + "{% endif %}"
    )  # fmt: skip


HARMONY = (
    "{% for m in messages %}<|start|>{{ m.role }}{% if m.role == 'assistant' %}"
    "{{ raise_exception('tags') if '<|channel|>' in m.content ~ m.thinking }}"
    "{% if m.thinking and loop.last %}"
    "<|channel|>analysis<|message|>{{ m.thinking }}<|end|><|start|>assistant{% endif %}"
    "<|channel|>final<|message|>{{ m.content }}{{ '<|return|>' if loop.last else '<|end|>' }}"
    "{% else %}<|message|>{{ m.content }}<|end|>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)
ANALYSIS, FINAL = "<|channel|>analysis<|message|>hmm", "<|channel|>final<|message|>Pong"
NEXT = "<|end|><|start|>assistant"
KEEPING = template("{% if m.reasoning_content %}[THINK]{{ m.reasoning_content }}[/THINK]{% endif %}{{ m.content }}")
DROPPING = template("{% if m.thinking and loop.last %}<think>{{ m.thinking }}</think>{% endif %}{{ m.content }}")
OPENING = template("<think>{{ m.reasoning_content }}</think>{{ m.content }}", "<think>")
REQUIRING = template("{{ raise_exception('no') if m.reasoning is undefined }}<r>{{ m.reasoning }}</r>{{ m.content }}")
CALLING = "{{ m.content.strip() }}{% for c in m.tool_calls %}[TOOL_CALLS]{{ c.function|tojson }}{% endfor %}"


def prompt(source, messages, folder, **options):
    """What both engines make of the form that an export writes."""
    outcome = check_template(Request(source, {}, False, ("</s>", "<|return|>"), **options), folder)
    assert (outcome.failures, outcome.unchecked, outcome.unusable, outcome.tool_failure) == ({}, None, None, None)
    conversation = Conversation("", messages, ())
    text = GenAI(outcome.form, {}, folder).render(conversation)
    assert Jinja(outcome.form, {}).render(conversation) == text
    return text


@pytest.mark.parametrize(
    ("source", "answer", "in_history"),
    [
        (HARMONY, FINAL, f"assistant{FINAL}<|end|>"),
        (HARMONY, ANALYSIS + NEXT + FINAL, f"Q<|end|><|start|>assistant{FINAL}<|end|>"),
        (HARMONY, f"{ANALYSIS}{NEXT}<|channel|>commentary<|message|>a{NEXT}{FINAL}", f"Q{NEXT}{FINAL}<|end|>"),
        (HARMONY, ANALYSIS, "assistant<|channel|>final<|message|><|end|>"),
        (HARMONY, ANALYSIS + NEXT + ANALYSIS, "assistant<|channel|>final<|message|><|end|>"),
        (HARMONY, "Pong", f"assistant{FINAL}<|end|>"),
        (KEEPING, "[THINK]hmm[/THINK]Sure", "(assistant)[THINK]hmm[/THINK]Sure</s>"),
        (DROPPING, "<think>\nhmm\n</think>\n\nSure, </think> it is", "(assistant)Sure, </think> it is</s>"),
        (DROPPING, "It ends with </think>.", "(assistant)It ends with </think>.</s>"),
        (DROPPING, "</think>Sure", "(assistant)Sure</s>"),
        (OPENING, "hmm</think>Sure", "(assistant)<think>hmm</think>Sure</s>"),
        (OPENING, "<think>hmm</think>Sure", "(assistant)<think>hmm</think>Sure</s>"),
        (REQUIRING, "Sure", "(assistant)<r></r>Sure</s>"),
        (template("<text>{{ m.content }}</text>"), "<text>東京</text>", "(assistant)<text>東京</text></s>"),
        (template("all\n{{ m.content }}"), "all\nSure", "(assistant)all\nSure</s>"),
        (template("all\n{{ m.content }}"), "allow me", "(assistant)all\nallow me</s>"),
        (template("{{ ' ' + m.content }}"), " Sure", "(assistant) Sure</s>"),
    ],
)
def test_an_answer_can_be_fed_back(source, answer, in_history, tmp_path):
    assert in_history in prompt(source, [Q, {"role": "assistant", "content": answer}, Q], tmp_path)


@pytest.mark.parametrize("text", ["{{ '' + m.content }}", "{{ m.content.strip() }}"])
@pytest.mark.parametrize("content", [{"content": None}, {}])
def test_null_content_is_empty_text(text, content, tmp_path):
    source = template(text + "{% for c in m.tool_calls %}{{ c.function|tojson }}{% endfor %}")
    found = prompt(source, [Q, {"role": "assistant", "tool_calls": [CALL], **content}], tmp_path)
    assert found == '(user)Q</s>(assistant){"name": "f", "arguments": {"x": 1}}</s>(assistant)'


@pytest.mark.parametrize("content", [None, ""])
def test_a_template_that_writes_calls_only_beside_null_keeps_them(content, tmp_path):
    calls = "{% for c in m.tool_calls %}{{ c.function|tojson }}{% endfor %}"
    source = template("{% if m.content is none %}" + calls + "{% else %}{{ '=' + m.content }}{% endif %}")
    found = prompt(source, [Q, {"role": "assistant", "content": content, "tool_calls": [CALL]}], tmp_path)
    assert '(assistant){"name": "f"' in found


SYSTEM = 'You\'re {{ 7 * 7 }} {% endif %} $KEY SOURCE \\n "é"\r\n#}'
NO_SYSTEM_ROLE = "{{ raise_exception('no') if messages[0].role == 'system' }}" + template("{{ m.content }}")


@pytest.mark.parametrize(
    ("source", "own", "expected"),
    [
        (template("{{ m.content }}"), None, f"(system){SYSTEM}</s>(user)Q</s>(assistant)"),
        (template("{{ m.content }}"), "Mine", "(system)Mine</s>(user)Q</s>(assistant)"),
        (NO_SYSTEM_ROLE, None, f"(user){SYSTEM}\nQ</s>(assistant)"),
        (NO_SYSTEM_ROLE, "Mine", "(user)Mine\nQ</s>(assistant)"),
    ],
)
def test_the_models_system_prompt_serves_a_chat_that_has_none(source, own, expected, tmp_path):
    messages = [{"role": "system", "content": own}, Q] if own else [Q]
    assert prompt(source, messages, tmp_path, chat=ChatSettings(SYSTEM)) == expected


def with_control_tokens(*texts):
    metadata = bpe()
    types = np.append(metadata["token_type"], [CONTROL] * len(texts)).astype(np.int32)
    return metadata | {"tokens": [*metadata["tokens"], *texts], "token_type": types, "scores": None}


def test_control_tokens_inside_an_answer_are_decoded_and_those_around_it_are_not(oracle, export):
    vocabulary = with_control_tokens("[THINK]", "[/THINK]", "[TOOL_CALLS]", "(user)", "(assistant)")
    source = KEEPING.replace("{{ m.content }}{% else", CALLING + "{% else")
    exported = export(oracle(vocabulary, **{"tokenizer.chat_template": source}), chat=ChatSettings("Be brief."))
    (ids,) = exported.encode(["(user)(assistant)[THINK]hmm[/THINK]Sure[TOOL_CALLS]f<mask></s>"])
    in_transformers = AutoTokenizer.from_pretrained(exported.folder)
    assert exported.genai.decode(ids) == "[THINK]hmm[/THINK]Sure[TOOL_CALLS]f"
    assert in_transformers.decode(ids, skip_special_tokens=True) == "[THINK]hmm[/THINK]Sure[TOOL_CALLS]f"
    chat = [Q, {"role": "assistant", "content": None}]
    expected = "(system)Be brief.</s>(user)Q</s>(assistant)</s>"
    assert in_transformers.apply_chat_template(chat, tokenize=False) == expected
    assert exported.notices == []


def test_a_stop_string_that_holds_a_control_token_can_fire(oracle, export):
    vocabulary = with_control_tokens("[INST]", "[/INST]", "<turn>")
    first = len(bpe()["tokens"])
    exported = export(oracle(vocabulary), overrides={"stop_strings": ["[INST]", "[/INST]\n", "<turn>user", "User:"]})
    config = json.loads((exported.folder / "generation_config.json").read_text())
    assert (config["eos_token_id"][-2:], config["stop_strings"]) == ([first, first + 1], ["<turn>user", "User:"])
    assert exported.genai.decode([first, first + 1, first + 2]) == "<turn>"


def test_a_harmony_model_answers_two_turns(tmp_path, monkeypatch):
    tags = ["<|channel|>", "<|message|>", "<|end|>", "<|call|>", "<|start|>", "<|return|>"]
    monkeypatch.setattr(tiny_models, "_CONTROL_TOKENS", tags)
    monkeypatch.setattr(tiny_models, "_TEMPLATE", HARMONY)
    # Its layers add nothing, so each token of the answer follows from the one before, and the first from any other.
    channel, message, *_, stop = range(VOCABULARY - len(tags), VOCABULARY)
    answer = [channel, *b"final", message, *b"OK", stop]
    embedding, head = np.zeros((2, VOCABULARY, WIDTH), np.float32)
    embedding[:, 0] = 1
    embedding[answer] = np.eye(WIDTH)[1 : len(answer) + 1]
    head[answer] = np.eye(WIDTH)[: len(answer)]
    tensors = {"token_embd.weight": embedding, "output.weight": head}
    for layer in range(len(tiny_models.ARCHITECTURES["llama"].layers)):
        tensors[f"blk.{layer}.attn_output.weight"] = np.zeros((WIDTH, tiny_models.HEAD * tiny_models.HEADS), np.float32)
        tensors[f"blk.{layer}.ffn_down.weight"] = np.zeros((WIDTH, HIDDEN), np.float32)
    source = tiny_models.write_tiny_model(tmp_path / "model.gguf", tensors=tensors)
    folder = gguf2ir.export(source, tmp_path / "out", verify=False).output

    expected = ["<|channel|>final<|message|>OK"] * 2
    pipeline = openvino_genai.LLMPipeline(folder, "CPU")
    history = openvino_genai.ChatHistory()
    for text in expected:
        history.append(Q)
        assert pipeline.generate(history, max_new_tokens=20).texts == [text]
        history.append({"role": "assistant", "content": text})
    result = CliRunner().invoke(main, ["chat", str(folder), "--max-new-tokens", "20"], input="Ping\nAgain\n")
    assert result.stdout.split() == ["OK", "OK"]
