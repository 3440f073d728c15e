"""`gguf2ir export`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

import gguf2ir
from gguf2ir.cli import options
from gguf2ir.cli.summary import (
    describe_draft,
    describe_projector,
    describe_task,
    echo_backends,
    echo_notices,
    echo_program,
)
from gguf2ir.cli.terminal import ProgressDisplay, echo, echo_json, echo_row
from gguf2ir.folder.manifest import read_manifest
from gguf2ir.options import Options
from gguf2ir.pipeline.description import Description
from gguf2ir.results import ExportResult
from gguf2ir.runtime.recipe import LoadRecipe
from gguf2ir.system.resources import format_bytes
from gguf2ir.verification.report import is_worth_calibrating

_SMALL_MODEL = 1.5e9  # weights


@click.command("export", short_help="Export a GGUF model to a folder that OpenVINO GenAI loads.")
@click.argument("source")
@click.argument("output")
@options.declared(Options)
@options.json_option
def export_command(source: str, output: str, as_json: bool, **settings: Any) -> None:
    """Export SOURCE to the folder OUTPUT.

    \b
    SOURCE is one of:
      model.gguf, or any part of a split model, or a folder that holds one model
      org/repo/model.gguf, org/repo:Q4_K_M, org/repo, or a huggingface.co URL
      ollama:llama3.2:1b
    """
    with ProgressDisplay() as display:
        result = gguf2ir.export(source, output, progress=display, **settings)
    if as_json:
        echo_json(result.to_dict())
    else:
        folder = result.output if output.startswith("~") else Path(output)
        echo(f"Exported {'the tokenizer' if settings['tokenizer_only'] else 'the model'} to {folder}")
        echo_export(result, Description(result.output, read_manifest(result.output)), folder)


def echo_export(
    result: ExportResult, description: Description, folder: Path, further_rows: Sequence[tuple[str, str]] = ()
) -> None:
    recipe = description.recipe
    echo_row("Model", f"{result.name} ({result.architecture})")
    if result.task:
        echo_row("Task", describe_task(result.task, result.pooling, result.context_length))
        if result.projector:
            echo_row("Images", describe_projector(result.projector))
        if result.draft:
            echo_row("Draft", describe_draft(result.draft))
        echo_row("Profile", f"{result.profile}, for the {result.device}")
        echo_row("Size", f"{format_bytes(result.size_bytes)}, {result.bits_per_weight:.2f} bits per weight")
        echo_row("Loss", result.verification["summary"] if result.verification else "not measured")
        _echo_loss_advice(result)
        echo_backends(result.backends)
        if recipe and recipe.max_prompt:
            _echo_npu_advice(recipe)
    else:
        echo_row("Size", format_bytes(result.size_bytes))
    if result.serving and (command := description.serve_command(folder)):
        echo_row("Serve", command)
        if result.serving["note"]:
            echo_row("", result.serving["note"])
    for label, text in further_rows:
        echo_row(label, text)
    echo_notices([*result.notices, *(recipe.remarks if recipe else ())])
    echo_program(description.python(folder))


def _echo_loss_advice(result: ExportResult) -> None:
    is_large = result.verification is not None and is_worth_calibrating(result.verification)
    if is_large and result.quality != "best":
        levels = "good or best" if result.quality == "fast" else "best"
        echo_row("", f"--quality {levels} reduces the loss at the same size, but takes longer")
    is_small = 8 * result.size_bytes < _SMALL_MODEL * (result.bits_per_weight or 0)
    is_int4 = result.profile in ("npu", "npu-cw", "npu-fp16")
    if is_int4 and (is_small or is_large):
        reason = "a model this small bears int4 badly: " * is_small
        echo_row("", f"{reason}--profile npu-int8 loses far less at up to twice the size, and --max-size mixes the two")


def _echo_npu_advice(recipe: LoadRecipe) -> None:
    export = recipe.export
    longest, more = min(recipe.max_prompt or 0, export.context_length), min(export.longest_npu_prompt, 4096)
    place = " in the NPU's DEVICE_PROPERTIES" * export.takes_images
    if export.generates:
        echo_row("Prompts", f"up to {longest:,} tokens on the NPU, including the chat history")
    else:
        echo_row("Texts", f"one at a time on the NPU, of up to {longest:,} tokens")
    if more > (recipe.max_prompt or 0):
        echo_row("", f"for more, give {recipe.class_name} MAX_PROMPT_LEN={more}{place}, or give --max-prompt {more}")
    if export.generates:
        echo_row("Loading", "the NPU compiles the model on loading, which can take minutes for each billion weights")
        echo_row(
            "", f'to compile only once, give {recipe.class_name} CACHE_DIR="cache"{place}, or run `gguf2ir compile`'
        )
