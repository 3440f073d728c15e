"""Which of OpenVINO Model Server's parsers read a model's tool calls and reasoning.

The server guesses from words in a template's source, which misleads it where formats share a tag. This goes by the call
that the template writes.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from gguf2ir.folder.manifest import Parsers

NONE = "none"  # The server's word for no parser, and no guess either.
_Ids = Mapping[str, int]


@dataclass(frozen=True)
class _Format:
    """Some parsers look for fixed token ids, and each works only beside one parser of reasoning."""

    tools: str
    call: str  # a pattern for the start of the sample call
    ids: _Ids = field(default_factory=dict)
    reasoning: str = "qwen3"
    reasoning_tag: str = "</think>"
    reasoning_ids: _Ids = field(default_factory=dict)


_LFM2_CALL, _LFM2_START = r"<\|tool_call_start\|>\[get_weather\(", "<|tool_call_start|>"
_JSON_CALL = r'\{\s*"name": ?"get_weather",\s*'
_FORMATS = (
    _Format("gptoss", r"to=functions\.get_weather", {"<|channel|>": 200005}, "gptoss", "<|channel|>"),
    _Format("gemma4", r"<\|tool_call>call:get_weather\{", {"<|tool_call>": 48}, "gemma4", "<channel|>"),
    _Format("onyx", r'<atem:invoke name="get_weather">', {}, "onyx", "to=self"),
    _Format("minicpm5", r'<function name="get_weather">\s*<param name="', {}, "minicpm5", reasoning_ids={"<think>": 8}),
    _Format("lfm2", _LFM2_CALL, {_LFM2_START: 124905}, "lfm2", reasoning_ids={"<think>": 124901}),
    _Format("lfm2", _LFM2_CALL, {_LFM2_START: 10}, NONE),
    _Format("devstral", r"\[TOOL_CALLS\]get_weather\[ARGS\]", {"[TOOL_CALLS]": 9, "[ARGS]": 32}, NONE),
    _Format("mistral", rf'\[TOOL_CALLS\] ?\[{_JSON_CALL}"arguments"'),
    _Format("qwen3coder", r"<tool_call>\s*<function=get_weather>\s*<parameter="),
    _Format("hermes3", rf'<tool_call>\s*{_JSON_CALL}"arguments"'),
    _Format("phi4", rf'functools ?\[{_JSON_CALL}"arguments"'),
    _Format("llama3", rf'\A(<\|python_tag\|>)?{_JSON_CALL}"parameters"'),
)


def server_parsers(call: str, markup: str, ids: _Ids) -> Parsers | None:
    """None where the template writes no `call`: the model may still know a format, so the server is left to guess."""
    if not call:
        return None
    fitting = (each for each in _FORMATS if re.search(each.call, call) and each.ids.items() <= ids.items())
    found = next(fitting, _Format(NONE, ""))
    reasons = found.reasoning_tag in markup and found.reasoning_ids.items() <= ids.items()
    return Parsers(tools=found.tools, reasoning=found.reasoning if reasons else NONE)
