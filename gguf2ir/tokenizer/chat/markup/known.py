"""The formats that cannot be learnt, as the template shows only one of the model's ways to write a call, or none."""

import re
from dataclasses import dataclass

from gguf2ir.tokenizer.chat.markup.syntax import Argument, Around, CallSyntax, Syntax


@dataclass(frozen=True)
class Known:
    sign: str  # a pattern for what the template renders from tools, a call, its result and an answer
    syntax: Syntax
    is_whole: bool = False  # Else it only stands in for calls that cannot be learnt.
    names_ids: bool = False  # The model takes a call's id to be "functions.NAME:INDEX".


_NAMED_JSON = '{"name": "$NAME", "arguments": '
_HARMONY_NEXT = "<|end|><|start|>assistant"
_HARMONY_HEADS = (
    "<|channel|>commentary to=functions.$NAME <|constrain|>json<|message|>",
    *(
        f"{address} {constraint}$ID<|message|>"
        for address in ("<|channel|>$ID to=functions.$NAME", " to=functions.$NAME<|channel|>$ID")
        for constraint in ("<|constrain|>", "")
    ),
)
_KNOWN = (
    Known(  # gpt-oss
        r"<\|start\|>assistant<\|channel\|>final<\|message\|>",
        Syntax(
            reasoning=(Around("<|channel|>analysis<|message|>", _HARMONY_NEXT),),
            text_starts=(
                "<|channel|>final<|message|>",
                "<|channel|>final <|constrain|>$ID<|message|>",
                "<|channel|>final $ID<|message|>",
                "<|channel|>commentary<|message|>",
            ),
            breaks=(_HARMONY_NEXT,),
            calls=tuple(map(CallSyntax, _HARMONY_HEADS)),
            reasons=True,
        ),
        is_whole=True,
    ),
    Known(  # Kimi K2, whose own template writes the id and no name
        r"<\|tool_call_begin\|>[\w.:]+<\|tool_call_argument_begin\|>",
        Syntax(
            calls=(
                CallSyntax(
                    opening="<|tool_calls_section_begin|>",
                    head="<|tool_call_begin|>functions.$NAME:$INDEX<|tool_call_argument_begin|>",
                    tail="<|tool_call_end|>",
                    separator="",
                    closing="<|tool_calls_section_end|>",
                ),
            )
        ),
        names_ids=True,
    ),
    Known(  # LFM2
        r"List of tools: (<\|tool_list_start\|>)?\[",
        Syntax(
            calls=(
                CallSyntax(
                    opening="<|tool_call_start|>[",
                    head="$NAME(",
                    tail=")",
                    separator=", ",
                    closing="]<|tool_call_end|>",
                    style="literals",
                    arguments=(Argument("string", "$KEY=", ""),),
                    comma=", ",
                    true="True",
                ),
            )
        ),
    ),
    Known(  # Granite 3
        r"<\|start_of_role\|>(available_)?tools<\|end_of_role\|>",
        Syntax(calls=(CallSyntax(_NAMED_JSON, "}", opening="<|tool_call|>[", separator=", ", closing="]"),)),
    ),
    Known(  # Hermes' calls, where only the system prompt describes them, as for SmolLM3
        r'<tool_call>\s*\{"name": <',
        Syntax(calls=(CallSyntax("<tool_call>\n" + _NAMED_JSON, "}\n</tool_call>", separator="\n"),)),
    ),
)


def known_format(rendering: str) -> Known | None:
    return next((each for each in _KNOWN if re.search(each.sign, rendering)), None)
