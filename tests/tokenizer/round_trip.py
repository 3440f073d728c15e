"""A call, its result and the next answer, through GenAI's template engine and the reader, as a server does it."""

import json
from dataclasses import dataclass
from itertools import groupby

from gguf2ir.server.completions import ChatCompletions
from gguf2ir.tokenizer.chat.answers import common_start
from gguf2ir.tokenizer.chat.check import check_template
from gguf2ir.tokenizer.chat.conversations import THINKING, Conversation
from gguf2ir.tokenizer.chat.engines import GenAI
from gguf2ir.tokenizer.chat.replies import Call, Reasoning, ReplyFormat, Text
from gguf2ir.tokenizer.chat.request import Request


def tool(name, required=(), **properties):
    described = {key: {"description": key, **schema} for key, schema in properties.items()}
    parameters = {"type": "object", "properties": described, "required": list(required)}
    return {"type": "function", "function": {"name": name, "description": "Does it.", "parameters": parameters}}


STRING, INTEGER = {"type": "string"}, {"type": "integer"}
TOOLS = [
    tool(
        "files.write-one",
        ["path"],
        path=STRING,
        body=STRING,
        zip=STRING,
        mode=INTEGER,
        wait={"type": "number"},
        force={"type": "boolean"},
        tags={"type": "array", "items": STRING},
        owner={"type": "object", "properties": {"uid": INTEGER}},
    ),
    tool("now"),
]
_BODY = '  def f(a):\n    return "it\'s <b>{a}</b>", [東京]'
CALLS = [
    Call(
        "files.write-one",
        {"path": "a b/7Kx.py", "body": _BODY, "zip": "007", "mode": 420, "wait": 1.5, "force": True}
        | {"tags": ["x, y", "z"], "owner": {"uid": 0}},
    ),
    Call("now", {}),
]
QUESTION = {"role": "user", "content": "Please write it."}
THOUGHT, RESULT, ANSWER = "A tool can do this.", "Wrote 31 bytes", "It is written, at 3 < 4."
_TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}


def read(reply_format, text, prompt="", tools=TOOLS, cut_off=False, sizes=None):
    """With neighbours of one kind joined. `sizes` are those of the pieces that are fed."""
    reader, pieces, at = reply_format.reader(prompt, tools), [], 0
    for size in sizes or [len(text)]:
        pieces += reader.feed(text[at : at + size])
        if (at := at + size) >= len(text):
            break
    joined = []
    for kind, group in groupby(pieces + reader.finish(cut_off), type):
        same = list(group)
        joined += same if kind is Call else [kind("".join(piece.text for piece in same))]
    return joined


@dataclass
class Model:
    """It writes what its template does for a message."""

    form: str
    engine: GenAI
    format: ReplyFormat
    stops: tuple[str, ...]

    @classmethod
    def of(cls, source, stops, empty_folder):
        outcome = check_template(Request(source, _TOKENS, False, stops), empty_folder)
        fault = outcome.failures or outcome.unusable or outcome.unchecked or outcome.tool_failure
        assert not fault, f"the template is refused: {fault}"
        return cls(outcome.form, GenAI(outcome.form, _TOKENS, empty_folder), ReplyFormat(outcome.syntax), stops)

    def prompt(self, messages, is_open=True):
        return self.engine.render(Conversation("", messages, (), TOOLS, THINKING["on"], is_open))

    def reply(self, message):
        """The prompt, and what follows it. A template that drops reasoning leaves open what its prompt began."""
        prompt, whole = self.prompt([QUESTION]), self.prompt([QUESTION, message], is_open=False)
        asked, text = (each.rpartition(QUESTION["content"])[2] for each in (prompt, whole))
        text = text.removeprefix(common_start([asked, text]))
        if (begun := self.format.syntax.open_reasoning(prompt)) and begun.end.strip() not in text:
            text = THOUGHT + begun.end + text
        return prompt, text[: min((text.index(stop) for stop in self.stops if stop in text), default=None)].rstrip()


def _json(value):
    return json.dumps(value, ensure_ascii=False)


def as_message(pieces, as_text=True):
    """As OpenAI's clients send it back."""
    content, reasoning = ("".join(x.text for x in pieces if isinstance(x, kind)) for kind in (Text, Reasoning))
    calls = [
        {
            "id": f"Id{number}abcdef",
            "type": "function",
            "function": {"name": x.name, "arguments": _json(x.arguments) if as_text else x.arguments},
        }
        for number, x in enumerate(piece for piece in pieces if isinstance(piece, Call))
    ]
    extras = {"reasoning_content": reasoning, "tool_calls": calls}
    return {"role": "assistant", "content": content or None} | {key: value for key, value in extras.items() if value}


def round_trip(model):
    assert model.format.has_calls, "no calls were learnt"
    calls = CALLS[: 1 if model.format.syntax.calls[0].separator is None else 2]
    pieces = _read_back(model, calls)
    sent = as_message(pieces)
    results = [
        {"role": "tool", "tool_call_id": call["id"], "content": f"{RESULT} {number}"}
        for number, call in enumerate(sent["tool_calls"])
    ]
    prompt = model.prompt([QUESTION, sent, *results])
    assert prompt == model.prompt([QUESTION, as_message(pieces, as_text=False), *results]), "JSON text differs"
    request = ChatCompletions.shape.model_validate({"messages": [QUESTION, sent, *results]})
    served = model.prompt(ChatCompletions(request, "").job({}).prompt.messages)
    for text in ("7Kx.py", *(result["content"] for result in results)):
        assert prompt.count(text) == served.count(text) == 1, f"{text!r} is not in the next prompt once"
    answer = as_message(_read_back(model, [Text(ANSWER)]))
    assert model.prompt([QUESTION, sent, *results, answer, QUESTION]).count(ANSWER) == 1, "the answer is lost"


def _read_back(model, wanted):
    syntax, prompt = model.format.syntax, "".join(model.prompt([QUESTION]).split())
    is_off = any(prompt.endswith("".join((each.start + each.end).split())) for each in syntax.reasoning)
    prompt, text = model.reply(as_message([Reasoning("" if is_off else THOUGHT), *wanted], as_text=False))
    expected = [Reasoning(THOUGHT)] * (THOUGHT in text) + wanted
    for sizes in (None, [1] * len(text)):
        pieces = read(model.format, text, prompt, sizes=sizes)
        assert pieces == expected, f"{text!r} is read as {pieces}"
    return pieces
