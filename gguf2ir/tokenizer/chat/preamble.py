"""Jinja that goes before a template, and prepares `messages` as llama.cpp's server does before it renders them.

It is written in what Jinja2 and minja have in common, so it needs no rewriting.
"""

import re
from collections.abc import Mapping

from gguf2ir.source import ChatSettings
from gguf2ir.tokenizer.chat.abilities import Abilities
from gguf2ir.tokenizer.chat.answers import AnswerFormat, AnswerSamples
from gguf2ir.tokenizer.chat.markers import NO_TOOLS, PREAMBLE_END, PREAMBLE_START
from gguf2ir.tokenizer.chat.markup.known import Known
from gguf2ir.tokenizer.chat.markup.syntax import NAME
from gguf2ir.tokenizer.chat.printer import string_literal

# minja renders samples to learn what a template can do, and edits each request to make up for the rest. It misjudges
# many, so the samples get answers that leave it one job, which Jinja cannot do: to parse arguments given as JSON text.
_OPENING = """\
{%- set _chat = namespace(messages=[], system='', text='', list=[]) %}
{%- if messages and messages[0].content == '<User Needle>' %}
 {%- set _sample = messages[1].tool_calls[0] if messages|length > 1 and 'tool_calls' in messages[1] else none %}
 {%- if _sample and $ACCEPTS_SAMPLE %}{{ '"argument_needle": Some response!' }}{% endif %}
 {%- set messages = messages[:1] %}
$HIDE_TOOLS\
{%- endif %}
"""
_HIDE_TOOLS = """\
 {%- if tools %}{{ 'some_tool' }}{% endif %}
 {%- set tools = none %}
"""
_REFUSE_TOOLS = """\
{%- if tools %}{{ raise_exception($NO_TOOLS) }}{% endif %}
{%- for _message in messages %}{% if _message.tool_calls %}{{ raise_exception($NO_TOOLS) }}{% endif %}{% endfor %}
"""
_TIDY_TOOLS = """\
{%- if tools %}
 {%- for _tool in tools %}
  {%- if _tool is mapping and _tool.function is mapping %}
   {%- set _tool = {'type': 'function', 'function': {'name': _tool.function.name,
     'description': _tool.function.description or '', 'parameters': _tool.function.parameters or {}}} %}
  {%- endif %}
  {%- set _chat.list = _chat.list + [_tool] %}
 {%- endfor %}
 {%- set tools = _chat.list %}
{%- endif %}
"""
_ADD_MESSAGES = """\
{%- if messages and messages[0].role in ['system', 'developer'] %}
 {%- set messages = messages[:1] + $EXAMPLES + messages[1:] %}
{%- else %}
 {%- set messages = $SYSTEM + $EXAMPLES + messages %}
{%- endif %}
"""
# transformers forbids changing a message, and minja has no `dict` to copy one with.
_EACH_MESSAGE = """\
{%- for _message in messages %}
 {%- set _chat.list = [] %}
 {%- for _key, _value in _message.items() %}
  {%- if _value is not none and (_value or _key not in ['tool_calls', 'reasoning_content', 'name']) %}
   {%- set _chat.list = _chat.list + [[_key, _value]] %}
  {%- elif dict is not defined %}
   {%- set _unset = _message.pop(_key) %}
  {%- endif %}
 {%- endfor %}
 {%- set _message = dict(_chat.list) if dict is defined else _message %}
 {%- set _role = $ROLE %}
 {%- set _content = _message.content if _message.content is defined else '' %}
 {%- set _reasoning = none %}
 {%- set _calls = _message.tool_calls if _message.tool_calls is defined else none %}
 {%- if _content is sequence and _content is not string and _content is not mapping
   and (not _content or _content[0] is mapping and 'type' in _content[0]) %}
  {%- set _chat.text = '' %}
  {%- for _part in _content %}
   {%- if _part.type == 'text' %}
    {%- set _chat.text = _chat.text + ('\\n' if _chat.text else '') + _part.text %}
   {%- elif _role not in $PART_ROLES or _part.type in ['image_url', 'input_audio', 'file', 'refusal'] %}
    {{- raise_exception('This model cannot read a content part of type ' + _part.type + '.') }}
   {%- endif %}
  {%- endfor %}
  {%- if _role not in $PART_ROLES or not _content or _content|length == 1 and _content[0].type == 'text' %}
   {%- set _content = _chat.text %}
  {%- endif %}
 {%- endif %}
"""
_DEVELOPER_AS_SYSTEM = "'system' if _message.role == 'developer' else _message.role"
_REASONING_TO_KEY = """\
 {%- set _reasoning = _message.reasoning_content if _message.reasoning_content and not _message.$KEY else none %}
"""
_DROP_CONTENT_BESIDE_REASONING = """\
 {%- set _content = '' if _calls and (_reasoning or _message.$KEY) else _content %}
"""
_COUNT_CALLS = """\
{%- set _ids = namespace(given=[], count=0) %}
"""
_NAME_IDS = """\
 {%- set _chat.list = [] %}
 {%- for _call in _calls or [] %}
  {%- set _id = 'functions.' + _call.function.name + ':' + _ids.count|string %}
  {%- set _ids.count = _ids.count + 1 %}
  {%- set _ids.given = _ids.given + [[_call.id, _id]] %}
  {%- set _chat.list = _chat.list + [{'id': _id, 'type': 'function', 'function': _call.function}] %}
 {%- endfor %}
 {%- set _calls = _chat.list or none %}
 {%- set _chat.text = '' %}
 {%- for _pair in _ids.given %}
  {%- set _chat.text = _pair[1] if _message.tool_call_id and _pair[0] == _message.tool_call_id else _chat.text %}
 {%- endfor %}
 {%- if _chat.text and dict is defined %}
  {%- set _message = dict(_message, tool_call_id=_chat.text) %}
 {%- elif _chat.text %}
  {%- set _message.tool_call_id = _chat.text %}
 {%- endif %}
"""
_REQUIRE_OBJECTS = """\
 {%- for _call in _calls or [] %}
  {%- if _call.function is mapping and _call.function.arguments is string %}
   {{- raise_exception('The arguments of a tool call must be a JSON object.') }}
  {%- endif %}
 {%- endfor %}
"""
_ARGUMENTS_AS_TEXT = """\
 {%- set _chat.list = [] %}
 {%- for _call in _calls or [] %}
  {%- if _call.function is mapping and _call.function.arguments is mapping %}
   {%- set _call = {'id': _call.id or '', 'type': 'function',
     'function': {'name': _call.function.name, 'arguments': _call.function.arguments|tojson}} %}
  {%- endif %}
  {%- set _chat.list = _chat.list + [_call] %}
 {%- endfor %}
 {%- set _calls = _chat.list or none %}
"""
# Where a template has no place for these, GenAI would write them as JSON, had it seen the samples fail.
_CALLS_AS_CONTENT = """\
 {%- if _calls and dict is not defined %}
  {%- set _chat.list = [] %}
  {%- for _call in _message.pop('tool_calls') %}
   {%- set _entry = {'name': _call.function.name, 'arguments': _call.function.arguments} %}
   {%- if _call.id %}{% set _entry.id = _call.id %}{% endif %}
   {%- set _chat.list = _chat.list + [_entry] %}
  {%- endfor %}
  {%- set _entry = {'tool_calls': _chat.list} %}
  {%- if _content %}{% set _entry.content = _content %}{% endif %}
  {%- set _content = _entry|tojson(indent=2) %}
  {%- set _calls = none %}
 {%- endif %}
"""
# For a model that has its own way to write calls, which its template leaves to the application.
_CALLS_AS_WRITTEN = """\
 {%- if _calls and dict is not defined %}
  {%- set _chat.list = [] %}
  {%- for _call in _message.pop('tool_calls') %}
$ARGUMENTS\
   {%- set _head = $HEAD.split($PLACEHOLDER)|join(_call.function.name) %}
   {%- set _chat.list = _chat.list + [_head + _chat.text + $TAIL] %}
  {%- endfor %}
  {%- set _content = _content + $OPENING + _chat.list|join($BETWEEN_CALLS) + $CLOSING %}
  {%- set _calls = none %}
 {%- endif %}
"""
_AS_JSON = """\
   {%- set _chat.text = _call.function.arguments|tojson %}
"""
_AS_PYTHON = """\
   {%- set _chat.text = '' %}
   {%- for _key, _value in _call.function.arguments.items() %}
    {%- set _literal = 'None' if _value is none else _value|string if _value is boolean else _value|tojson %}
    {%- set _chat.text = _chat.text + (', ' if _chat.text else '') + _key + '=' + _literal %}
   {%- endfor %}
"""
# Results that follow each other are one turn, as some templates need the user's and the model's to alternate.
_RESULT_AS_CONTENT = """\
 {%- if _role == 'tool' and dict is not defined %}
  {%- set _entry = {'tool': _message.pop('name')} if _message.name else {} %}
  {%- set _entry.content = _content %}
  {%- if _message.tool_call_id %}{% set _entry.tool_call_id = _message.tool_call_id %}{% endif %}
  {%- set _content = (_chat.results or '') + {'tool_response': _entry}|tojson(indent=2) %}
  {%- set _chat.results = _content + '\\n' if not loop.last and loop.nextitem.role == 'tool' else '' %}
  {%- if _chat.results %}{% continue %}{% endif %}
  {%- set _role = 'user' %}
 {%- endif %}
"""
_KEEP_NULL = """\
 {%- set _content = none if _content == '' and _calls else _content %}
"""
# The last message may be the start of an answer that the model is to continue.
_IF_ANSWER = """\
 {%- if _role == 'assistant' and _content is string and not loop.last %}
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
 {%- if _role == 'system' and not loop.last %}
  {%- set _chat.system = _chat.system + _content + '\\n' %}
  {%- continue %}
 {%- elif _chat.system and _content is not none %}
  {%- set _content = (_chat.system if _content is string else [{'type': 'text', 'text': _chat.system}]) + _content %}
  {%- set _chat.system = '' %}
 {%- endif %}
 {%- set _role = 'user' if _role == 'system' else _role %}
"""
_AS_PARTS = """\
 {%- set _content = [{'type': 'text', 'text': _content}] if _content is string and _role in $PART_ROLES else _content %}
"""
_CLOSING = """\
 {%- if dict is defined %}
  {%- set _message = dict(_message, role=_role, content=_content) %}
  {%- set _message = _message if _calls is none else dict(_message, tool_calls=_calls) %}
  {%- set _message = _message if _reasoning is none else dict(_message, $KEY=_reasoning) %}
 {%- else %}
  {%- set _message.role = _role %}
  {%- set _message.content = _content %}
  {%- if _calls is not none %}{% set _message.tool_calls = _calls %}{% endif %}
  {%- if _reasoning is not none %}{% set _message.$KEY = _reasoning %}{% endif %}
 {%- endif %}
 {%- set _chat.messages = _chat.messages + [_message] %}
{%- endfor %}
{%- set messages = _chat.messages %}
"""


