"""Splits a model's reply into text, reasoning and tool calls, as it is generated."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from gguf2ir.tokenizer.chat.markup import grammar, schemas
from gguf2ir.tokenizer.chat.markup.calls import CallReader
from gguf2ir.tokenizer.chat.markup.scanner import MismatchError, Scanner, Step, markup, unusual_letters
from gguf2ir.tokenizer.chat.markup.syntax import PLACEHOLDER, Around, Syntax


@dataclass(frozen=True)
class Text:
    text: str


@dataclass(frozen=True)
class Reasoning:
    text: str


@dataclass(frozen=True)
class Call:
    name: str
    arguments: dict[str, Any]


Piece = Text | Reasoning | Call
Tools = Sequence[Mapping[str, Any]]  # as in OpenAI's chat requests


@dataclass(frozen=True)
class ReplyFormat:
    """By default all is text. `prompt` is always the rendered one, as it may have begun the reasoning."""

    syntax: Syntax = field(default_factory=Syntax)

    @property
    def has_calls(self) -> bool:
        return bool(self.syntax.calls)

    def reader(self, prompt: str, tools: Tools) -> "ReplyReader":
        return ReplyReader(self.syntax, prompt, tools)

    def grammar(self, prompt: str, tools: Tools, *, required: bool, parallel: bool) -> str | None:
        """A structural tag for valid calls to `tools`, or None if there can be none."""
        return grammar.call_grammar(self.syntax, prompt, schemas.parameters_by_name(tools), required, parallel)

    def json_grammar(self, prompt: str, schema: Mapping[str, Any]) -> str:
        """A structural tag for a reply whose text follows the schema."""
        return grammar.answer_grammar(self.syntax, prompt, schema)


class ReplyReader:
    """White space beside markup is dropped with it. What only looks like a call is text."""

    def __init__(self, syntax: Syntax, prompt: str, tools: Tools) -> None:
        self._syntax, self._tools, self._scanner, self._out = syntax, tools, Scanner(), _Output()
        known = schemas.parameters_by_name(tools)
        self._letters = unusual_letters(known)
        readers = [CallReader(each, known) for each in syntax.calls if known]
        self._first_calls = {start: each for each in reversed(readers) for start in each.starts}
        self._later_calls = {start: each for start, each in self._first_calls.items() if not each.syntax.is_bare}
        self._steps = self._read(syntax.open_reasoning(prompt))

    def feed(self, text: str) -> list[Piece]:
        self._scanner.add(text)
        next(self._steps, None)
        return self._out.taken()

    def finish(self, cut_off: bool) -> list[Piece]:
        """`cut_off` says that the model did not end the reply itself. An unfinished call is then dropped."""
        pieces = self.feed("")
        self._scanner.is_over, self._scanner.is_cut_off = True, cut_off
        return pieces + self.feed("")

    def _read(self, begun: Around | None) -> Step[None]:
        syntax, scanner = self._syntax, self._scanner
        if syntax == Syntax():
            yield from scanner.until(markup(), self._out.verbatim)
        if begun:
            yield from self._reasoning(begun)
        reasoning = {each.start: each for each in syntax.reasoning}
        closers = [each.end for each in syntax.reasoning]
        openers = [*self._first_calls, *reasoning, *syntax.text_starts, *syntax.breaks, *closers]
        breaks = [*self._later_calls, *syntax.breaks]
        openers, breaks = _by_preference(openers), _by_preference(breaks)
        is_at_start = True
        while True:
            wanted = markup(*(texts := openers if is_at_start else breaks), letters=self._letters)
            if is_at_start:
                self._out.text((yield from scanner.run()))
                found = yield from scanner.peek(wanted)
            else:
                found = yield from scanner.until(wanted, self._out.text)
            if not found:
                if scanner.is_over and scanner.ends_in(wanted) and (scanner.is_cut_off or not is_at_start):
                    break
                is_at_start = False
            elif reader := self._first_calls.get(text := texts[found.which]):
                yield from self._calls(reader)
                is_at_start = False
            else:
                scanner.take(found.length)
                self._out.markup()
                if text in reasoning:
                    yield from self._reasoning(reasoning[text])
                is_at_start = text not in syntax.text_starts
        rest = scanner.rest()
        if self._is_markup(rest):
            self._out.markup()
        else:
            self._out.text(rest)
        self._out.end()

    def _is_markup(self, unfinished: str) -> bool:
        """Of the end of a reply that might have become markup. A word or a lone bracket may as well be text."""
        return self._scanner.is_cut_off and bool(re.search(r"(?s)[<\[{=].", unfinished))

    def _reasoning(self, marks: Around) -> Step[None]:
        """A call in it is only a draft, unless the model ends the reply there, forgetting to end its reasoning."""
        scanner, out = self._scanner, self._out
        out.markup()
        held: list[str] = []
        found = yield from scanner.until(markup(marks.end, *self._later_calls, letters=self._letters), out.reasoning)
        if found and found.which:
            found = yield from scanner.until(markup(marks.end), held.append)
        rest = "" if found else scanner.rest()
        if found:
            scanner.take(found.length)
        elif held and not scanner.is_cut_off:
            reader = ReplyReader(replace(self._syntax, reasoning=()), "", self._tools)
            pieces = reader.feed("".join(held) + rest) + reader.finish(cut_off=False)
            if all(isinstance(piece, Call) for piece in pieces):
                out.calls(*pieces)
                return
        out.reasoning("".join(held) + ("" if self._is_markup(rest) else rest))
        out.markup()

    def _calls(self, reader: CallReader) -> Step[None]:
        scanner = self._scanner
        scanner.taken = taken = list[str]()
        is_first = True
        try:
            self._out.calls(Call(*(yield from reader.first(scanner))))
            while True:
                space = yield from scanner.run()
                if not (yield from reader.has_next(scanner)):
                    break
                taken[:], is_first = [space], False
                self._out.calls(Call(*(yield from reader.next(scanner))))
        except MismatchError:
            is_unfinished = not (yield from scanner.ahead()) and scanner.is_cut_off
            if is_unfinished and (not is_first or reader.has_begun("".join(taken))):
                self._out.markup()
            else:
                self._out.text("".join(taken))
        finally:
            scanner.taken = None


def _by_preference(texts: list[str]) -> list[str]:
    """Of two markups that fit, the one that says more is meant."""
    return sorted(filter(str.strip, dict.fromkeys(texts)), key=lambda text: -len(re.sub(PLACEHOLDER, "", text)))


class _Output:
    """Holds white space back until it is known not to lie beside markup."""

    def __init__(self) -> None:
        self._pieces: list[Piece] = []
        self._space: list[str] = []
        self._follows_markup = False

    def taken(self) -> list[Piece]:
        pieces, self._pieces = self._pieces, []
        return pieces

    def verbatim(self, text: str) -> None:
        self._pieces += [Text(text)] if text else []

    def text(self, text: str) -> None:
        self._write(Text, text)

    def reasoning(self, text: str) -> None:
        self._write(Reasoning, text)

    def calls(self, *calls: Piece) -> None:
        self._pieces += calls
        self.markup()

    def markup(self) -> None:
        self._space, self._follows_markup = [], True

    def end(self) -> None:
        if not self._follows_markup:
            self.verbatim("".join(self._space))

    def _write(self, kind: type[Text | Reasoning], text: str) -> None:
        if not (body := text.rstrip()):
            self._space.append(text)
            return
        whole = "".join(self._space) + body
        if self._follows_markup:  # A line keeps its indentation.
            space = whole[: -len(whole.lstrip())]
            whole = whole[space.rfind("\n") + 1 or len(space) :]
        self._pieces.append(kind(whole))
        self._space, self._follows_markup = [text[len(body) :]], False
