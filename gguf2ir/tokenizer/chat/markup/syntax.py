"""How a model writes a reply, as data. Its texts are markup, in which these placeholders stand for what varies."""

import re
from collections.abc import Callable, Iterator
from dataclasses import astuple, dataclass, replace
from typing import Any, Literal

NAME, KEY, ID, INDEX = "$NAME", "$KEY", "$ID", "$INDEX"
PLACEHOLDER = r"\$(?:NAME|KEY|ID|INDEX)"
TAG = r"<[^<>]+>|\[/?[A-Z_ ]+\]"


@dataclass(frozen=True)
class Around:
    start: str
    end: str


@dataclass(frozen=True)
class Argument:
    """What is written around a value of one of JSON Schema's types."""

    type: str
    start: str
    end: str


@dataclass(frozen=True)
class CallSyntax:
    """Calls are `opening`, then `head` arguments `tail` for each with `separator` between them, then `closing`.

    The arguments are one JSON object, or each is written as in `arguments`: with its value as a literal, as in
    Python, or as bare text between tags.
    """

    head: str
    tail: str = ""
    opening: str = ""
    separator: str | None = None  # None where a reply has only one call
    closing: str = ""
    style: Literal["json", "literals", "tags"] = "json"
    arguments: tuple[Argument, ...] = ()
    comma: str = ""  # between arguments
    quote: str = ""  # around a literal string that has no escapes
    true: str = "true"
    sorts_keys: bool = False

    @property
    def is_bare(self) -> bool:
        """Whether it begins as ordinary text may, so that it counts only at the start of an answer."""
        start = (self.opening + self.head).lstrip()
        return start.startswith((NAME, ID, INDEX, "{", "[", '"', "`")) and not re.match(TAG, start)


@dataclass(frozen=True)
class Syntax:
    """A grammar enforces the first of each, and the others are only read."""

    reasoning: tuple[Around, ...] = ()
    text_starts: tuple[str, ...] = ()
    text_end: str = ""
    breaks: tuple[str, ...] = ()  # After one of these, anything may start again.
    calls: tuple[CallSyntax, ...] = ()
    reasons: bool = False  # The template shows that the model does. Others may, unasked.

    @property
    def text(self) -> str:
        """Holds all of its markup."""
        return "\n".join(_texts(astuple(self)))

    def open_reasoning(self, prompt: str) -> Around | None:
        """The one that the prompt has begun."""
        return next((each for each in self.reasoning if prompt.rstrip().endswith(each.start.strip())), None)

    def rewritten(self, change: Callable[[str], str]) -> "Syntax":
        """With its markup changed, and without any of which nothing is left."""
        reasoning = (Around(change(each.start), change(each.end)) for each in self.reasoning)
        fields = ("opening", "head", "tail", "closing")
        changes: list[dict[str, Any]] = [{name: change(getattr(x, name)) for name in fields} for x in self.calls]
        return replace(
            self,
            reasoning=tuple(each for each in reasoning if each.start.strip() and each.end.strip()),
            text_starts=tuple(filter(str.strip, map(change, self.text_starts))),
            breaks=tuple(filter(str.strip, map(change, self.breaks))),
            calls=tuple(replace(each, **new) for each, new in zip(self.calls, changes, strict=True)),
        )


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, tuple):
        yield from (text for each in value for text in _texts(each))