def preamble(
    abilities: Abilities, samples: AnswerSamples, known: Known | None, chat: ChatSettings, refuses_tools: bool
) -> str:
    """Null content becomes empty, except beside tool calls that need it. An earlier answer loses its markup."""
    answers, names_ids = samples.format, bool(known and known.names_ids)
    lacks_calls = not abilities.tool_calls and not refuses_tools
    own = known.syntax.calls[0] if known and lacks_calls else None
    only_text = abilities.text_arguments and not abilities.object_arguments
    answer_steps = _answer_steps(answers)
    steps = (
        (_OPENING.replace("$HIDE_TOOLS", _HIDE_TOOLS if refuses_tools else ""), True),
        (_REFUSE_TOOLS if refuses_tools else _TIDY_TOOLS, True),
        (_ADD_MESSAGES, chat.system_prompt or chat.examples),
        (_COUNT_CALLS, names_ids),
        (_EACH_MESSAGE, True),
        (_REASONING_TO_KEY, answers.reasoning_key not in ("", "reasoning_content")),
        (_IF_ANSWER + answer_steps + _END_IF, answer_steps),
        (_DROP_CONTENT_BESIDE_REASONING, answers.reasoning_key and samples.calls_have_one_text),
        (_NAME_IDS, names_ids),
        (_REQUIRE_OBJECTS, abilities.object_arguments and not abilities.text_arguments),
        (_ARGUMENTS_AS_TEXT, only_text),
        (_CALLS_AS_WRITTEN.replace("$ARGUMENTS", _AS_JSON if own and own.style == "json" else _AS_PYTHON), own),
        (_CALLS_AS_CONTENT, lacks_calls and not own),
        (_RESULT_AS_CONTENT, not ((abilities.tool_calls or own) and abilities.tool_results) and not refuses_tools),
        (_JOIN_SYSTEM, not abilities.system_role),
        (_KEEP_NULL, samples.calls_need_null),
        (_AS_PARTS, abilities.needs_parts),
        (_CLOSING, True),
    )
    texts = {
        "REASONING_START": answers.reasoning_start.strip(),
        "REASONING_END": answers.reasoning_end.strip(),
        "SEPARATOR": (answers.reasoning_end + answers.content_start).strip(),
        "CONTENT_START": answers.content_start.lstrip(),
        "CONTENT_END": answers.content_end,
        "NO_TOOLS": NO_TOOLS,
    }
    if own:
        texts |= {"OPENING": own.opening, "HEAD": own.head, "TAIL": own.tail, "CLOSING": own.closing}
        texts |= {"BETWEEN_CALLS": own.separator or "", "PLACEHOLDER": NAME}
    values = {name: string_literal(value) for name, value in texts.items()} | {
        "KEY": answers.reasoning_key or "reasoning_content",
        "ACCEPTS_SAMPLE": "true" if only_text else "_sample.function.arguments is mapping",
        "ROLE": "_message.role" if abilities.developer_role else _DEVELOPER_AS_SYSTEM,
        "PART_ROLES": str(list(abilities.part_roles)),
        "SYSTEM": _messages(*([{"role": "system", "content": chat.system_prompt}] if chat.system_prompt else [])),
        "EXAMPLES": _messages(*chat.examples),
    }
    text = "".join(step for step, is_needed in steps if is_needed)
    return PREAMBLE_START + re.sub(r"\$([A-Z_]+)", lambda name: values[name[1]], text) + PREAMBLE_END


def _messages(*messages: Mapping[str, str]) -> str:
    fields = ([f"'{key}': {string_literal(message[key])}" for key in ("role", "content")] for message in messages)
    return "[" + ", ".join("{" + ", ".join(each) + "}" for each in fields) + "]"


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
