"""Choose a model's chat templates, have each checked, and write them."""

import json
import re
from dataclasses import dataclass, replace
from pathlib import Path

from gguf2ir.errors import OptionError, UnsupportedModelError
from gguf2ir.progress import Reporter
from gguf2ir.source import ChatSettings, GgufModel
from gguf2ir.tokenizer.chat.conversations import PLAIN_CHAT
from gguf2ir.tokenizer.chat.formats import FORMATS
from gguf2ir.tokenizer.chat.markers import PREAMBLE_END, PREAMBLE_START
from gguf2ir.tokenizer.chat.request import Outcome, Request
from gguf2ir.tokenizer.chat.sandbox import check_in_sandbox
from gguf2ir.tokenizer.vocabulary import Vocabulary

_DEFAULT, _TOOL_USE = "default", "tool_use"
_ORIGINAL_NAME = "chat_template.original.jinja"
_ADVICE = "pass another with --chat-template FILE"
_OWN_PREAMBLE = re.compile(f"(?s){re.escape(PREAMBLE_START)}.*?{re.escape(PREAMBLE_END)}")


@dataclass(frozen=True)
class WrittenTemplates:
    states: dict[str, str]  # By name: "unchanged", "rewritten" or "left out".
    default: Outcome | None = None


def has_template(model: GgufModel, vocabulary: Vocabulary, replacement: Path | None) -> bool:
    return bool(replacement) or _DEFAULT in _templates(model, vocabulary)


def write_templates(
    folder: Path, model: GgufModel, vocabulary: Vocabulary, replacement: Path | None, reporter: Reporter
) -> WrittenTemplates:
    """A default that GenAI would render wrongly is refused. GenAI does not use the others."""
    templates = _templates(model, vocabulary) | ({_DEFAULT: _read(replacement)} if replacement else {})
    if _DEFAULT not in templates:
        _explain_absence(model.chat, reporter)
    elif model.chat.template and not replacement:
        reporter.notice(
            "The GGUF has no chat template, so the one of llama.cpp's that matches Ollama's is used"
            f"{', which raises an error on tools' if model.chat.has_tools else ''}; "
            "to use the model's own, pass it with --chat-template.",
            code="template-stand-in",
        )

    states, default = {}, None
    for name, source in templates.items():
        request = _request(source, vocabulary, model.chat if name in (_DEFAULT, _TOOL_USE) else ChatSettings())
        if name == _DEFAULT:
            request = replace(request, lacks_tools=model.chat.has_tools and not replacement)
        outcome = check_in_sandbox(request, folder.parent)
        if name == _DEFAULT:
            _review(default := outcome, model.chat, replacement, reporter)
            if outcome.form != request.source:
                _write(folder / _ORIGINAL_NAME, source)
        elif outcome.unusable:
            reporter.notice(
                f"The chat template {name[:40]!r} was left out ({outcome.unusable}).", code="template-left-out"
            )
            states[name] = "left out"
            continue
        states[name] = "unchanged" if outcome.form == request.source else "rewritten"
        _write(_path(folder, name), outcome.form)
    return WrittenTemplates(states, default)


def check_written_template(
    folder: Path, model: GgufModel, vocabulary: Vocabulary, was_replaced: bool
) -> Outcome | None:
    """The folder's template in GenAI, against the one that it was made from in Jinja2."""
    path, original = _path(folder, _DEFAULT), folder / _ORIGINAL_NAME
    form = path.read_bytes().decode(errors="replace") if path.exists() else ""
    source = _templates(model, vocabulary).get(_DEFAULT)
    if was_replaced:
        source = original.read_text("utf-8", "replace") if original.exists() else form
    if source is None:
        return None
    outcome = check_in_sandbox(replace(_request(source, vocabulary, model.chat), form=form))
    return replace(outcome, failures={PLAIN_CHAT: outcome.unusable}) if outcome.unusable else outcome


def _templates(model: GgufModel, vocabulary: Vocabulary) -> dict[str, str]:
    """The file's templates, with a default that chooses among them as llama.cpp does."""
    templates = ({_DEFAULT: model.chat.template} if model.chat.template else {}) | vocabulary.templates
    if _TOOL_USE not in templates:
        return templates
    if vocabulary.templates.get(_DEFAULT, "chatml") == "chatml":
        return templates | {_DEFAULT: templates[_TOOL_USE]}
    # Jinja2 drops a template's last line end, and the one after a tag.
    first, second = (_as_jinja(templates[name]).removesuffix("\n") + "{{ '' }}" for name in (_TOOL_USE, _DEFAULT))
    return templates | {_DEFAULT: f"{{%- if tools %}}\n{first}{{% else %}}\n{second}{{% endif %}}"}


