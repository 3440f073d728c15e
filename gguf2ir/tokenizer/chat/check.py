"""Find a form of a template that GenAI renders as Jinja2 renders the original. This runs in the sandbox."""

import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import replace
from os.path import commonprefix
from pathlib import Path

from jinja2 import nodes

from gguf2ir.tokenizer.chat.answers import AnswerSamples
from gguf2ir.tokenizer.chat.conversations import (
    CONVERSATIONS,
    NULL_CONTENT,
    REASONING_IN_CONTENT,
    TOOL_CALLS,
    WITH_SYSTEM_PROMPT,
    Conversation,
    Json,
    tool_conversations,
)
from gguf2ir.tokenizer.chat.engines import JINJA, GenAI, Jinja, RenderError, RunawayError
from gguf2ir.tokenizer.chat.expressions import ExpressionRewriter, helpers_for
from gguf2ir.tokenizer.chat.preamble import preamble
from gguf2ir.tokenizer.chat.printer import UnprintableError, print_template
from gguf2ir.tokenizer.chat.sandbox import Outcome, Request
from gguf2ir.tokenizer.chat.scopes import ScopeRewriter

_WITH_BOS = """\
{%- set _prompt %}
SOURCE{{ '' }}{% endset %}
{{- _prompt if _prompt.startswith(bos_token) else bos_token + _prompt }}"""

# minja renders a sample call to learn whether a template handles tool calls, but recognises only two ways of writing
# them. In any other template it would replace each call and result with JSON of its own.
_ANSWERING_PROBE = """\
{%- if messages|length > 1 and messages[0].content == '<User Needle>' and messages[1].tool_calls is defined \
and messages[1].tool_calls[0].function.arguments is mapping %}
{{- '"argument_needle": Some response!' }}
{%- else %}
SOURCE{{ '' }}{% endif %}"""


def check_template(request: Request, empty_folder: Path) -> Outcome:
    try:
        reference = _Reference(request, empty_folder)
        if not JINJA.parse(request.source).find(nodes.Name):
            return Outcome(request.source, unusable="it is fixed text")
        outcome = _best_form(reference, request.source) if request.form is None else reference.compare(request.form)
        answers = reference.answers
        return replace(outcome, answer_markup=answers.markup(request.source), tool_call=answers.tool_call())
    except (RenderError, RunawayError) as error:
        return Outcome(request.source, unusable=textwrap.shorten(str(error), 200))
    except (OSError, MemoryError):
        raise
    except Exception as error:  # A template can provoke any error in the engines.
        return Outcome(request.source, unusable=f"it causes {type(error).__name__}")


def _best_form(reference: "_Reference", source: str) -> Outcome:
    if not reference.conversations:
        form = reference.completed(next(_forms(source)), with_preamble=False)
        cause = reference.first_error or "the user's message does not appear"
        return Outcome(form, unchecked=textwrap.shorten(cause, 200))
    outcomes = []
    for form in _forms(source):
        outcomes.append(reference.compare(reference.completed(form, reference.needs_preamble)))
        if NULL_CONTENT in outcomes[-1].failures and not reference.needs_preamble:
            outcomes.append(reference.compare(reference.completed(form, with_preamble=True)))
        if TOOL_CALLS in outcomes[-1].failures and outcomes[-1].failures.keys() <= {TOOL_CALLS, NULL_CONTENT}:
            outcomes.append(reference.compare(_wrapped(outcomes[-1].form, _ANSWERING_PROBE)))
        if not outcomes[-1].failures:
            break
    return min(outcomes, key=lambda outcome: len(outcome.failures))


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


def _wrapped(source: str, wrapper: str) -> str:
    return wrapper.replace("SOURCE", source.removesuffix("\n"))  # Jinja2 drops a template's last line end.


