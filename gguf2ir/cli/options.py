"""Options that several commands share."""

from collections.abc import Callable
from typing import Any, TypeVar

import click

from gguf2ir.errors import OptionError
from gguf2ir.options import ModelOptions, described, flag_of
from gguf2ir.system.arguments import is_auto

_Command = TypeVar("_Command", bound=Callable[..., None])


def _parse_property(text: str) -> tuple[str, str | int]:
    key, separator, value = text.partition("=")
    if not key or not separator:
        raise OptionError(f"--property {text} has no value; write KEY=VALUE.")
    return key, int(value) if value.isdecimal() else value


def declared(options: type[ModelOptions], *names: str) -> Callable[[_Command], _Command]:
    """The command gets those options of the class that are named, or all."""

    def decorate(command: _Command) -> _Command:
        for each, about in reversed(described(options)):
            flag = flag_of(each.name) + f"/{flag_of(f'no_{each.name}')}" * (each.default is True)
            kind: dict[str, Any] = {"is_flag": True, "default": each.default}
            if about.metavar:
                kind = {
                    "metavar": about.metavar,
                    "multiple": each.default == (),
                    "type": int if about.metavar == "N" else str,
                }
            if each.name in names or not names:
                command = click.option(*filter(None, (about.short, flag)), help=about.help, **kind)(command)
        return command

    return decorate


no_draft_option = click.option("--no-draft", is_flag=True, help="Run without the export's draft.")
max_prompt_option = click.option(
    "--max-prompt",
    type=int,
    metavar="N",
    help="The maximum prompt length on the NPU, in tokens, including the chat history. "
    "Default: 1024, or when loading, more if the model and the memory allow.",
)
running_device_option = click.option(
    "-d",
    "--device",
    metavar="DEVICE",
    callback=lambda context, option, name: None if is_auto(name) else name,
    help="CPU, GPU, GPU.1 or NPU. Default: auto, which for an export is the device that it was made for, or the CPU "
    "if that is absent.",
)
property_option = click.option(
    "--property",
    "properties",
    multiple=True,
    metavar="KEY=VALUE",
    callback=lambda context, option, texts: dict(map(_parse_property, texts)),
    help="An OpenVINO property, such as CACHE_DIR=cache. Repeatable.",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
