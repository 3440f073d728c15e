"""Choose a model's chat templates, have each checked, and write them."""

import json
import re
from dataclasses import dataclass, replace
from pathlib import Path

from gguf2ir.errors import OptionError
from gguf2ir.progress import Reporter
from gguf2ir.source import GgufModel
from gguf2ir.tokenizer.chat.conversations import PLAIN_CHAT
from gguf2ir.tokenizer.chat.sandbox import Outcome, Request, check_in_sandbox
from gguf2ir.tokenizer.vocabulary import Vocabulary

_DEFAULT = "default"
_ORIGINAL_NAME = "chat_template.original.jinja"
_ADVICE = "pass another with --chat-template FILE"
# Other templates serve special tasks, and take inputs that only their authors know.
_CHAT_NAMES = (_DEFAULT, "tool_use")


@dataclass(frozen=True)
class WrittenTemplates:
    states: dict[str, str]  # By name: "unchanged", "rewritten" or "left out".
    answer_markup: str  # Holds the tags that belong inside an answer.
    tool_call: str = ""  # A sample answer that calls a tool.


def write_templates(
    folder: Path, model: GgufModel, vocabulary: Vocabulary, replacement: Path | None, reporter: Reporter
) -> WrittenTemplates:
    templates = _templates(model, vocabulary) | ({_DEFAULT: _read(replacement)} if replacement else {})
    if _DEFAULT not in templates:
        reporter.notice(
            "The GGUF has no chat template, so a prompt is continued as plain text. If the model is made for chat, "
            "pass its template with --chat-template FILE."
        )
    elif vocabulary.roles.add_bos and not vocabulary.special_text(vocabulary.roles.bos):
        reporter.notice("The BOS token is not a control token, so no text stands for it and chat prompts will lack it.")

    states, markup, call, is_checked = {}, "", "", False
    for name, source in templates.items():
        request = _request(source, vocabulary, model.system_prompt if name in _CHAT_NAMES else None)
        outcome = check_in_sandbox(request, folder.parent)
        form = _accepted(outcome, name, replacement if name == _DEFAULT else None, reporter)
        states[name] = "left out" if form is None else "unchanged" if form == request.source else "rewritten"
        is_checked |= name == _DEFAULT and outcome.conversations > 0
        markup += outcome.answer_markup if name in _CHAT_NAMES else ""
        call = call or (outcome.tool_call if name in _CHAT_NAMES else "")
        if form is not None:
            _write(_path(folder, name), form)
        if name == _DEFAULT and form != request.source:
            _write(folder / _ORIGINAL_NAME, source)
    if model.system_prompt and not is_checked:
        reporter.notice("The model's system prompt is not used, since it needs a chat template that could be checked.")
    return WrittenTemplates(states, markup, call)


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
    outcome = check_in_sandbox(replace(_request(source, vocabulary, model.system_prompt), form=form))
    return replace(outcome, failures={PLAIN_CHAT: outcome.unusable}) if outcome.unusable else outcome


def _templates(model: GgufModel, vocabulary: Vocabulary) -> dict[str, str]:
    """The file's templates, with the default that llama.cpp would choose."""
    templates = vocabulary.templates
    if templates.get(_DEFAULT, "chatml") == "chatml" and "tool_use" in templates:
        return templates | {_DEFAULT: templates["tool_use"]}
    return ({_DEFAULT: model.chat_format} if model.chat_format else {}) | templates


def _request(source: str, vocabulary: Vocabulary, system_prompt: str | None) -> Request:
    from gguf2ir.tokenizer.chat.formats import FORMATS

    roles = vocabulary.roles
    named = {"bos_token": roles.bos, "eos_token": roles.eos, "pad_token": vocabulary.pad}
    return Request(
        re.sub("\r\n?", "\n", FORMATS.get(source.strip(), source)),  # Jinja2 does this, and minja does not.
        tokens={name: "" if token is None else vocabulary.tokens[token] for name, token in named.items()},
        add_bos=roles.add_bos and vocabulary.special_text(roles.bos) is not None,
        stops=tuple(vocabulary.tokens[token] for token in roles.end_of_generation),
        system_prompt=system_prompt and system_prompt.encode(errors="replace").decode(),
    )


def _accepted(outcome: Outcome, name: str, file: Path | None, reporter: Reporter) -> str | None:
    subject = "The chat template" if name == _DEFAULT else f"The chat template {name[:40]!r}"
    if outcome.unusable:
        if file:
            raise OptionError(f"{file} is not a usable Jinja chat template: {outcome.unusable}.")
        reporter.notice(f"{subject} was left out ({outcome.unusable}); {_ADVICE}.")
        return None
    if name in _CHAT_NAMES and (problem := _problem(outcome)):
        reporter.notice(f"{subject} {problem}.")
    return outcome.form


def _problem(outcome: Outcome) -> str | None:
    if outcome.unchecked:
        return f"could not be checked, as it makes no prompt from a plain chat, even in Jinja2 ({outcome.unchecked})"
    if not outcome.failures:
        return None
    features = PLAIN_CHAT if PLAIN_CHAT in outcome.failures else " or ".join(outcome.failures)
    cause = next(iter(outcome.failures.values()))
    return f"does not render in OpenVINO GenAI as in Jinja2 with {features} ({cause}); if you need that, {_ADVICE}"


def _read(path: Path) -> str:
    """A .json file holds the template under "chat_template", as tokenizer_config.json does."""
    try:
        text = path.read_text("utf-8-sig")
        if path.suffix.lower() != ".json":
            return re.sub(r"(?<=%\})\s+\Z", "", text)  # An editor's blank lines would end each prompt.
        template = json.loads(text, parse_int=float)["chat_template"]  # `int` refuses thousands of digits.
        return template if isinstance(template, str) else {x["name"]: x["template"] for x in template}[_DEFAULT]
    except UnicodeDecodeError as error:
        raise OptionError(f"{path} is not UTF-8 text; save it as UTF-8.") from error
    except OSError as error:
        raise OptionError(f"Cannot read {path}: {error.strerror}.") from error
    except RecursionError as error:
        raise OptionError(f"{path} is nested too deeply to read as JSON; give the .jinja file.") from error
    except (ValueError, LookupError, TypeError) as error:
        raise OptionError(f'{path} is not JSON with a default "chat_template"; give the .jinja file.') from error


def _path(folder: Path, name: str) -> Path:
    """Where transformers looks. The name comes from the file, so only harmless characters are kept."""
    if name == _DEFAULT:
        return folder / "chat_template.jinja"
    return folder / "additional_chat_templates" / f"{re.sub(r'[^A-Za-z0-9_-]', '_', name)[:100]}.jinja"


def _write(path: Path, text: str) -> None:
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(text.encode(errors="replace"))
