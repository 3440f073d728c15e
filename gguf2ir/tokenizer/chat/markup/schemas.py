"""What a tool's JSON schema says about its arguments. It comes from a client, so it may be anything."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from gguf2ir.tokenizer.chat.markup.literals import parse_literal
from gguf2ir.tokenizer.chat.markup.scanner import MismatchError

Schema = Mapping[str, Any]
_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}


def parameters_by_name(tools: Sequence[Mapping[str, Any]]) -> dict[str, Schema]:
    functions = (_mapping(_mapping(tool).get("function")) for tool in tools)
    return {x["name"]: _mapping(x.get("parameters")) for x in functions if isinstance(x.get("name"), str) and x["name"]}


def properties(parameters: Schema) -> dict[str, Schema]:
    found = [_mapping(part.get("properties")) for part in _parts(parameters, parameters)]
    return {key: _mapping(schema) for each in found for key, schema in each.items()}


def required(schema: Schema) -> list[Any]:
    return _list(schema.get("required"))


def only_part_with(keyword: str, schema: Schema, root: Schema) -> Schema:
    """Empty if there is none, or a choice among several."""
    found = [part for part in _parts(schema, root) if _mapping(part.get(keyword))]
    return found[0] if len(found) == 1 else {}


def string_choices(schema: Schema, root: Schema) -> list[str]:
    """Empty if any string will do."""
    choices = []
    for part in _parts(schema, root):
        listed = [part["const"]] if "const" in part else _list(part.get("enum"))
        if not listed and "string" in (_list(part.get("type")) or [part.get("type")]):
            return []
        choices += [each for each in listed if isinstance(each, str)]
    return choices


def type_of(value: Any) -> str:
    return _TYPES.get(type(value), "null")


def allowed_types(schema: Schema, root: Schema) -> set[str]:
    """Empty where it does not say."""
    types = set()
    for part in _parts(schema, root):
        named = part.get("type")
        types |= {each for each in (_list(named) or [named]) if isinstance(each, str)}
        if named is None:
            types |= set(map(type_of, [part["const"]] if "const" in part else _list(part.get("enum"))))
    return types | ({"integer"} if "number" in types else set())


def from_text(text: str, types: set[str]) -> Any:
    """The value of an argument that is written the same whether or not it is a string."""
    if types == {"string"}:
        return text
    try:
        value = parse_literal(text)
    except MismatchError:
        return text
    if "string" in types or not types:
        return value if type_of(value) != "string" and (not types or type_of(value) in types) else text
    return typed(value, types)


def typed(value: Any, types: set[str]) -> Any:
    """Models put numbers and lists in quotation marks, and leave them off a string of digits."""
    if not types or type_of(value) in types:
        return value
    if isinstance(value, str):
        read = from_text(value, set())
        return read if type_of(read) in types else value
    if isinstance(value, float) and value.is_integer() and "integer" in types:
        return int(value)
    return json.dumps(value) if "string" in types and isinstance(value, int | float) else value


def _parts(schema: Schema, root: Schema) -> Iterator[Schema]:
    """It, and those that it refers to or is made of."""
    unread, seen = [schema], set()
    while unread:
        if not (part := unread.pop()) or id(part) in seen:
            continue
        seen.add(id(part))
        yield part
        unread += [_mapping(each) for key in ("anyOf", "oneOf", "allOf") for each in _list(part.get(key))]
        if isinstance(path := part.get("$ref"), str) and path.startswith("#"):
            target = root
            for key in path.split("/")[1:]:
                target = _mapping(target.get(key.replace("~1", "/").replace("~0", "~")))
            unread.append(target)


def _mapping(value: Any) -> Schema:
    return value if isinstance(value, Mapping) else {}


def _list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []
