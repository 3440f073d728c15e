"""Find a form of a template that GenAI renders as Jinja2 renders the original. This runs in the sandbox."""

import re
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import replace
from os.path import commonprefix
from pathlib import Path

from jinja2 import nodes

from gguf2ir.tokenizer.chat.abilities import abilities_of, served
from gguf2ir.tokenizer.chat.answers import AnswerSamples
from gguf2ir.tokenizer.chat.conversations import (
    CONVERSATIONS,
    REASONING_IN_CONTENT,
    TEXT_ARGUMENTS,
    Conversation,
    tool_conversations,
)
from gguf2ir.tokenizer.chat.engines import JINJA, GenAI, Jinja, RenderError, RunawayError
from gguf2ir.tokenizer.chat.expressions import ExpressionRewriter, helpers_for
from gguf2ir.tokenizer.chat.markers import NO_TOOLS, PREAMBLE_START
from gguf2ir.tokenizer.chat.markup.known import known_format
from gguf2ir.tokenizer.chat.markup.learning import learn_syntax
from gguf2ir.tokenizer.chat.markup.samples import Samples
from gguf2ir.tokenizer.chat.markup.syntax import TAG, Syntax
from gguf2ir.tokenizer.chat.preamble import preamble
from gguf2ir.tokenizer.chat.printer import UnprintableError, print_template, string_literal
from gguf2ir.tokenizer.chat.request import Outcome, Request, Written
from gguf2ir.tokenizer.chat.scopes import ScopeRewriter

_WITH_BOS = """\
{%- set _prompt %}
SOURCE{{ '' }}{% endset %}
{{- _prompt if _prompt.startswith($BOS) else $BOS + _prompt }}"""


def check_template(request: Request, empty_folder: Path) -> Outcome:
    try:
        reference = _Reference(request, empty_folder)
        if not JINJA.parse(request.source).find(nodes.Name):
            return Outcome(request.source, unusable="it is fixed text")
        if request.form is not None:
            return reference.compare(request.form)
        outcome, answers = _best_form(reference, request.source, request.lacks_tools), reference.answers
        call = "" if NO_TOOLS in outcome.form else answers.tool_call()
        ending = re.findall(rf"\A\s*({TAG})", answers.ending)  # The export makes it a stop token, if none follows.
        stops = request.stops if any(stop in answers.ending for stop in request.stops) else (*request.stops, *ending)
        return replace(
            outcome,
            answer_markup=answers.markup(request.source),
            answer_ending=answers.ending,
            tool_call=call,
            syntax=learn(Written(outcome.form, request.tokens, stops), empty_folder),
        )
    except (RenderError, RunawayError) as error:
        return Outcome(request.source, unusable=textwrap.shorten(str(error), 200))
    except (OSError, MemoryError):
        raise
    except Exception as error:  # A template can provoke any error in the engines.
        return Outcome(request.source, unusable=f"it causes {type(error).__name__}")


def learn(written: Written, empty_folder: Path) -> Syntax:
    """From what GenAI renders, since the model sees that, and so writes its calls alike."""
    engine = GenAI(written.form, written.tokens, empty_folder)
    return learn_syntax(Samples(engine, written.stops, written.hidden), written.form)


def _best_form(reference: "_Reference", source: str, lacks_tools: bool) -> Outcome:
    if not reference.conversations:
        cause = reference.first_error or "the user's message does not appear"
        return Outcome(reference.with_bos(next(_forms(source))), unchecked=textwrap.shorten(cause, 200))
    outcomes = {}
    for form in _forms(source):
        outcomes[form] = reference.compare(reference.completed(form, lacks_tools))
        if not outcomes[form].failures:
            return outcomes[form]
    best = min(outcomes.values(), key=lambda outcome: len(outcome.failures))
    for form in outcomes:
        without_tools = reference.compare(reference.completed(form, refuses_tools=True))
        if not without_tools.failures:
            return replace(without_tools, tool_failure=next(iter(best.failures.values())))
    return best


def rewrite(source: str) -> tuple[str, bool]:
    """An equivalent template, and whether the original has something that minja rejects."""
    tree = JINJA.parse(source)
    ScopeRewriter(tree).visit(tree)
    expressions = ExpressionRewriter(tree)
    expressions.visit(tree)
    return print_template([*helpers_for(tree.body), *tree.body]), expressions.minja_rejects


def _forms(source: str) -> Iterator[str]:
    """The original is preferred, unless it would fail on a path that the conversations may not take."""
    try:
        rewritten, minja_rejects = rewrite(source)
    except (UnprintableError, RecursionError, ValueError):
        yield source
    else:
        yield from (rewritten, source) if minja_rejects else (source, rewritten)


class _Reference:
    """The original in Jinja2, given the messages as by llama.cpp's server, and the conversations that it supports."""

    def __init__(self, request: Request, empty_folder: Path) -> None:
        self._request, self._empty_folder = request, empty_folder
        self._original = Jinja(request.source, request.tokens)
        self._bos = request.tokens["bos_token"] if request.add_bos else ""
        self._has_bos: list[bool] = []
        self.first_error = ""
        self.answers = AnswerSamples(self._original, request.stops)
        self._abilities = abilities_of(self._original, request.source)
        self.conversations = self._shown(CONVERSATIONS)
        self._known = known_format(Samples(self._original, request.stops).whole_chat())
        names_ids = bool(self._known and self._known.names_ids)
        self.conversations += self._shown(tool_conversations(not self._abilities.object_arguments, names_ids))
        if not self.answers.format.reasoning_key:
            self.conversations += self._shown(REASONING_IN_CONTENT)
        self.conversations += self._shown(list(self.answers.format.conversations()))

    def completed(self, form: str, refuses_tools: bool) -> str:
        start = preamble(self._abilities, self.answers, self._known, self._request.chat, refuses_tools)
        return self.with_bos(start + form)

    def with_bos(self, form: str) -> str:
        if not self._bos or (self._has_bos and all(self._has_bos)):
            return form
        wrapper = _WITH_BOS.replace("$BOS", string_literal(self._bos))  # Some templates set `bos_token` themselves.
        return wrapper.replace("SOURCE", form.removesuffix("\n"))  # Jinja2 drops a template's last line end.

    def compare(self, form: str) -> Outcome:
        """Both engines must render a form with a preamble rightly: transformers and servers read the same file."""
        conversations = [each for each in self.conversations if not (each.uses_tools and NO_TOOLS in form)]
        failures: dict[str, str] = {}
        try:
            genai = GenAI(form, self._request.tokens, self._empty_folder)
            others: list[GenAI | Jinja] = [Jinja(form, self._request.tokens)] if PREAMBLE_START in form else []
        except RenderError as error:
            return Outcome(form, len(conversations), {each.feature: str(error) for each in conversations})
        for conversation in conversations:
            # Only GenAI can parse JSON.
            for engine in [genai] if conversation.feature == TEXT_ARGUMENTS else [genai, *others]:
                # The clock may tick between two renderings of a template that shows the time.
                if self._fault(engine, conversation) and (fault := self._fault(engine, conversation)):
                    failures.setdefault(conversation.feature, fault)
        return Outcome(form, len(conversations), failures)

    def _fault(self, engine: GenAI | Jinja, conversation: Conversation) -> str | None:
        try:
            found = engine.render(conversation)
        except RenderError as error:
            return str(error)
        expected = [self._bos + text.removeprefix(self._bos) for text in self._renderings(conversation)]
        return None if found in expected else _first_difference(expected[0], found)

    def _renderings(self, conversation: Conversation) -> list[str]:
        """llama.cpp leaves absent tools undefined, and transformers makes them none. Templates expect either."""
        texts, conversation = [], served(conversation, self._abilities, self._request.chat)
        for absent in ({}, {"tools": None, "documents": None}):
            try:
                texts.append(self._original.render(conversation, **absent))
            except RenderError as error:
                self.first_error = self.first_error or str(error)
        return texts

    def _shown(self, conversations: Sequence[Conversation]) -> list[Conversation]:
        shown = []
        for conversation in conversations:
            texts = self._renderings(conversation)
            self._has_bos += [text.startswith(self._bos) for text in texts]
            if texts and all(part in texts[0] for part in conversation.must_show):
                shown.append(conversation)
        return shown


def _first_difference(expected: str, found: str) -> str:
    at = len(commonprefix([expected, found]))  # noqa: RUF071 (these are not paths)
    span = slice(max(at - 20, 0), at + 30)
    return f"it writes {found[span]!r} for {expected[span]!r}"
