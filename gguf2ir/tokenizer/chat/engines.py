"""The two template engines. Templates are untrusted, so only the sandbox process may render them."""

import copy
import json
import re
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import openvino_genai
from jinja2 import nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import SandboxedEnvironment

from gguf2ir.tokenizer.chat.conversations import Conversation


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


# Set up as in transformers, which is what the authors of templates write for.
JINJA = SandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", "jinja2.ext.do", _Generation]
)
JINJA.filters["tojson"] = _tojson
JINJA.globals |= {"raise_exception": _raise_exception, "strftime_now": lambda form: datetime.now().strftime(form)}


class RenderError(Exception):
    """The template cannot be read, or fails on a conversation."""


class Jinja:
    def __init__(self, source: str, tokens: Mapping[str, str]) -> None:
        try:
            self._template = JINJA.from_string(source, dict(tokens))
        except jinja2.TemplateSyntaxError as error:
            raise RenderError(f"line {error.lineno}: {error.message}") from error
        except (SyntaxError, RecursionError) as error:  # Python's own limits on nesting.
            raise RenderError(str(error)) from error

    def render(self, conversation: Conversation, **variables: Any) -> str:
        variables |= conversation.variables | {"add_generation_prompt": conversation.add_generation_prompt}
        variables |= {"messages": conversation.messages} | ({"tools": conversation.tools} if conversation.tools else {})
        try:
            return self._template.render(copy.deepcopy(variables))
        except Exception as error:  # A template can raise anything that Python's operators can.
            raise RenderError(str(error)) from error


class GenAI:
    def __init__(self, source: str, tokens: Mapping[str, str], empty_folder: Path) -> None:
        (empty_folder / "tokenizer_config.json").write_text(json.dumps(dict(tokens)))
        self._tokenizer = openvino_genai.Tokenizer(empty_folder)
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
            raise RenderError(re.split(r" at row \d+", cause)[0].strip().splitlines()[-1]) from error
