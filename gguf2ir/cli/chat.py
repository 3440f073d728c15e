"""`gguf2ir chat`."""

import math
import re
import sys
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import click
import numpy as np

from gguf2ir import late
from gguf2ir.cli import options
from gguf2ir.cli.models import is_export, open_model
from gguf2ir.cli.terminal import echo
from gguf2ir.cli.transcript import Transcript
from gguf2ir.errors import OptionError, OutputError
from gguf2ir.generation.conversation import ChatOptions, Conversation
from gguf2ir.runtime.export import Export
from gguf2ir.runtime.images import read_image
from gguf2ir.runtime.machine import choose_device, largest_npu_prompt, recipe_here
from gguf2ir.runtime.recipe import LoadRecipe
from gguf2ir.system.arguments import existing_file
from gguf2ir.system.resources import format_bytes, peak_memory
from gguf2ir.vision.projector import most_tokens

_COMMANDS = {
    "/system TEXT": "Set the system prompt. Alone, show it; /system off removes it",
    "/image FILE": "Add an image to the next message",
    "/clear": "Start a new conversation",
    "/exit": "Quit, as Ctrl-D does",
    "/help": "Show this list",
}
_KEYS = {
    "Esc, Enter": "Start a new line. Pasted lines stay one message",
    "Up, Ctrl-R": "Recall or search what you have typed",
    "Ctrl-C": "Stop the answer, or clear the line",
}
_HELP = "\n".join(f"{name:14}{effect}" for name, effect in (_COMMANDS | _KEYS).items())
_FOR_IMAGES = "for images, run `gguf2ir export` with --mmproj auto, and chat with its folder"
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
    if image_names and not is_export(model):
        raise OptionError(f"{model} is not an exported folder, and a stored export takes text only", _FOR_IMAGES)
    export, device = open_model(model, device, properties, "chat")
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
    start, transcript = time.perf_counter(), Transcript()
    with transcript.waiting(recipe.stage, is_brief=False):
        conversation = Conversation(recipe, chat, transcript.tell, lambda tokens: sized_for(min(tokens, largest)))
    with conversation:
        conversation.images += images
        if stats:
            _tell(f"Loaded on the {recipe.device} in {time.perf_counter() - start:.1f} s")
        if prompt is None:
            _converse(conversation, transcript, stats)
        else:
            _answer(conversation, transcript, prompt, stats)


def _converse(conversation: Conversation, transcript: Transcript, stats: bool) -> None:
    is_typed, failures = sys.stdin.isatty(), 0
    if is_typed:
        name = " ".join(conversation.recipe.export.manifest["source"]["name"].split())
        _tell(f"{name} is ready on the {conversation.recipe.device}. /help lists the commands, and Ctrl-D quits.\n")
    for line in filter(None, _typed_lines() if is_typed and (sys.stdout.isatty() or sys.stderr.isatty()) else _lines()):
        if line == "/exit":
            break
        try:
            if not _obey(line, conversation):
                _answer(conversation, transcript, line, stats)
        except KeyboardInterrupt:
            _tell("Stopped.")
        except OptionError as error:
            if line.startswith("/image") and not is_typed:  # The question that follows would be answered without it.
                raise
            failures += 1
            _tell(str(error))
        if is_typed:
            _tell()
    if failures and not is_typed:
        raise OptionError(f"{failures} of the prompts got no answer; the cause is printed above.")


def _obey(line: str, conversation: Conversation) -> bool:
    """False if the line is no command."""
    match line.split(maxsplit=1):
        case ["/clear"]:
            conversation.clear()
            _confirm("The conversation is forgotten.")
        case ["/system"]:
            _tell(conversation.system or "There is no system prompt, other than any that the model's template adds.")
        case ["/system", text]:
            conversation.system = None if text == "off" else text
            _confirm(f"The system prompt is {'set' if conversation.system else 'removed'}.")
        case ["/image", *name]:  # A terminal puts quotes around a file that is dropped on it.
            conversation.images.append(_image("".join(name).strip("\"'"), conversation.recipe.export))
            _confirm("The image goes with your next message.")
        case ["/help" | "/?"]:
            _tell(_HELP)
        case [word] if re.fullmatch(r"/[a-z]*", word):
            _tell(f"There is no command {word}. These are the commands:\n{_HELP}")
        case _:
            return False
    return True


def _confirm(sentence: str) -> None:
    if sys.stdin.isatty():
        _tell(sentence)


def _answer(conversation: Conversation, transcript: Transcript, text: str, stats: bool) -> None:
    with transcript.waiting("Reading the prompt"):
        result = conversation.answer(text, transcript.write)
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
        raise OptionError("This export takes text only", _FOR_IMAGES)
    path = existing_file(name, "an image")
    assert path
    return read_image(path)


def _typed_lines() -> Iterator[str]:
    editor, is_warned = late.editor.Editor(name.split()[0] for name in _COMMANDS), False
    while True:
        try:
            line, is_warned = editor.read(), False
        except EOFError:
            return
        except KeyboardInterrupt:  # It may have been meant for an answer that has just ended.
            if is_warned:
                raise
            is_warned = True
            _tell("To quit, press Ctrl-C again, or Ctrl-D.")
        else:
            yield line.strip()


def _lines() -> Iterator[str]:
    try:
        for line in iter(sys.stdin.readline, ""):
            yield line.strip().removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        raise OptionError(
            f"The input is not {error.encoding.upper()}; save it so, or name its encoding in PYTHONIOENCODING."
        ) from None
