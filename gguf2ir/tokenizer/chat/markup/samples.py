"""What a template writes for sample answers: each as the model would generate it, and as it would be decoded."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

from gguf2ir.tokenizer.chat.answers import common_start
from gguf2ir.tokenizer.chat.conversations import REASONING_KEYS, THINKING, Conversation, Json
from gguf2ir.tokenizer.chat.engines import Engine, RenderError

Calls = Mapping[str, Mapping[str, Any]]  # the arguments by the tool's name
NAMES, IDS = ("zeta_tool", "omega_tool"), ("aZ3kQ9xW1", "bY4mR8vT2")
KEYS = ("zulu_key", "alfa_key")  # Not in order, to show whether a template sorts them.
CONTENT, REASONING = "Pong it is", "It wants pong"
_LONGEST_ANSWER = 5000
_QUESTION = {"role": "user", "content": "What is ping?"}
_TYPED = {"count": "integer", "share": "number", "flag": "boolean", "items": "array", "table": "object"}
_TYPED |= dict.fromkeys(KEYS, "string")
_PROPERTIES = {key: {"type": kind, "description": "Any."} for key, kind in _TYPED.items()}
_PARAMETERS = {"type": "object", "properties": _PROPERTIES, "required": []}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "A tool.", "parameters": _PARAMETERS}}
    for name in NAMES
]


class Samples:
    """`stops` are the texts of the tokens that end generation, and `hidden` of those that decoding drops."""

    def __init__(self, engine: Engine, stops: Collection[str], hidden: Collection[str] = ()) -> None:
        self._engine, self._stops = engine, [stop for stop in stops if stop]
        self._hidden = sorted(filter(None, hidden), key=len, reverse=True)
        self.prompt = self._after_question([], is_prompt=True)  # from the end of the question

    def whole_chat(self) -> str:
        """With tools and an answer, and with a call and its result if the template takes them."""
        answer = {"role": "assistant", "content": CONTENT}
        result = {"role": "tool", "tool_call_id": IDS[0], "name": NAMES[0], "content": "Done"}
        chats = ([answer], [_message({NAMES[0]: {}}, "", ""), result, answer])
        return "\n".join(self._rendered(each, is_prompt=False) for each in chats)

    def answer(self, calls: Calls, content: str = "", reasoning: str = "") -> str:
        """Empty if the template raises an error."""
        message = _message(calls, content, reasoning)
        text = self._after_question([message]) or self._after_question([dict.fromkeys(REASONING_KEYS, "") | message])
        if len(text) > _LONGEST_ANSWER:
            return ""
        text = text.removeprefix(common_start([self.prompt, text]))
        return self.decoded(text[: min((text.index(stop) for stop in self._stops if stop in text), default=None)])

    def decoded(self, text: str) -> str:
        for token in self._hidden:
            text = text.replace(token, "")
        return text

    def _after_question(self, messages: list[Json], is_prompt: bool = False) -> str:
        return self._rendered(messages, is_prompt).rpartition(_QUESTION["content"])[2]

    def _rendered(self, messages: list[Json], is_prompt: bool) -> str:
        for tools in (TOOLS, None):
            conversation = Conversation("", [_QUESTION, *messages], (), tools, THINKING["on"], is_prompt)
            with suppress(RenderError):
                return self._engine.render(conversation)
        return ""


def _message(calls: Calls, content: str, reasoning: str) -> Json:
    functions = [{"name": name, "arguments": dict(arguments)} for name, arguments in calls.items()]
    made = [{"id": id_, "type": "function", "function": each} for id_, each in zip(IDS, functions, strict=False)]
    message: Json = {"role": "assistant", "content": content} | ({"tool_calls": made} if made else {})
    return message | (dict.fromkeys(REASONING_KEYS, reasoning) if reasoning else {})
