"""The two template engines. Templates are untrusted, so only the sandbox process may render them."""

import copy
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime
from operator import length_hint
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import openvino_genai
from jinja2 import nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import SandboxedEnvironment

from gguf2ir.system.child import last_line
from gguf2ir.tokenizer.chat.conversations import Conversation

MAX_STEPS = 200_000


class _Generation(Extension):
    """`{% generation %}` marks the assistant's words for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012 (Jinja2 declares it so)

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _tojson(value: Any, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


class RenderError(Exception):
    """The template cannot be read, or fails on a conversation."""


class RunawayError(Exception):
    """The template would hang or crash an application."""


class _CountingEnvironment(SandboxedEnvironment):
    """Counts the loop passes and calls of a rendering, which are the same on every machine."""

    intercepted_binops = frozenset(("*", "**"))
    steps = 0

    def spend(self, steps: int) -> None:
        self.steps += steps
        if self.steps > MAX_STEPS:
            raise RunawayError(f"it takes more than {MAX_STEPS:,} steps for a short conversation")

    def counted(self, values: Iterable[Any]) -> Iterator[Any]:
        for value in values:
            self.spend(1)
            yield value

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        self.spend(1)
        return super().call(context, function, *args, **kwargs)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        """One repetition or power can be as large as a long loop."""
        sizes = [x.bit_length() if isinstance(x, int) else length_hint(x) for x in (left, right)]
        if isinstance(left, int) and isinstance(right, int):
            self.spend(sizes[0] * max(right, 0) if operator == "**" else sum(sizes) // 64)
        elif isinstance(left, int) or isinstance(right, int):
            self.spend(max(sizes[0] * right if isinstance(right, int) else left * sizes[1], 0))
        return super().call_binop(context, operator, left, right)


# Set up as in transformers, which is what the authors of templates write for.
JINJA = _CountingEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", "jinja2.ext.do", _Generation]
)
JINJA.filters["_counted"] = JINJA.counted
JINJA.filters["tojson"] = _tojson
JINJA.filters["safe"] = str  # As in llama.cpp. Jinja2 would escape, as HTML, any text that is added to the result.
JINJA.globals |= {"raise_exception": _raise_exception, "strftime_now": lambda form: datetime.now().strftime(form)}


class Jinja:
    def __init__(self, source: str, tokens: Mapping[str, str]) -> None:
        try:
            tree = JINJA.parse(source)
            for loop in list(tree.find_all(nodes.For)):
                loop.iter = nodes.Filter(loop.iter, "_counted", [], [], None, None)
            JINJA.steps = 0
            self._template = JINJA.from_string(tree.set_environment(JINJA), dict(tokens))  # type: ignore[arg-type]
        except jinja2.TemplateSyntaxError as error:
            raise RenderError(f"line {error.lineno}: {error.message}") from error
        except (SyntaxError, RecursionError) as error:  # Python's own limits.
            raise RenderError("it is nested too deeply") from error
        except ValueError as error:
            raise RenderError(str(error).partition(";")[0]) from error

    def render(self, conversation: Conversation, **variables: Any) -> str:
        variables |= conversation.variables | {"add_generation_prompt": conversation.add_generation_prompt}
        variables |= {"messages": conversation.messages} | ({"tools": conversation.tools} if conversation.tools else {})
        JINJA.steps = 0
        try:
            return self._template.render(copy.deepcopy(variables))
        except RecursionError as error:  # minja has no such limit, and overflows its stack.
            raise RunawayError("a macro calls itself without end") from error
        except (RunawayError, MemoryError):
            raise
        except Exception as error:  # A template can raise anything that Python's operators can.
            raise RenderError(str(error)) from error


class GenAI:
    def __init__(self, source: str, tokens: Mapping[str, str], empty_folder: Path) -> None:
        (empty_folder / "tokenizer_config.json").write_text(json.dumps(dict(tokens)))
        try:
            self._tokenizer = openvino_genai.Tokenizer(empty_folder)
        except RuntimeError as error:  # It has not seen the template yet.
            raise OSError(last_line(str(error))) from error
        self._tokenizer.set_chat_template(source)

    def render(self, conversation: Conversation) -> str:
        try:
            return self._tokenizer.apply_chat_template(
                conversation.messages,
                conversation.add_generation_prompt,
                tools=conversation.tools,
                extra_context=conversation.variables,
            )
        except (RuntimeError, UnicodeDecodeError) as error:
            cause = str(error).rpartition("Minja's error: ")[2]
            raise RenderError(last_line(re.split(r" at row \d+", cause)[0])) from error


Engine = Jinja | GenAI
