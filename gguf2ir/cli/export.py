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
from gguf2ir.npu.properties import DEFAULT_PROMPT
from gguf2ir.pipeline.commands import serve_command
from gguf2ir.pipeline.usage import example, runs_on_npu
from gguf2ir.results import ExportResult
from gguf2ir.system.resources import format_bytes
from gguf2ir.verification.report import is_worth_calibrating

_SMALL_MODEL = 1.5e9  # weights


@click.command("export", short_help="Export a GGUF model to a folder that OpenVINO GenAI loads.")
@click.argument("source")
@click.argument("output")
@options.device_option
@options.profile_option
@options.max_size_option
@options.context_length_option
@options.mmproj_option
@click.option(
    "--draft",
    metavar="FILE|auto",
    help="Also export a draft for speculative decoding: an MTP or EAGLE-3 head, or a small model with the same "
    "vocabulary. auto finds the head that comes with SOURCE.",
)
@click.option(
    "--quality",
    metavar="fast|good|best",
    help="Calibration level: good and best take longer, and give a more accurate model of the same size. "
    "Default: good for int4 on the NPU or in cpu-fast, and with --imatrix or --dataset; "
    "otherwise fast (no calibration).",
)
@click.option("--imatrix", metavar="FILE", help="Calibrate with this importance matrix from llama-imatrix.")
@click.option(
    "--dataset",
    metavar="FILE",
    help="Calibrate on this text or JSON Lines file. Default: text that ships with gguf2ir.",
)
@click.option("--lora", metavar="FILE[:SCALE]", multiple=True, help="Merge this GGUF LoRA adapter. Repeatable.")
@click.option(
    "--paged-attention",
    is_flag=True,
    help="Allow PagedAttention for a model with recurrent layers, for serving. Prefix caching must then be off.",
)
@click.option("--tokenizer", metavar="DIR|REPO", help="Use this Hugging Face tokenizer instead of the GGUF's.")
@click.option(
    "--chat-template",
    metavar="FILE",
    help="Use this chat template instead of the GGUF's: Jinja, or a .json file with a chat_template key.",
)
@click.option(
    "--tokenizer-only",
    is_flag=True,
    help="Write only the tokenizer files. A vocabulary-only GGUF is enough. With --overwrite, replace the tokenizer "
    "and chat template of the model in OUTPUT, and keep its weights.",
)
@options.revision_option
@click.option("--overwrite", is_flag=True, help="Replace an earlier export in OUTPUT, and keep other files there.")
@click.option(
    "--verify/--no-verify",
    default=True,
    help="Compare the result with llama.cpp, and run an NPU export in the NPU pipeline. Default: on.",
)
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
        echo_export(result, folder)


def echo_export(result: ExportResult, folder: Path, further_rows: Sequence[tuple[str, str]] = ()) -> None:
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
        if runs_on_npu(result):
            _echo_npu_advice(result)
    else:
        echo_row("Size", format_bytes(result.size_bytes))
    if result.serving:
        echo_row("Serve", serve_command(result.serving["options"], folder))
        if result.serving["note"]:
            echo_row("", result.serving["note"])
    for label, text in further_rows:
        echo_row(label, text)
    echo_notices(result.notices)
    echo_program(example(result, folder))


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


def _echo_npu_advice(result: ExportResult) -> None:
    if result.projector:
        echo_row("Prompts", f"up to {DEFAULT_PROMPT:,} tokens on the NPU, with the images and the conversation so far")
        echo_row("", 'for more, add "MAX_PROMPT_LEN": 4096 to the NPU\'s DEVICE_PROPERTIES, or give --max-prompt 4096')
        echo_row("Loading", "on the NPU it compiles first, which takes minutes for each billion weights")
        echo_row("", 'to do that once, add "CACHE_DIR": "cache" there too, or run `gguf2ir compile`')
        return
    echo_row("Prompts", f"up to {DEFAULT_PROMPT:,} tokens on the NPU, including the chat history")
    echo_row("", "for more, give LLMPipeline MAX_PROMPT_LEN=4096, or give chat and compile --max-prompt 4096")
    echo_row("Loading", "the NPU compiles the model on loading, which can take minutes for each billion weights")
    if result.draft:
        echo_row("", "`gguf2ir compile` makes a blob of the model alone, which is not used with the draft")
        return
    echo_row("", 'to compile only once, give LLMPipeline CACHE_DIR="cache", or run `gguf2ir compile`')
