"""The conversations on which a chat template is checked."""

import json
from dataclasses import dataclass, field, replace
from typing import Any

Json = dict[str, Any]


@dataclass(frozen=True)
class Conversation:
    """A template whose prompt lacks one of `must_show` does not support the feature, so it is not compared."""

    feature: str
    messages: list[Json]
    must_show: tuple[str, ...]
    tools: list[Json] | None = None
    variables: Json = field(default_factory=dict)
    add_generation_prompt: bool = True
    parsed: list[Json] | None = None  # The messages as llama.cpp's server reads them, if they differ.

    @property
    def uses_tools(self) -> bool:
        return bool(self.tools) or any(message.get("tool_calls") for message in self.messages)


def _tool(name: str, description: str, properties: Json, required: list[str]) -> Json:
    parameters = {"type": "object", "properties": properties, "required": required}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


def _tool_turns(calls: dict[str, Json], as_text: bool, named_from: int | None = None) -> list[Json]:
    """With `named_from`, ids hold the name and a number that counts from there."""
    request: Json = {"role": "assistant", "content": "", "tool_calls": []}
    results = []
    for number, (name, arguments) in enumerate(calls.items()):
        function = {"name": name, "arguments": json.dumps(arguments) if as_text else arguments}
        call_id = f"call0000{number}" if named_from is None else f"functions.{name}:{named_from + number}"
        request["tool_calls"].append({"id": call_id, "type": "function", "function": function})
        results.append({"role": "tool", "tool_call_id": call_id, "name": name, "content": "18 °C, dry"})
    return [request, *results]


_SYSTEM = {"role": "system", "content": "Be brief.\nUse 'metric' units. "}
_QUESTION = {"role": "user", "content": ' How warm is it in "Zürich" <today>?\n'}
_ANSWER = {"role": "assistant", "content": "Mild, I'd say.\n\nTake a coat 🧥"}
_FOLLOW_UP = {"role": "user", "content": "And in 東京?"}
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning", "thought", "tool_plan")
_THOUGHT_APART = _ANSWER | dict.fromkeys(REASONING_KEYS, "It is spring.")
_TURNS = [_QUESTION, _ANSWER, _FOLLOW_UP]

_WEATHER_PARAMETERS = {
    "city": {"type": "string", "description": 'Its name, such as "Zürich".'},
    "unit": {"type": "string", "description": "The scale.", "enum": ["celsius", "fahrenheit"], "default": "celsius"},
    "hours": {"type": "array", "description": "When.", "items": {"type": "integer"}},
    "margin": {"type": "number", "description": "In degrees.", "default": 0.5},
    "windChill": {"type": "boolean", "description": "Whether to allow for wind.", "default": None},
    "area": {"type": "object", "description": "Where.", "properties": {"km": {"type": "integer"}}, "required": ["km"]},
}
TOOLS = [
    _tool("get_weather", "Look up a city's weather.\nIt may be <1 h old.", _WEATHER_PARAMETERS, ["city"]),
    _tool("get_time", "The time now.", {}, []),
]
_ONE_CALL = {"get_weather": {"city": "Bern", "hours": [9, 12], "margin": 1.5, "windChill": True, "area": {"km": 5}}}
_TWO_CALLS = {"get_weather": {"city": "Genève", "unit": None}, "get_time": {}}

PLAIN_CHAT, TOOL_CALLS, NULL_CONTENT, FED_BACK = "a plain chat", "tool calls", "null content", "the model's own answers"
DEVELOPER_ROLE, OPENAI_SHAPES, TEXT_ARGUMENTS = "a developer message", "OpenAI's messages", "arguments as JSON text"
# The version of the preamble that first handled each of these.
PREPARED_SINCE = {FED_BACK: 1, NULL_CONTENT: 1, DEVELOPER_ROLE: 2, OPENAI_SHAPES: 2, TEXT_ARGUMENTS: 2}
# The template variables that switch reasoning: Qwen's and most others', and DeepSeek's and Granite's.
THINKING = {state: dict.fromkeys(("enable_thinking", "thinking"), state == "on") for state in ("on", "off")}
_ASKED, _BRIEFED, _CALLED = ("How warm",), ("How warm", "Be brief"), ("Bern", "18 °C")


def _with_null(conversation: Conversation) -> Conversation:
    """OpenAI's clients send null for empty content."""
    messages = [message | {"content": message["content"] or None} for message in conversation.messages]
    return replace(conversation, feature=NULL_CONTENT, messages=messages, parsed=conversation.messages)