class _Reference:
    """The original in Jinja2, given the messages as by llama.cpp's server, and the conversations that it supports."""

    def __init__(self, request: Request, empty_folder: Path) -> None:
        self._request, self._empty_folder = request, empty_folder
        self._original = Jinja(request.source, request.tokens)
        self._bos = request.tokens["bos_token"] if request.add_bos else ""
        self._has_bos: list[bool] = []
        self.first_error = ""
        self.answers = AnswerSamples(self._original, request.stops)
        self._has_system_role = _shows_system_prompt(self._original)
        self.conversations = self._shown(CONVERSATIONS)
        self.conversations += self._shown(tool_conversations(False)) or self._shown(tool_conversations(True))
        if not self.answers.format.reasoning_key:
            self.conversations += self._shown(REASONING_IN_CONTENT)
        fed_back = self._shown(list(self.answers.format.conversations()))
        self.conversations += fed_back
        self.needs_preamble = bool(request.system_prompt) or any(self._fault(self._original, x) for x in fed_back)

    def completed(self, form: str, with_preamble: bool) -> str:
        if with_preamble:
            form = (
                preamble(
                    self.answers.format,
                    self._request.system_prompt,
                    self._has_system_role,
                    self.answers.calls_need_null,
                )
                + form
            )
        writes_bos = self._has_bos and all(self._has_bos)
        return _wrapped(form, _WITH_BOS) if self._bos and not writes_bos else form

    def compare(self, form: str) -> Outcome:
        """Both engines must render `form` rightly: transformers and servers read the same file."""
        count = len(self.conversations)
        failures: dict[str, str] = {}
        try:
            engines: list[GenAI | Jinja] = [GenAI(form, self._request.tokens, self._empty_folder)]
            engines += [Jinja(form, self._request.tokens)] if form != self._request.source else []
        except RenderError as error:
            return Outcome(form, count, {conversation.feature: str(error) for conversation in self.conversations})
        for conversation in self.conversations:
            for engine in engines:
                # The clock may tick between two renderings of a template that shows the time.
                if self._fault(engine, conversation) and (fault := self._fault(engine, conversation)):
                    failures.setdefault(conversation.feature, fault)
        return Outcome(form, count, failures)

    def _fault(self, engine: GenAI | Jinja, conversation: Conversation) -> str | None:
        try:
            found = engine.render(conversation)
        except RenderError as error:
            return str(error)
        expected = [self._bos + text.removeprefix(self._bos) for text in self._renderings(conversation)]
        return None if found in expected else _first_difference(expected[0], found)

    def _renderings(self, conversation: Conversation) -> list[str]:
        """llama.cpp leaves absent tools undefined, and transformers makes them none. Templates expect either."""
        texts, conversation = [], replace(conversation, messages=self._served(conversation))
        for absent in ({}, {"tools": None, "documents": None}):
            try:
                texts.append(self._original.render(conversation, **absent))
            except RenderError as error:
                self.first_error = self.first_error or str(error)
        return texts

    def _served(self, conversation: Conversation) -> list[Json]:
        messages = conversation.parsed or conversation.messages
        if not self._request.system_prompt:
            return messages
        if messages[0]["role"] != "system":
            messages = [{"role": "system", "content": self._request.system_prompt}, *messages]
        if self._has_system_role:
            return messages
        system, first, *rest = messages
        return [first | {"content": f"{system['content']}\n{first['content']}"}, *rest]

    def _shown(self, conversations: Sequence[Conversation]) -> list[Conversation]:
        shown = []
        for conversation in conversations:
            texts = self._renderings(conversation)
            self._has_bos += [text.startswith(self._bos) for text in texts]
            if texts and all(part in texts[0] for part in conversation.must_show):
                shown.append(conversation)
        return shown


def _shows_system_prompt(template: Jinja) -> bool:
    try:
        text = template.render(WITH_SYSTEM_PROMPT)
    except RenderError:
        return False
    return all(part in text for part in WITH_SYSTEM_PROMPT.must_show)


def _first_difference(expected: str, found: str) -> str:
    at = len(commonprefix([expected, found]))  # noqa: RUF071 (these are not paths)
    span = slice(max(at - 20, 0), at + 30)
    return f"it writes {found[span]!r} for {expected[span]!r}"
