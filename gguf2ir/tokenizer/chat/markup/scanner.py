"""Reads text that arrives in pieces, with the same result however it is split.

A step is a generator that yields when it needs more text. Markup has a bounded length and nothing else is read twice,
so the time is linear.
"""

import re
from collections.abc import Callable, Generator, Iterable, Iterator
from functools import lru_cache
from typing import NamedTuple, TypeVar

from gguf2ir.tokenizer.chat.markup.syntax import ID, INDEX, KEY, NAME, PLACEHOLDER

_T = TypeVar("_T")
Step = Generator[None, None, _T]
_GAP = r"\s{0,40}+"
_SPACED = "{}[](),:="
_SPACE = re.compile(r"\s*")


class MismatchError(Exception):
    """The text is not what it began as."""


class Found(NamedTuple):
    which: int
    word: str  # the name or key in it
    length: int


class Markup:
    """Any of some texts, of which the first that fits wins. Models are loose with white space, and so is this."""

    def __init__(self, texts: tuple[str, ...], letters: str) -> None:
        whole, begun = [], []
        for number, text in enumerate(texts):
            atoms = list(_atoms(text, letters))
            word = next((at for at, atom in enumerate(atoms) if atom.endswith("{1,200}")), None)
            named = (f"(?P<w{number}>{atom})" if at == word else atom for at, atom in enumerate(atoms))
            whole.append(f"(?P<t{number}>{''.join(named)})")
            begun.append("".join([*atoms[:1], *(rf"(?:{atom}|\Z)" for atom in atoms[1:])]))
        self.whole = re.compile("|".join(whole) or "(?!)")
        self.begun = re.compile("|".join([*begun, r"\Z"]))  # A match that reaches the end may yet turn out otherwise.

    def found(self, match: re.Match[str] | None) -> Found | None:
        if not match:
            return None
        which = int((match.lastgroup or "")[1:])
        return Found(which, (match.groupdict().get(f"w{which}") or "").strip(), len(match[0]))


def unusual_letters(words: Iterable[str]) -> str:
    return "".join(sorted(set(re.sub(r"\w", "", "".join(words)))))


@lru_cache(256)
def markup(*texts: str, letters: str = "") -> Markup:
    """`letters` may be in a name or a key, besides the usual ones."""
    return Markup(texts, letters)


def _atoms(text: str, letters: str) -> Iterator[str]:
    parts = re.findall(rf"(?s){PLACEHOLDER}|\s+|.", text.strip())
    backtracks = True  # Only once, which bounds the work.
    for before, part in zip(["", *parts], parts, strict=False):
        is_joint = before and (part == "<" or before == ">" or part in _SPACED or before in _SPACED)
        if part.isspace() or (is_joint and not before.isspace()):
            yield _GAP
        if part in (NAME, KEY):
            yield rf"[\w.$@\-{re.escape(letters)}]{{1,200}}" + ("" if backtracks else "+")
            backtracks = False
        elif not part.isspace():
            yield {ID: r"[\w.:\-]{0,80}+", INDEX: r"\d{1,9}+"}.get(part) or re.escape(part)
    if re.search(r"\w\s+\Z", text[-50:]):
        yield r"(?!\w)"


class Scanner:
    def __init__(self) -> None:
        self._text, self._at = "", 0
        self.is_over = self.is_cut_off = False
        self.taken: list[str] | None = None  # Where it is a list, what is read is added.

    def add(self, text: str) -> None:
        self._text, self._at = self._text[self._at :] + text, 0

    def take(self, length: int) -> str:
        text = self._text[self._at : self._at + length]
        self._at += len(text)
        if self.taken is not None:
            self.taken.append(text)
        return text

    def ahead(self, length: int = 1) -> Step[str]:
        """Shorter only at the end."""
        while len(self._text) - self._at < length and not self.is_over:
            yield
        return self._text[self._at : self._at + length]

    def run(self, pattern: re.Pattern[str] = _SPACE) -> Step[str]:
        """Reads all that fits a repeated class of characters."""
        parts = []
        while True:
            match = pattern.match(self._text, self._at)
            parts.append(self.take(len(match[0]) if match else 0))
            if self._at < len(self._text) or self.is_over:
                return "".join(parts)
            yield

    def peek(self, wanted: Markup) -> Step[Found | None]:
        while not self.is_over and self.ends_in(wanted):
            yield
        return wanted.found(wanted.whole.match(self._text, self._at))

    def accept(self, wanted: Markup) -> Step[Found | None]:
        """Reads white space, and then the markup if it is there."""
        yield from self.run()
        if found := (yield from self.peek(wanted)):
            self.take(found.length)
        return found

    def until(self, wanted: Markup, keep: Callable[[str], object]) -> Step[Found | None]:
        """Hands over the text before the markup. If none comes, what might have become it is left to read."""
        while True:
            match = (self.is_over and wanted.whole.search(self._text, self._at)) or None
            begun = match or wanted.begun.search(self._text, self._at)
            assert begun
            keep(self.take(begun.start() - self._at))
            if self.is_over or begun.end() < len(self._text):
                return wanted.found(wanted.whole.match(self._text, self._at))
            yield

    def ends_in(self, wanted: Markup) -> bool:
        """Whether all that is left to read may be the start of the markup."""
        begun = wanted.begun.match(self._text, self._at)
        return begun is not None and begun.end() == len(self._text)

    def skip_last(self, wanted: Markup) -> bool:
        """Reads to the end, if the text has ended before or within the markup."""
        if has_ended := self.is_over and self.ends_in(wanted):
            self.rest()
        return has_ended

    def rest(self) -> str:
        return self.take(len(self._text))


def finished(step: Step[_T]) -> _T:
    """The result of a step whose scanner has all its text."""
    try:
        next(step)
    except StopIteration as stop:
        return stop.value
    raise AssertionError("a step waits for text after the end")
