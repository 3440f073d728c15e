"""Values as models write them: in JSON, as in Python, or with bare keys and a token for a quote."""

import math
import re
from typing import Any

from gguf2ir.tokenizer.chat.markup.scanner import MismatchError, Scanner, Step, finished, markup

_DEEPEST = 64
_WORD, _BARE_KEY = re.compile(r"[\w.+\-]*"), re.compile(r"[^:,{}\[\]<>\n]*")
_PLAIN = {quote: re.compile(rf"[^\\{quote}]*") for quote in "\"'"}
_CONSTANTS = {"true": True, "True": True, "false": False, "False": False, "null": None, "None": None}
_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,300})(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_ESCAPE = re.compile(r"(?s)\\(u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|U00(?:0[0-9a-fA-F]|10)[0-9a-fA-F]{4}|.)")
_ESCAPED = dict(zip("nrtbf\\/\"'", "\n\r\t\b\f\\/\"'", strict=True))


def parse_literal(text: str) -> Any:
    """Raises MismatchError unless all of the text is one."""
    scanner = Scanner()
    scanner.add(text.strip())
    scanner.is_over = True
    value = finished(literal(scanner))
    if scanner.rest():
        raise MismatchError
    return value


def literal(scanner: Scanner, quote: str = "", followers: tuple[str, ...] = (), depth: int = 0) -> Step[Any]:
    """With `followers`, a quotation mark ends a string only before one of them, as some templates escape nothing."""
    yield from scanner.run()
    first = yield from scanner.ahead()
    if quote and (yield from scanner.accept(markup(quote))):
        parts: list[str] = []
        if not (found := (yield from scanner.until(markup(quote), parts.append))):
            scanner.rest()
            raise MismatchError
        scanner.take(found.length)
        return "".join(parts)
    if quote and scanner.skip_last(markup(quote)):
        raise MismatchError
    if first in _PLAIN:
        return (yield from _string(scanner, followers))
    if first in ("{", "[") and depth < _DEEPEST:
        return (yield from _collection(scanner, quote, depth + 1))
    word = yield from scanner.run(_WORD)
    if word in _CONSTANTS:
        return _CONSTANTS[word]
    if not (number := _NUMBER.fullmatch(word)) or math.isinf(float(word)):
        raise MismatchError
    return float(word) if number[2] or number[3] else int(word)


def _collection(scanner: Scanner, quote: str, depth: int) -> Step[Any]:
    end = {"{": "}", "[": "]"}[scanner.take(1)]
    entries: list[Any] = []
    while not (yield from _has(scanner, end)):
        key = (yield from _key(scanner, quote)) if end == "}" else None
        entries.append((key, (yield from literal(scanner, quote, (), depth))))
        if not (yield from _has(scanner, ",")) and (yield from scanner.ahead()) != end:
            raise MismatchError
    return dict(entries) if end == "}" else [value for _, value in entries]


def _key(scanner: Scanner, quote: str) -> Step[str]:
    is_bare = quote and (yield from scanner.ahead()) not in (*_PLAIN, quote[0])
    key = (yield from scanner.run(_BARE_KEY)).strip() if is_bare else (yield from literal(scanner, quote, (), _DEEPEST))
    if not isinstance(key, str) or not (yield from _has(scanner, ":")):
        raise MismatchError
    return key


def _has(scanner: Scanner, character: str) -> Step[bool]:
    yield from scanner.run()
    return (yield from scanner.ahead()) == character and bool(scanner.take(1))


def _string(scanner: Scanner, followers: tuple[str, ...]) -> Step[str]:
    quote, parts = scanner.take(1), []
    ends = markup(*(f"{quote} {each}" for each in followers))
    while True:
        parts.append((yield from scanner.run(_PLAIN[quote])))
        if not (special := (yield from scanner.ahead())):
            raise MismatchError
        if special != quote:
            parts.append(scanner.take(len((yield from scanner.ahead(2)))))
        elif followers and not (yield from scanner.peek(ends)):
            parts.append(scanner.take(1))
        else:
            scanner.take(1)
            text = _ESCAPE.sub(_unescaped, "".join(parts))
            return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")  # Joins the halves of a pair.


def _unescaped(escape: re.Match[str]) -> str:
    code = escape[1]
    return chr(int(code[1:], 16)) if code[1:] else _ESCAPED.get(code, escape[0])
