"""`gguf2ir export`."""

from collections.abc import Iterator, Sequence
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
from gguf2ir.source.resolution import short_name
from gguf2ir.system.arguments import is_auto, parse_device
from gguf2ir.system.installation import profile_names
from gguf2ir.system.resources import format_bytes
from gguf2ir.verification.report import is_worth_calibrating

_SMALL_MODEL = 1.5e9  # weights
_SUMMARY_LINES = 12


@click.command("export", short_help="Export a GGUF model to a folder that OpenVINO GenAI loads.")
@click.argument("source")
@click.argument("output", required=False)
@options.declared(Options)
@options.json_option
def export_command(source: str, output: str | None, as_json: bool, **settings: Any) -> None:
    """Export SOURCE to the folder OUTPUT, or else to NAME-ov in the current folder, or with a device NAME-ov-npu.

    \b
    SOURCE is one of:
      model.gguf, or any part of a split model, or a folder that holds one model
      org/repo/model.gguf, org/repo:Q4_K_M, org/repo, or a huggingface.co URL
      ollama:llama3.2:1b
    """
    if output is None:
        output = _default_output(source, settings["profile"], settings["device"])
    with ProgressDisplay() as display:
        result = gguf2ir.export(source, output, progress=display, **settings)
    if as_json:
        echo_json(result.to_dict())
    else:
        folder = result.output if output.startswith("~") else Path(output)
        echo(f"Exported {'the tokenizer' if settings['tokenizer_only'] else 'the model'} to {folder}")
        _echo_summary(result, Description(result.output, read_manifest(result.output)), folder)


def _default_output(source: str, profile: str | None, device: str | None) -> str:
    """From the text alone, so that an earlier export there is noticed before any download."""
    target = profile if profile in profile_names() else None if is_auto(device) else device and parse_device(device)
    return "-".join(filter(None, (short_name(source), "ov", target and target.lower())))


def _echo_summary(result: ExportResult, description: Description, folder: Path) -> None:
    """What was made, what it lost and what to run next, in a dozen lines with the title. `inspect` has the rest."""
    model, size = f"{result.name} ({result.architecture})", format_bytes(result.size_bytes)
    recipe, steps = description.recipe, description.next_commands(folder)
    rows = [("Model", model), ("Size", size)]
    if result.task:
        target = f"in the profile {result.profile} for the {result.device}"
        rows = [
            ("Model", f"{model}; {describe_task(result.task, result.pooling, result.context_length)}"),
            ("Size", f"{size}, {result.bits_per_weight:.2f} bits per weight, {target}"),
            ("Loss", result.verification["summary"] if result.verification else "not measured"),
        ]
        rows += [("", "; ".join(advice))] if (advice := list(_loss_advice(result))) else []
        rows += [("Images", describe_projector(result.projector))] if result.projector else []
        rows += [("Draft", describe_draft(result.draft))] if result.draft else []
        rows += [_npu_limit(recipe)] if recipe and recipe.max_prompt else []
    notes = [*_most_important_first(result), *(recipe.remarks if recipe else ())]
    program = description.python(folder)
    room = _SUMMARY_LINES - 1 - len(rows) - len(steps)
    has_program = len(notes) + 1 + len(program.splitlines()) <= room
    if not has_program:
        left_out = max(len(notes) - (room - 1), 0)
        more = f"{left_out} more note{'s' * (left_out > 1)}, " * bool(left_out)
        notes = notes[: room - 1]
        steps.append(f"{description.command('inspect', folder)}  # {more}Python, and all details")
    for label, text in (*rows, *(("Note", note) for note in notes)):
        echo_row(label, text)
    _echo_steps(steps)
    if has_program:
        echo_program(program)


def _most_important_first(result: ExportResult) -> list[str]:
    """The manifest, and so `inspect`, lacks what happened to the user's own files."""
    codes = dict(zip(result.notices, result.notice_codes, strict=True))
    return sorted(codes, key=lambda text: (codes[text] != "edit-kept", " stored as " in text))


def _echo_steps(steps: list[str]) -> None:
    for place, step in enumerate(steps):
        echo_row("" if place else "Next", step)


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
        for advice in _loss_advice(result):
            echo_row("", advice)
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
    _echo_steps(description.next_commands(folder))
    echo_program(description.python(folder))


def _loss_advice(result: ExportResult) -> Iterator[str]:
    is_large = result.verification is not None and is_worth_calibrating(result.verification)
    if is_large and result.quality != "best":
        levels = "good or best" if result.quality == "fast" else "best"
        yield f"--quality {levels} loses less at the same size"
    is_small = 8 * result.size_bytes < _SMALL_MODEL * (result.bits_per_weight or 0)
    is_int4 = result.profile in ("npu", "npu-cw", "npu-fp16")
    if is_int4 and (is_small or is_large):
        yield "--profile npu-int8 loses far less at up to twice the size"


def _npu_limit(recipe: LoadRecipe) -> tuple[str, str]:
    longest = min(recipe.max_prompt or 0, recipe.export.context_length)
    if recipe.export.generates:
        return "Prompts", f"up to {longest:,} tokens on the NPU, with the chat history; --max-prompt allows more"
    return "Texts", f"one at a time on the NPU, of up to {longest:,} tokens"


def _echo_npu_advice(recipe: LoadRecipe) -> None:
    export = recipe.export
    more, place = min(export.longest_npu_prompt, 4096), " in the NPU's DEVICE_PROPERTIES" * export.takes_images
    echo_row(*_npu_limit(recipe))
    if more > (recipe.max_prompt or 0):
        echo_row("", f"for more, give {recipe.class_name} MAX_PROMPT_LEN={more}{place}, or give --max-prompt {more}")
    if export.generates:
        echo_row("Loading", "the NPU compiles the model on loading, which can take minutes for each billion weights")
        echo_row(
            "", f'to compile only once, give {recipe.class_name} CACHE_DIR="cache"{place}, or run `gguf2ir compile`'
        )
