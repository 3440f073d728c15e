"""Find a form of a template that GenAI renders as Jinja2 renders the original. This runs in the sandbox."""

import textwrap
from collections.abc import Iterator, Sequence
from os.path import commonprefix
from pathlib import Path

from jinja2 import nodes

from gguf2ir.tokenizer.chat.conversations import CONVERSATIONS, TOOL_CALLS, Conversation, tool_conversations
from gguf2ir.tokenizer.chat.engines import JINJA, GenAI, Jinja, RenderError
from gguf2ir.tokenizer.chat.expressions import ExpressionRewriter, helpers_for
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
        reference = _Reference(request)
    except RenderError as error:
        return Outcome(request.source, unusable=str(error))
    if not JINJA.parse(request.source).find(nodes.Name):
        return Outcome(request.source, unusable="it is fixed text")
    if request.form is not None:
        return reference.compare(request.form, empty_folder)
    forms = _forms(request.source)
    if not reference.conversations:
        cause = reference.first_error or "the user's message does not appear"
        return Outcome(reference.with_bos(next(forms)), unchecked=textwrap.shorten(cause, 200))

    best = None
    for form in map(reference.with_bos, forms):
        outcome = reference.compare(form, empty_folder)
        if outcome.failures.keys() == {TOOL_CALLS}:
            outcome = min(outcome, reference.compare(_wrapped(form, _ANSWERING_PROBE), empty_folder), key=_faults)
        best = min(best or outcome, outcome, key=_faults)
        if not best.failures:
            break
    assert best is not None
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


def _faults(outcome: Outcome) -> int:
    return len(outcome.failures)


def _wrapped(source: str, wrapper: str) -> str:
    return wrapper.replace("SOURCE", source.removesuffix("\n"))  # Jinja2 drops a template's last line end.


class _Reference:
    """The original in Jinja2, and the conversations that it has a place for."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self._original = Jinja(request.source, request.tokens)
        self._bos = request.tokens["bos_token"] if request.add_bos else ""
        self._has_bos: list[bool] = []
        self.first_error = ""
        self.conversations = self._shown(CONVERSATIONS)
        self.conversations += self._shown(tool_conversations(False)) or self._shown(tool_conversations(True))

    def with_bos(self, form: str) -> str:
        writes_bos = self._has_bos and all(self._has_bos)
        return _wrapped(form, _WITH_BOS) if self._bos and not writes_bos else form

    def compare(self, form: str, empty_folder: Path) -> Outcome:
        """Both engines must render `form` rightly: transformers and servers read the same file."""
        count = len(self.conversations)
        failures: dict[str, str] = {}
        try:
            engines: list[GenAI | Jinja] = [GenAI(form, self._request.tokens, empty_folder)]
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
        texts = []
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
