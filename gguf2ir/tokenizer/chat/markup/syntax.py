"""How a model writes a reply, as data. Its texts are markup, in which these placeholders stand for what varies."""

import re
from dataclasses import dataclass
from typing import Literal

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
    text_ends: tuple[str, ...] = ()
    calls: tuple[CallSyntax, ...] = ()
    reasons: bool = False  # The template shows that the model does. Others may, unasked.

    def open_reasoning(self, prompt: str) -> Around | None:
        """The one that the prompt has begun."""
        return next((each for each in self.reasoning if prompt.rstrip().endswith(each.start.strip())), None)