def _as_jinja(source: str) -> str:
    return re.sub("\r\n?", "\n", FORMATS.get(source.strip(), source))  # Jinja2 does this, and minja does not.


def _request(source: str, vocabulary: Vocabulary, chat: ChatSettings) -> Request:
    roles = vocabulary.roles
    named = {"bos_token": roles.bos, "eos_token": roles.eos, "pad_token": vocabulary.pad}
    return Request(
        _as_jinja(source),
        tokens={name: "" if token is None else vocabulary.tokens[token] for name, token in named.items()},
        add_bos=roles.add_bos,
        stops=tuple(vocabulary.tokens[token] for token in roles.end_of_generation),
        chat=chat,
    )


def _explain_absence(chat: ChatSettings, reporter: Reporter) -> None:
    if chat.has_template:
        raise UnsupportedModelError(
            "The GGUF has no chat template, and Ollama's is none of llama.cpp's formats; "
            "pass the model's chat_template.jinja with --chat-template."
        )
    unused = ", without its system prompt or messages, as in Ollama" if chat.system_prompt or chat.examples else ""
    reporter.notice(
        f"The GGUF has no chat template, so a prompt is continued as plain text{unused}. If the model is made for "
        "chat, pass its template with --chat-template FILE.",
        code="no-template",
    )


def _review(outcome: Outcome, chat: ChatSettings, file: Path | None, reporter: Reporter) -> None:
    if problem := _problem(outcome, chat):
        if file:
            raise OptionError(f"{file} {problem}; mend it, or give another.")
        raise UnsupportedModelError(f"The GGUF's chat template {problem}; {_ADVICE}.")
    if outcome.unchecked:
        reporter.notice(
            f"The chat template could not be checked, as it makes no prompt from a plain chat, even in Jinja2 "
            f"({outcome.unchecked}).",
            code="template-unchecked",
        )
    elif outcome.tool_failure:
        reporter.notice(
            "The chat template raises an error on tools, which OpenVINO GenAI would not render as Jinja2 does "
            f"({outcome.tool_failure}); if you need them, {_ADVICE}.",
            code="no-tools",
        )


def _problem(outcome: Outcome, chat: ChatSettings) -> str | None:
    if outcome.unusable:
        return f"is not usable as Jinja ({outcome.unusable})"
    if outcome.unchecked and (chat.system_prompt or chat.examples):
        return (
            f"makes no prompt from a chat, so Ollama's system prompt and messages would be lost ({outcome.unchecked})"
        )
    if not outcome.failures:
        return None
    features = PLAIN_CHAT if PLAIN_CHAT in outcome.failures else " or ".join(outcome.failures)
    return f"does not render in OpenVINO GenAI as in Jinja2 with {features} ({next(iter(outcome.failures.values()))})"


def _read(path: Path) -> str:
    """A .json file holds the template under "chat_template", as tokenizer_config.json does."""
    try:
        text = path.read_text("utf-8-sig")
        if path.suffix.lower() != ".json":
            return _without_editors_lines(_OWN_PREAMBLE.sub("", text), path)  # It may be an export's, edited.
        template = json.loads(text, parse_int=float)["chat_template"]  # `int` refuses thousands of digits.
        return template if isinstance(template, str) else {x["name"]: x["template"] for x in template}[_DEFAULT]
    except UnicodeDecodeError as error:
        raise OptionError(f"{path} is not UTF-8 text; save it as UTF-8.") from error
    except OSError as error:
        raise OptionError(f"Cannot read {path}: {error.strerror}.") from error
    except RecursionError as error:
        raise OptionError(f"{path} is nested too deeply to read as JSON; give the .jinja file.") from error
    except json.JSONDecodeError as error:
        raise OptionError(f"{path} is not JSON ({error})", "mend it, or give the .jinja file") from error
    except (ValueError, LookupError, TypeError) as error:
        raise OptionError(f'{path} is not JSON with a default "chat_template"; give the .jinja file.') from error


def _without_editors_lines(text: str, path: Path) -> str:
    """Blank lines at the end of a file would end each prompt. After a block tag, they cannot be meant to."""
    body = text.rstrip()
    if body.endswith(("%}", "#}", "-}}")):
        return body
    if body and text[len(body) :].count("\n") + text.endswith((" ", "\t")) > 1:
        raise OptionError(
            f"{path} ends with a blank line, which would end each prompt", "delete it, or write it as {{ '\\n' }}"
        )
    return text


def _path(folder: Path, name: str) -> Path:
    """Where transformers looks. The name comes from the file, so only harmless characters are kept."""
    if name == _DEFAULT:
        return folder / "chat_template.jinja"
    return folder / "additional_chat_templates" / f"{re.sub(r'[^A-Za-z0-9_-]', '_', name)[:100]}.jinja"


def _write(path: Path, text: str) -> None:
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(text.encode(errors="replace"))
