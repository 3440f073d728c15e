"""xgrammar's structural tags, which hold a model to its own syntax."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from gguf2ir.tokenizer.chat.markup import schemas
from gguf2ir.tokenizer.chat.markup.syntax import ID, INDEX, KEY, NAME, PLACEHOLDER, CallSyntax, Syntax

_Format = dict[str, Any]
_PATTERNS = {ID: {"type": "regex", "pattern": "[a-zA-Z0-9]{9}"}, INDEX: {"type": "regex", "pattern": "[0-9]{1,3}"}}
_NOTHING: _Format = {"type": "grammar", "grammar": 'root ::= ""'}
_SPACE: _Format = {"type": "regex", "pattern": r"[ \n]{0,4}"}
_PYTHON_STRING: _Format = {"type": "regex", "pattern": r"'([^'\\]|\\['\\nrt])*'"}
_DEEP, _WIDE = 2, 16  # Beyond these a value is JSON, since references can make a short schema endless.


def call_grammar(
    syntax: Syntax, prompt: str, tools: Mapping[str, schemas.Schema], required: bool, parallel: bool
) -> str | None:
    """Unless `required`, any text may come first, and it leads into a call only where it starts one."""
    if not (syntax.calls and tools):
        return None
    form = syntax.calls[0]
    if _has_begun_text(syntax, prompt):
        form = replace(form, opening=form.opening.removeprefix(syntax.text_starts[0]))
    if not parallel or re.search(PLACEHOLDER, (form.separator or "") + form.closing):
        form = replace(form, separator=None)
    if required:
        return _tag(_after_reasoning(syntax, prompt, _calls(form, tools, required)))
    # xgrammar lets a repetition be optional only if it is all there is, or has an end.
    if form.is_bare or (form.separator is not None and form.opening and not form.closing):
        return None
    start = re.split(PLACEHOLDER, form.opening + form.head)[0].lstrip()
    if any(start in text for text in syntax.text_starts):
        return None
    free = _sequence({"type": "any_text", "excludes": [start]}, _calls(form, tools, required))
    return _tag(_after_reasoning(syntax, prompt, free))


def answer_grammar(syntax: Syntax, prompt: str, schema: schemas.Schema) -> str:
    start = "" if _has_begun_text(syntax, prompt) else "".join(syntax.text_starts[:1])
    return _tag(_after_reasoning(syntax, prompt, _sequence(_text(start), _json(schema), _text(syntax.text_end))))


def _tag(form: _Format) -> str:
    return json.dumps({"type": "structural_tag", "format": form}, ensure_ascii=False)


def _has_begun_text(syntax: Syntax, prompt: str) -> bool:
    return bool(syntax.text_starts) and prompt.endswith(syntax.text_starts[0])


def _after_reasoning(syntax: Syntax, prompt: str, answer: _Format) -> _Format:
    if begun := syntax.open_reasoning(prompt):
        return _sequence(_free_text("", begun.end.strip()), _SPACE, answer)
    if not (syntax.reasons and syntax.reasoning) or _has_begun_text(syntax, prompt):
        return answer
    marks = syntax.reasoning[0]
    start, end = marks.start.strip(), marks.end.strip()
    before = prompt.rstrip().removesuffix(end)
    if before != prompt.rstrip() and (marks.end not in syntax.breaks or before.rstrip().endswith(start)):
        return _sequence(_SPACE, answer)  # The prompt has switched it off.
    return _sequence(_optional(_sequence(_free_text(marks.start.rstrip(), end), _SPACE)), answer)


def _calls(syntax: CallSyntax, tools: Mapping[str, schemas.Schema], required: bool) -> _Format:
    def call(name: str, parameters: schemas.Schema) -> _Format:
        return _sequence(_text(syntax.head, name), _arguments(syntax, parameters), _text(syntax.tail, name))

    one = _any_of(*(call(name, parameters) for name, parameters in tools.items()))
    if syntax.separator is None:
        calls = _sequence(_text(syntax.opening), one, _text(syntax.closing))
    else:
        if not syntax.closing:
            return _sequence(_text(syntax.opening), _repeated(one, syntax.separator, required))
        calls = _sequence(_text(syntax.opening), _between("", _repeated(one, syntax.separator, True), syntax.closing))
    return calls if required else _optional(calls)


def _arguments(syntax: CallSyntax, parameters: schemas.Schema) -> _Format:
    if syntax.style == "json":
        return _json({"properties": {}, **parameters, "type": "object"})
    return _members(syntax, schemas.only_part_with("properties", parameters, parameters) or parameters, parameters, 0)


def _members(syntax: CallSyntax, schema: schemas.Schema, root: schemas.Schema, depth: int) -> _Format:
    """In the order of the schema, as in xgrammar's JSON, or sorted where the model has learnt so."""
    named, required = schemas.properties(schema), schemas.required(schema)
    keys = sorted(named, key=str.lower) if syntax.sorts_keys else list(named)
    written = {key: _member(syntax, key, named[key], root, depth) for key in keys}

    def following(keys: list[str]) -> Iterator[_Format]:
        for key in keys:
            member = _sequence(_const(syntax.comma), written[key])
            yield member if key in required else _optional(member)

    def at_least_one(keys: list[str]) -> _Format:
        """The first has no comma before it. Halving keeps the grammar small."""
        if len(keys) == 1:
            return written[keys[0]]
        early, late = keys[: len(keys) // 2], keys[len(keys) // 2 :]
        from_early = _sequence(at_least_one(early), *following(late))
        return from_early if any(key in required for key in early) else _any_of(from_early, at_least_one(late))

    if not (syntax.comma and keys):
        return _sequence(*following(keys))
    return at_least_one(keys) if any(key in required for key in keys) else _optional(at_least_one(keys))


def _member(syntax: CallSyntax, key: str, schema: schemas.Schema, root: schemas.Schema, depth: int) -> _Format:
    types = schemas.allowed_types(schema, root) or {"string"}
    kind = "string" if "string" in types else min(types, key=lambda kind: (kind == "null", kind))
    form = next((each for each in syntax.arguments if each.type == kind), syntax.arguments[0])
    start, end = (text.replace(KEY, key) for text in (form.start, form.end))
    if kind == "string" and syntax.style == "tags":
        return _bare_string(start, end, schema, root)
    return _sequence(_const(start), _literal(syntax, schema, root, depth), _const(end))


def _bare_string(start: str, end: str, schema: schemas.Schema, root: schemas.Schema) -> _Format:
    """It is held to its choices, but not to a pattern or a length."""
    if choices := schemas.string_choices(schema, root):
        return _any_of(*(_const(start + choice + end) for choice in choices))
    return _sequence(_free_text(start, end.strip()), _const(end[len(end.rstrip()) :]))


def _literal(syntax: CallSyntax, schema: schemas.Schema, root: schemas.Schema, depth: int) -> _Format:
    """JSON, or the model's own spelling where it has one: denied that, it might rather leave a list empty."""
    as_json = _json({name: root[name] for name in ("$defs", "definitions") if name in root} | dict(schema))
    types = schemas.allowed_types(schema, root) - {"null"}
    if types == {"boolean"} and syntax.true == "True" and not schema.keys() & {"enum", "const"}:
        return _any_of(_const("True"), _const("False"))
    if syntax.style != "literals":
        return as_json
    if types == {"string"} and syntax.quote:
        return _bare_string(syntax.quote, syntax.quote, schema, root)
    if types == {"string"} and schema.keys() <= {"type", "title", "description", "default"}:
        return _any_of(as_json, _PYTHON_STRING)
    if types == {"array"} and depth < 2 * _DEEP and (array := schemas.only_part_with("items", schema, root)):
        item = _literal(syntax, array["items"], root, depth + 1)
        return _between("[", _repeated(item, syntax.comma, bool(array.get("minItems"))), "]")
    members = schemas.only_part_with("properties", schema, root)
    if types == {"object"} and syntax.quote and depth < _DEEP and 0 < len(schemas.properties(members)) <= _WIDE:
        return _sequence(_const("{"), _members(syntax, members, root, _DEEP), _const("}"))
    return as_json


def _text(text: str, name: str = "") -> _Format:
    parts = re.split(f"({re.escape(ID)}|{re.escape(INDEX)})", text)
    return _sequence(*(_PATTERNS.get(part) or _const(part.replace(NAME, name)) for part in parts))


def _const(text: str) -> _Format:
    return {"type": "const_string", "value": text} if text else _NOTHING


def _json(schema: schemas.Schema) -> _Format:
    return {"type": "json_schema", "json_schema": dict(schema)}


def _free_text(start: str, end: str) -> _Format:
    return _between(start, {"type": "any_text"}, end)


def _between(start: str, content: _Format, end: str) -> _Format:
    return {"type": "tag", "begin": start, "content": content, "end": end}


def _repeated(element: _Format, separator: str, at_least_one: bool) -> _Format:
    """It must be the last of all, or lie directly between two texts."""
    tags = [_between("", element, "")]
    return {"type": "tags_with_separator", "tags": tags, "separator": separator, "at_least_one": at_least_one}


def _sequence(*elements: _Format) -> _Format:
    kept = [each for each in elements if each is not _NOTHING]
    return {"type": "sequence", "elements": kept} if len(kept) > 1 else kept[0] if kept else _NOTHING


def _any_of(*elements: _Format) -> _Format:
    return {"type": "or", "elements": list(elements)} if len(elements) > 1 else elements[0]


def _optional(element: _Format) -> _Format:
    return _any_of(element, _NOTHING)
