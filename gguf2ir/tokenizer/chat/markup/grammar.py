"""xgrammar's structural tags, which hold a model to its own syntax."""

import json
import re
from collections.abc import Mapping
from typing import Any

from gguf2ir.tokenizer.chat.markup import schemas
from gguf2ir.tokenizer.chat.markup.syntax import ID, INDEX, NAME, CallSyntax, Syntax

_Format = dict[str, Any]
_PATTERNS = {ID: {"type": "regex", "pattern": "[a-zA-Z0-9]{9}"}, INDEX: {"type": "regex", "pattern": "[0-9]{1,3}"}}
_NOTHING: _Format = {"type": "grammar", "grammar": 'root ::= ""'}
_SPACE: _Format = {"type": "regex", "pattern": r"[ \n]{0,2}"}


def call_grammar(
    syntax: Syntax, prompt: str, tools: Mapping[str, schemas.Schema], required: bool, parallel: bool
) -> str | None:
    if not (syntax.calls and tools):
        return None
    form = syntax.calls[0]
    if required:
        return _tag(_after_reasoning(syntax, prompt, _calls(form, tools, parallel)))
    return None


def answer_grammar(syntax: Syntax, prompt: str, schema: schemas.Schema) -> str:
    start, end = ("".join(texts[:1]) for texts in (syntax.text_starts, syntax.text_ends))
    start = "" if prompt.rstrip().endswith(start.strip()) else start
    return _tag(_after_reasoning(syntax, prompt, _sequence(_text(start), _json(schema), _text(end))))


def _tag(form: _Format) -> str:
    return json.dumps({"type": "structural_tag", "format": form}, ensure_ascii=False)


def _after_reasoning(syntax: Syntax, prompt: str, answer: _Format) -> _Format:
    if begun := syntax.open_reasoning(prompt):
        return _sequence(_free_text("", begun.end.strip()), _SPACE, answer)
    if not syntax.reasons or prompt.rstrip().endswith((marks := syntax.reasoning[0]).end.strip()):
        return answer
    return _sequence(_optional(_sequence(_free_text(marks.start.rstrip(), marks.end.strip()), _SPACE)), answer)


def _calls(syntax: CallSyntax, tools: Mapping[str, schemas.Schema], parallel: bool) -> _Format:
    def call(name: str, parameters: schemas.Schema) -> _Format:
        head, tail = (_text(text, name) for text in (syntax.head, syntax.tail))
        return _sequence(head, _arguments(syntax, parameters), tail)

    one = _any_of(*(call(name, parameters) for name, parameters in tools.items()))
    if parallel and syntax.separator is not None:
        tags = [{"type": "tag", "begin": "", "content": one, "end": ""}]
        one = {"type": "tags_with_separator", "tags": tags, "separator": syntax.separator, "at_least_one": True}
    return _sequence(_text(syntax.opening), one, _text(syntax.closing))


def _arguments(syntax: CallSyntax, parameters: schemas.Schema) -> _Format:
    if syntax.style == "json":
        return _json({"type": "object", "properties": {}, **parameters})
    return _NOTHING


def _text(text: str, name: str = "") -> _Format:
    parts = re.split(f"({re.escape(ID)}|{re.escape(INDEX)})", text)
    return _sequence(*(_PATTERNS.get(part) or _const(part.replace(NAME, name)) for part in parts))


def _const(text: str) -> _Format:
    return {"type": "const_string", "value": text} if text else _NOTHING


def _json(schema: schemas.Schema) -> _Format:
    return {"type": "json_schema", "json_schema": dict(schema)}


def _free_text(start: str, end: str) -> _Format:
    return {"type": "tag", "begin": start, "content": {"type": "any_text"}, "end": end}


def _sequence(*elements: _Format) -> _Format:
    kept = [each for each in elements if each is not _NOTHING]
    return {"type": "sequence", "elements": kept} if len(kept) > 1 else kept[0] if kept else _NOTHING


def _any_of(*elements: _Format) -> _Format:
    return {"type": "or", "elements": list(elements)} if len(elements) > 1 else elements[0]


def _optional(element: _Format) -> _Format:
    return _any_of(element, _NOTHING)
