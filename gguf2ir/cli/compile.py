"""`gguf2ir compile`."""

import sys
from dataclasses import replace
from pathlib import Path

import click

import gguf2ir
from gguf2ir.cli import options
from gguf2ir.cli.summary import echo_program
from gguf2ir.cli.terminal import ProgressDisplay, echo, echo_json, echo_row
from gguf2ir.npu.properties import describe_platform
from gguf2ir.runtime.export import Export
from gguf2ir.runtime.recipe import LoadRecipe
from gguf2ir.runtime.snippets import as_python
from gguf2ir.system.resources import format_bytes

_UTF8_PATHS = 'import locale\nlocale.setlocale(locale.LC_CTYPE, ".UTF-8")  # or OpenVINO misreads BLOB_PATH\n'


@click.command("compile", short_help="Compile an export for the NPU ahead of time.")
@click.argument("folder", type=click.Path(path_type=Path))
@click.option(
    "--platform",
    metavar="NAME",
    help='3720, 4000 or 5010; or a name, such as "Lunar Lake" or "Core Ultra 7 258V". Default: this machine\'s NPU.',
)
@options.max_prompt_option
@options.json_option
def compile_command(folder: Path, platform: str | None, max_prompt: int | None, as_json: bool) -> None:
    """Compile the model in FOLDER for an NPU, and save the blob there, so that loading need not compile it.

    This can take minutes for each billion weights. Except on Windows, the NPU and its driver must be present.
    """
    with ProgressDisplay() as display:
        result = gguf2ir.compile(folder, platform=platform, max_prompt=max_prompt, progress=display)
    if as_json:
        echo_json(result.to_dict())
        return
    echo(f"Compiled the model to {result.blob}")
    echo_row("Platform", describe_platform(result.platform))
    echo_row("Prompts", f"up to {result.max_prompt:,} tokens, including the chat history")
    echo_row("Size", f"{format_bytes(result.blob.stat().st_size)}; the weights stay in the .bin file")
    echo_row("Note", "Compile again after upgrading OpenVINO. `gguf2ir chat` uses the blob automatically.")
    recipe = LoadRecipe.of(Export.open(result.blob.parent), "NPU", drafting=None)
    code = as_python(replace(recipe, properties=result.properties), result.blob.parent)
    echo_program(_UTF8_PATHS * (sys.platform == "win32" and not str(result.blob).isascii()) + code)
