"""Jinja that goes before a template, and prepares `messages` as llama.cpp's server does before it renders them.

It is written in what Jinja2 and minja have in common, so it needs no rewriting.
"""

import re

from gguf2ir.tokenizer.chat.answers import AnswerFormat
from gguf2ir.tokenizer.chat.printer import string_literal

_OPENING = """\
{#- Added by gguf2ir: prepare the messages as llama.cpp's server does. #}
{%- set _chat = namespace(messages=[], system=none) %}
{%- for _message in messages %}
 {%- set _content = '' if _message.content is not defined or _message.content is none else _message.content %}
 {%- set _reasoning = none %}
"""
_KEEP_NULL = """\
 {%- set _content = none if _content == '' and _message.tool_calls else _content %}
"""
# The last message may be the start of an answer that the model is to continue.
_IF_ANSWER = """\
 {%- if _message.role == 'assistant' and _content is string and not loop.last %}
"""
_SPLIT_REASONING = """\
  {%- if $HAS_REASONING %}
   {%- set _parts = _content.split($REASONING_END) %}
   {%- set _reasoning = _parts[0].strip() %}
   {%- set _content = _parts[1:]|join($REASONING_END) %}
   {%- set _content = _content.lstrip() %}
$DROP_START\
  {%- endif %}
"""
_DROP_REASONING_START = """\
   {%- set _reasoning = _reasoning.split($REASONING_START)[-1].strip() %}
   {%- set _content = '' if _content.startswith($REASONING_START) else _content %}
"""
_REQUIRE_REASONING = """\
  {%- set _reasoning = '' if _reasoning is none and _message.$KEY is not defined else _reasoning %}
"""
_LAST_CONTENT = """\
  {%- set _content = _content.split($SEPARATOR)[-1] %}
"""
_DROP_CONTENT_START = """\
  {%- set _content = _content.lstrip() %}
  {%- if _content.startswith($CONTENT_START) %}
   {%- set _content = _content.split($CONTENT_START)[1:]|join($CONTENT_START) %}
  {%- endif %}
"""
_DROP_SPACE = """\
  {%- set _content = _content.lstrip() %}
"""
_DROP_CONTENT_END = """\
  {%- if _content.rstrip().endswith($CONTENT_END) %}
   {%- set _content = _content.split($CONTENT_END)[:-1]|join($CONTENT_END) %}
  {%- endif %}
"""
_END_IF = " {%- endif %}\n"
_JOIN_SYSTEM = """\
 {%- if loop.first and _message.role != 'system' %}
  {%- set _chat.system = $SYSTEM %}
 {%- endif %}
 {%- if loop.first and _message.role == 'system' %}
  {%- set _chat.system = _content %}
  {%- continue %}
 {%- elif _chat.system is string and _content is string %}
  {%- set _content = _chat.system + '\\n' + _content %}
  {%- set _chat.system = none %}
 {%- endif %}
"""
_ADD_SYSTEM = """\
 {%- if loop.first and _message.role not in ['system', 'developer'] %}
  {%- set _chat.messages = [{'role': 'system', 'content': $SYSTEM}] %}
 {%- endif %}
"""
# transformers forbids changing a message, and minja has no `dict` to copy one with.
_CLOSING = """\
 {%- if dict is defined %}
  {%- set _message = dict(_message, content=_content) %}
  {%- set _message = _message if _reasoning is none else dict(_message, $KEY=_reasoning) %}
 {%- else %}
  {%- set _message.content = _content %}
  {%- if _reasoning is not none %}{% set _message.$KEY = _reasoning %}{% endif %}
 {%- endif %}
 {%- set _chat.messages = _chat.messages + [_message] %}
{%- endfor %}
{%- set messages = _chat.messages %}
"""


def preamble(answers: AnswerFormat, system_prompt: str | None, has_system_role: bool, calls_need_null: bool) -> str:
    """Null content becomes empty, except beside tool calls if `calls_need_null`. An earlier answer loses its markup.

    `system_prompt` is for conversations without one. Unless `has_system_role`, it goes into the first message.
    """
    steps = _answer_steps(answers)
    text = _OPENING + (_KEEP_NULL if calls_need_null else "") + (_IF_ANSWER + steps + _END_IF if steps else "")
    if system_prompt:
        text += _ADD_SYSTEM if has_system_role else _JOIN_SYSTEM
    texts = {
        "REASONING_START": answers.reasoning_start.strip(),
        "REASONING_END": answers.reasoning_end.strip(),
        "SEPARATOR": (answers.reasoning_end + answers.content_start).strip(),
        "CONTENT_START": answers.content_start.lstrip(),
        "CONTENT_END": answers.content_end,
        "SYSTEM": system_prompt or "",
    }
    values = {name: string_literal(value) for name, value in texts.items()}
    values["KEY"] = answers.reasoning_key or "reasoning_content"
    return re.sub(r"\$([A-Z_]+)", lambda name: values[name[1]], text + _CLOSING)


def _answer_steps(answers: AnswerFormat) -> str:
    steps, is_wrapped = "", bool(answers.content_start.strip())
    if answers.reasoning_key:
        signs = ["_content.lstrip().startswith($REASONING_START)"] if answers.reasoning_start else []
        is_open = answers.prompt_starts_reasoning
        signs.append("$REASONING_END in _content" if is_open else "_content.lstrip().startswith($REASONING_END)")
        steps = _SPLIT_REASONING.replace("$HAS_REASONING", " or ".join(signs))
        steps = steps.replace("$DROP_START", _DROP_REASONING_START if answers.reasoning_start else "")
        steps += _REQUIRE_REASONING if answers.requires_reasoning else ""
        steps += _LAST_CONTENT if is_wrapped else ""
    if answers.content_start:
        steps += _DROP_CONTENT_START if is_wrapped else _DROP_SPACE
    return steps + (_DROP_CONTENT_END if answers.content_end else "")
