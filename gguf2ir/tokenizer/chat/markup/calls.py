"""Reads tool calls of one syntax."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from gguf2ir.tokenizer.chat.markup import schemas
from gguf2ir.tokenizer.chat.markup.literals import literal, parse_literal
from gguf2ir.tokenizer.chat.markup.scanner import Found, Markup, MismatchError, Scanner, Step, markup, unusual_letters
from gguf2ir.tokenizer.chat.markup.syntax import NAME, TAG, Argument, CallSyntax

_ARGUMENT_KEYS = ("arguments", "parameters")  # Models mix them up.


class CallReader:
    def __init__(self, syntax: CallSyntax, tools: Mapping[str, schemas.Schema]) -> None:
        self.syntax, self._tools = syntax, tools
        self._letters = unusual_letters(tools)
        self._head, self._tail = syntax.head, syntax.tail
        # Where the name and the arguments are members of one JSON object, a model may write them in any order.
        self._keys = _member_keys(syntax)
        if self._keys:
            self._head, self._tail = syntax.head.rpartition("{")[0], syntax.tail.partition("}")[2]
        if self._keys and syntax.is_bare and not (syntax.opening + self._head).strip():
            self.starts = tuple(f'{{"{key}"' for key in (self._keys[0], "type"))  # Else JSON answers would not stream.
        else:
            self.starts = (syntax.opening + self._head + ("{" if self._keys else ""),)

    def first(self, scanner: Scanner) -> Step[tuple[str, dict[str, Any]]]:
        """The scanner is at one of `starts`. Raises MismatchError, as `next` does."""
        found = yield from scanner.accept(self._markup(self.syntax.opening + self._head))
        return (yield from self._call(scanner, found))

    def has_next(self, scanner: Scanner) -> Step[bool]:
        """Reads the closing if there is none."""
        following = [self._separated + ("{" if self._keys else "")] if self.syntax.separator is not None else []
        if (yield from scanner.peek(self._markup(*following))):
            return True
        closing = self._markup(self.syntax.closing)
        if self.syntax.closing.strip() and (found := (yield from scanner.peek(closing))):
            scanner.take(found.length)
        elif not scanner.skip_last(closing) and scanner.is_cut_off:
            scanner.skip_last(self._markup(*following))
        return False

    def next(self, scanner: Scanner) -> Step[tuple[str, dict[str, Any]]]:
        return (yield from self._call(scanner, (yield from scanner.accept(self._markup(self._separated)))))

    def has_begun(self, text: str) -> bool:
        """Whether an unfinished text is a call, and no other JSON."""
        return not self.syntax.is_bare or bool(self.syntax.opening) or any(name in text for name in self._tools)

    @property
    def _separated(self) -> str:
        return (self.syntax.separator or "") + self._head

    def _markup(self, *texts: str) -> Markup:
        return markup(*texts, letters=self._letters)

    def _call(self, scanner: Scanner, head: Found | None) -> Step[tuple[str, dict[str, Any]]]:
        name = head.word if head else ""
        if self._keys:
            name, arguments = self._members((yield from literal(scanner)))
        elif name not in self._tools:
            raise MismatchError
        elif self.syntax.style == "json":
            arguments = yield from literal(scanner)
        else:
            arguments = yield from self._arguments(scanner, name)
        if isinstance(arguments, str):
            arguments = parse_literal(arguments)
        if not isinstance(arguments, dict):
            raise MismatchError
        if self._tail.strip() and not (yield from scanner.accept(tail := self._markup(self._tail))):
            has_ended = scanner.skip_last(tail)  # A model may end its reply without it.
            if scanner.is_cut_off or not has_ended:
                raise MismatchError
        if self.syntax.style == "tags":
            return name, arguments
        return name, {key: schemas.typed(value, self._types(name, key)) for key, value in arguments.items()}

    def _members(self, call: Any) -> tuple[str, Any]:
        assert self._keys
        name_key, arguments_key = self._keys
        name = call.get(name_key) if isinstance(call, dict) else None
        if not isinstance(name, str) or name not in self._tools:
            raise MismatchError
        if (key := next((key for key in (arguments_key, *_ARGUMENT_KEYS) if key in call), None)) is not None:
            return name, {} if call[key] is None else call[key]
        if len(call) > 1:  # Its arguments are somewhere else.
            raise MismatchError
        return name, {}

    def _arguments(self, scanner: Scanner, name: str) -> Step[dict[str, Any]]:
        """Leaves the tail to read, but not unless it has begun: more arguments might have been meant."""
        syntax, arguments = self.syntax, {}
        letters = unusual_letters(schemas.properties(self._tools[name]))
        forms = sorted(syntax.arguments, key=lambda form: -len(form.start))
        starts = [form.start for form in forms]
        ending = _first_mark(self._tail)
        followers = (*dict.fromkeys(syntax.comma + start for start in starts), ending)
        if syntax.style == "literals":
            after = (syntax.separator, syntax.closing) if self._tail.strip() == ending else ("",)
            ends = [ending + _first_mark(each) for each in after if each is not None]
            followers = (*followers[:-1], *ends, *(syntax.comma + end for end in ends))
        while found := (yield from scanner.accept(markup(*starts, letters=letters))):
            form = forms[found.which]
            if syntax.style == "literals":
                arguments[found.word] = yield from literal(scanner, syntax.quote, followers)
            else:
                text = yield from _bare_text(scanner, form, followers, letters)
                said = {each.type for each in forms if each.start == form.start}
                arguments[found.word] = schemas.from_text(text, _narrowed(self._types(name, found.word), said))
            if syntax.comma.strip():
                yield from scanner.accept(self._markup(syntax.comma))
        if not (yield from scanner.peek(self._markup(ending))):
            scanner.skip_last(markup(*starts, ending, letters=letters))
            raise MismatchError
        return arguments

    def _types(self, name: str, key: str) -> set[str]:
        parameters = self._tools[name]
        return schemas.allowed_types(schemas.properties(parameters).get(key, {}), parameters)


def _bare_text(scanner: Scanner, form: Argument, followers: tuple[str, ...], letters: str) -> Step[str]:
    """A closing tag is part of the text, unless the call goes on after it as it should."""
    parts: list[str] = []
    if not (yield from scanner.until(markup(*(f"{form.end} {x}" for x in followers), letters=letters), parts.append)):
        scanner.rest()
        raise MismatchError
    yield from scanner.accept(markup(form.end, letters=letters))
    before, after = form.start[len(form.start.rstrip()) :], form.end[: -len(form.end.lstrip())]
    return "".join(parts).removeprefix(before).removesuffix(after)


def _first_mark(text: str) -> str:
    """The first tag, or else the first character."""
    return found[0] if (found := re.match(rf"{TAG}|.", text.strip())) else ""


def _narrowed(allowed: set[str], said: set[str]) -> set[str]:
    """Some markup says whether a value is a string, which settles it where the schema does not."""
    if said == {"string"}:
        return said if "string" in allowed or not allowed else allowed
    return allowed if "string" in said else (allowed - {"string"} or allowed)


def _member_keys(syntax: CallSyntax) -> tuple[str, str] | None:
    """Those of the name and the arguments."""
    with suppress(MismatchError):
        inside = syntax.head.rpartition("{")[2] + "[]" + syntax.tail.partition("}")[0]
        keys = {str(value): key for key, value in parse_literal("{" + inside + "}").items()}
        if syntax.style == "json" and NAME in keys and "[]" in keys:
            return keys[NAME], keys["[]"]
    return None
