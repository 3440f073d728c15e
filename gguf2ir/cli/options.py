"""Options that several commands share."""

import click

from gguf2ir.errors import OptionError
from gguf2ir.system.installation import profile_names


def _parse_property(text: str) -> tuple[str, str | int]:
    key, separator, value = text.partition("=")
    if not key or not separator:
        raise OptionError(f"--property {text} has no value; write KEY=VALUE.")
    return key, int(value) if value.isdecimal() else value


device_option = click.option(
    "-d",
    "--device",
    metavar="DEVICE",
    help="CPU (the default), GPU, GPU.1 or NPU. Selects the default profile. The device need not be present.",
)
profile_option = click.option(
    "-p",
    "--profile",
    metavar="NAME|FILE",
    help=f"How to store the weights: {', '.join(profile_names())}, or a TOML file. "
    "The gguf2ir.json of an export with --max-size repeats its choice. "
    "Without --device, it also selects the device.",
)
max_size_option = click.option(
    "--max-size",
    metavar="SIZE",
    help="The largest folder, such as 4.5GB. Mixes int4 and int8 for the least loss within it, "
    "which runs the model to measure its sensitivity.",
)
context_length_option = click.option(
    "--context-length",
    type=int,
    metavar="N",
    help="The context length in tokens. It changes the graph only for LongRoPE and sparse attention. "
    "Default: the model's own, or its original context with LongRoPE.",
)
mmproj_option = click.option(
    "--mmproj",
    metavar="FILE|auto",
    help="The model's projector, to take images with VLMPipeline. auto finds the one that comes with SOURCE.",
)
no_draft_option = click.option("--no-draft", is_flag=True, help="Run without the export's draft.")
max_prompt_option = click.option(
    "--max-prompt",
    type=int,
    metavar="N",
    help="The maximum prompt length on the NPU, in tokens, including the chat history. Default: 1024.",
)
running_device_option = click.option(
    "-d",
    "--device",
    metavar="DEVICE",
    help="CPU, GPU, GPU.1 or NPU. Default: the device that the model was exported for, or the CPU if that is absent.",
)
property_option = click.option(
    "--property",
    "properties",
    multiple=True,
    metavar="KEY=VALUE",
    callback=lambda context, option, texts: dict(map(_parse_property, texts)),
    help="An OpenVINO property, such as CACHE_DIR=cache. Repeatable.",
)
revision_option = click.option(
    "--revision", metavar="REV", help="A branch, tag or commit of a Hugging Face repository."
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
