"""`gguf2ir chat`."""

import math
import re
import sys
import time
from functools import partial
from typing import Any

import click
import numpy as np

from gguf2ir import late
from gguf2ir.cli import options
from gguf2ir.cli.models import open_model
from gguf2ir.cli.terminal import ProgressDisplay, echo
from gguf2ir.errors import OptionError, OutputError
from gguf2ir.generation.conversation import ChatOptions, Conversation
from gguf2ir.progress import Progress
from gguf2ir.runtime.export import Export
from gguf2ir.runtime.images import read_image
from gguf2ir.runtime.machine import choose_device, largest_npu_prompt, recipe_here
from gguf2ir.runtime.recipe import LoadRecipe
from gguf2ir.system.arguments import existing_file
from gguf2ir.system.resources import format_bytes, peak_memory
from gguf2ir.vision.projector import most_tokens

_HELP = """\
/image FILE  Add an image to the next message
/clear       Start a new conversation
/exit        Quit, as the end of input does
/help        Show this list
Ctrl-C       Stop the answer"""
_tell = partial(echo, err=True)


@click.command("chat", short_help="Chat with a GGUF model, or with an export.")
@click.argument("model")
@options.running_device_option
@click.option("--prompt", metavar="TEXT", help="Answer this, and exit.")
@click.option(
    "--image", "image_names", metavar="FILE", multiple=True, help="An image for the first message. Repeatable."
)
@click.option("--system", metavar="TEXT", help="A system prompt.")
@click.option(
    "--max-new-tokens", type=click.IntRange(1, 2**31), metavar="N", help="The maximum length of an answer, in tokens."
)
@click.option(
    "--temperature",
    type=float,
    metavar="T",
    help="Sample at this temperature; 0 takes the likeliest token. Default: as in generation_config.json.",
)
@click.option("--seed", type=click.IntRange(0, 2**32 - 1), metavar="N", help="The seed for sampling. Default: random.")
@click.option("--no-think", is_flag=True, help="Switch reasoning off, if the chat template can.")
@click.option("--stats", is_flag=True, help="Show the load time, and the speed and peak memory after each answer.")
@click.option(
    "--prompt-lookup",
    is_flag=True,
    help="Draft tokens by copying from the conversation, for answers that quote it. It needs no draft model.",
)
@options.no_draft_option
@options.max_prompt_option
@options.property_option
def chat_command(
    model: str,
    device: str | None,
    prompt: str | None,
    image_names: tuple[str, ...],
    stats: bool,
    prompt_lookup: bool,
    no_draft: bool,
    max_prompt: int | None,
    properties: dict[str, Any],
    **choices: Any,
) -> None:
    """Chat with MODEL: an exported folder, or any source of `export`, which is exported once and stored.

    Ctrl-C stops an answer, and /help lists the commands. With piped input, the exit status is 1 if any answer fails.
    """
    if prompt is not None and not prompt.strip():
        raise OptionError("The prompt is empty; give some text, or leave --prompt out to start a conversation.")
    if prompt is None and sys.stdin is None:
        raise OptionError("The standard input is closed", "open it, or give --prompt")
    if not 0 <= (temperature := choices["temperature"] or 0) < math.inf:
        raise OptionError(f"The temperature cannot be {temperature:g}; give a number from 0 up, such as 0.7.")
    export, device = open_model(model, device, properties)
    if not export.generates:
        cause = f"{export.folder} holds a model for the task {export.task!r}, which cannot chat"
        raise OutputError(cause, "export a chat model")
    images = [_image(name, export) for name in image_names]
    chat, tokens = ChatOptions(**choices), 0
    if choose_device(export, device, properties)[0] == "NPU":  # It is sized for the first prompt.
        text = f"{chat.system or ''} {prompt or ''}".encode(errors="replace").decode()
        tokens = late.pipelines.load_tokenizer(export).encode(text).input_ids.size
        tokens += sum(most_tokens(export.manifest["projector"], *image.shape[:2]) for image in images)

    def sized_for(tokens: int) -> LoadRecipe:
        return recipe_here(
            export, device, properties, drafting="lookup" if prompt_lookup else None if no_draft else "draft",
            generation=chat.generation(export), max_prompt=max_prompt, prompt_tokens=tokens,
            new_tokens=chat.max_new_tokens,
        )  # fmt: skip

    recipe = sized_for(tokens)
    largest = largest_npu_prompt(export) if recipe.max_prompt else 0
    for remark in recipe.remarks:
        _tell(remark)
    start = time.perf_counter()
    with ProgressDisplay() as display:
        display(Progress(recipe.stage))
        conversation = Conversation(recipe, chat, _tell, lambda tokens: sized_for(min(tokens, largest)))
    with conversation:
        conversation.images += images
        if stats:
            _tell(f"Loaded on the {recipe.device} in {time.perf_counter() - start:.1f} s")
        if prompt is None:
            _converse(conversation, stats)
        else:
            _answer(conversation, prompt, stats)


def _converse(conversation: Conversation, stats: bool) -> None:
    failures = 0
    while (line := _read_line()) not in (None, "/exit"):
        if line == "/clear":
            conversation.clear()
        elif line and line.split()[0] == "/image":
            try:  # A terminal puts quotes around a file that is dropped on it.
                name = line.removeprefix("/image").strip().strip("\"'")
                conversation.images.append(_image(name, conversation.recipe.export))
            except OptionError as error:
                if not sys.stdin.isatty():  # The question that follows would be answered without it.
                    raise
                _tell(str(error))
        elif line and re.fullmatch(r"/[a-z?]*", line):
            _tell(_HELP if line == "/help" else f"There is no command {line}. These are the commands:\n{_HELP}")
        elif line:
            try:
                _answer(conversation, line, stats)
            except KeyboardInterrupt:
                _tell("Stopped.")
            except OptionError as error:
                failures += 1
                _tell(str(error))
    if failures and not sys.stdin.isatty():
        raise OptionError(f"{failures} of the prompts got no answer; the cause is printed above.")


def _answer(conversation: Conversation, text: str, stats: bool) -> None:
    result = conversation.answer(text, lambda piece: echo(piece.text.replace("\r", ""), newline=False))
    if stats:
        count, has_draft = result.new_tokens, conversation.recipe.drafting == "draft"
        drafted = f", {result.drafted_tokens:,} of them accepted from the draft" if has_draft else ""
        speed = f" at {(count - 1) / result.seconds_after_first:.1f} tokens/s" if count > 1 else ""
        memory = format_bytes(peak_memory() + result.peak_memory)
        _tell(
            f"Prompt: {result.prompt_tokens:,} tokens. First token: {result.seconds_to_first:.2f} s. "
            f"Answer: {count:,} tokens{speed}{drafted}. Peak memory: {memory}."
        )


def _image(name: str, export: Export) -> np.ndarray:
    if not export.takes_images:
        raise OptionError("This export takes text only; for images, export the model with --mmproj auto.")
    path = existing_file(name, "an image")
    assert path
    return read_image(path)


def _read_line() -> str | None:
    try:
        return input("> " if sys.stdin.isatty() else "").strip().removeprefix("\ufeff")
    except EOFError:
        return None
    except UnicodeDecodeError as error:
        raise OptionError(
            f"The input is not {error.encoding.upper()}; save it so, or name its encoding in PYTHONIOENCODING."
        ) from None