def _as_from_openai(conversation: Conversation) -> Conversation:
    """With content in parts, unset fields spelled out, and tools that llama.cpp's server would tidy."""
    unset: Json = {"tool_calls": [], "function_call": None, "reasoning_content": None}
    messages = []
    for message in conversation.messages:
        parts = [{"type": "text", "text": line} for line in message["content"].split("\n", 1) if line]
        messages.append((unset if message["role"] == "assistant" else {}) | message | {"content": parts or None})
    strict = [
        {"function": tool["function"] | {"strict": True}, "type": "function"} for tool in conversation.tools or ()
    ]
    return replace(conversation, feature=OPENAI_SHAPES, messages=messages, tools=strict or None)


CONVERSATIONS = (
    Conversation(PLAIN_CHAT, [_QUESTION], _ASKED),
    Conversation("several turns", _TURNS, _ASKED),
    Conversation("several turns", [*_TURNS, _ANSWER], _ASKED, add_generation_prompt=False),
    Conversation("a system prompt", [_SYSTEM, _QUESTION], _BRIEFED),
    Conversation(DEVELOPER_ROLE, [_SYSTEM | {"role": "developer"}, _QUESTION], _BRIEFED),
    _as_from_openai(Conversation("", [_SYSTEM, *_TURNS], _BRIEFED)),
    _as_from_openai(Conversation("", [_QUESTION], ("get_time",), TOOLS)),
    Conversation("a system prompt", [_SYSTEM, *_TURNS], _BRIEFED),
    *(
        Conversation(f"thinking {state}", messages, _ASKED, variables=variables)
        for state, variables in THINKING.items()
        for messages in ([_QUESTION], [*_TURNS, _THOUGHT_APART, _QUESTION])
    ),
    _with_null(Conversation("", [_QUESTION, _ANSWER | {"content": ""}, _FOLLOW_UP], _ASKED)),
    Conversation("tools", [_QUESTION], ("get_time",), TOOLS),
    Conversation("tools", [_SYSTEM, *_TURNS], ("get_time", *_BRIEFED), TOOLS),
)
# For a template that looks for reasoning in the content, and has no key for it.
_THOUGHT_INSIDE = _ANSWER | {"content": "<think>\nIt is spring.\n</think>\n\nMild."}
REASONING_IN_CONTENT = tuple(
    Conversation(f"thinking {state}", [_QUESTION, _THOUGHT_INSIDE, _FOLLOW_UP], _ASKED, variables=variables)
    for state, variables in THINKING.items()
)


def tool_turns(as_text: bool) -> list[Json]:
    """A question, a call whose arguments hold "Bern", and its result, which holds "18 °C"."""
    return [_QUESTION, *_tool_turns(_ONE_CALL, as_text)]


def tool_calls() -> list[Json]:
    """Answers that call one tool or two, with their arguments in either form."""
    return [_tool_turns(calls, as_text)[0] for calls in (_ONE_CALL, _TWO_CALLS) for as_text in (False, True)]


def tool_conversations(arguments_as_text: bool, names_ids: bool) -> tuple[Conversation, ...]:
    """Most templates take a call's arguments as an object, and a few as JSON text."""
    first, second = (0, len(_ONE_CALL)) if names_ids else (None, None)
    one, two = _tool_turns(_ONE_CALL, arguments_as_text, first), _tool_turns(_TWO_CALLS, arguments_as_text, second)
    with_text = [_QUESTION, *_tool_turns(_ONE_CALL, True, first)]
    return (
        Conversation(TEXT_ARGUMENTS, with_text, _CALLED, parsed=[_QUESTION, *one]),
        Conversation(TEXT_ARGUMENTS, with_text, ("get_time", *_CALLED), TOOLS, parsed=[_QUESTION, *one]),
        _as_from_openai(Conversation("", [_QUESTION, *one], _CALLED)),
        Conversation(TOOL_CALLS, [_QUESTION, *one], _CALLED),
        Conversation(TOOL_CALLS, [_QUESTION, *one], ("get_time", *_CALLED), TOOLS),
        Conversation(TOOL_CALLS, [_QUESTION, *one, _ANSWER, _FOLLOW_UP, *two], ("The time now", *_CALLED), TOOLS),
        _with_null(Conversation("", [_QUESTION, *one], _CALLED)),
    )
