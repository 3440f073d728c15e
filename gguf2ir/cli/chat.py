"""`gguf2ir chat`."""

import queue
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import click

from gguf2ir.cli.terminal import ProgressDisplay, echo
from gguf2ir.devices import is_present, parse_device
from gguf2ir.errors import OptionError, OutputError
from gguf2ir.folder.manifest import read_manifest
from gguf2ir.installation import check_installation
from gguf2ir.progress import Progress


@click.command("chat", short_help="Talk with an exported model.")
@click.argument("folder", type=click.Path(path_type=Path))
@click.option("-d", "--device", metavar="DEVICE", help="Default: the device that it was exported for, if present.")
@click.option("--prompt", metavar="TEXT", help="Answer this, and exit.")
@click.option("--system", metavar="TEXT", help="A system prompt.")
@click.option("--max-new-tokens", type=click.IntRange(1, 2**31), metavar="N", help="The longest answer, in tokens.")
@click.option(
    "--property",
    "properties",
    multiple=True,
    metavar="KEY=VALUE",
    help="An OpenVINO property, such as MAX_PROMPT_LEN=2048. Repeatable.",
)
def chat_command(
    folder: Path,
    device: str | None,
    prompt: str | None,
    system: str | None,
    max_new_tokens: int | None,
    properties: tuple[str, ...],
) -> None:
    """Talk with the model in FOLDER.

    Ctrl-C stops an answer, /clear starts afresh, and /exit or the end of input leaves.
    """
    if prompt is not None and not prompt.strip():
        raise OptionError("The prompt is empty; give some text, or leave --prompt out to start a conversation.")
    pipeline = _load_pipeline(
        folder.expanduser(), device and parse_device(device), dict(map(_parse_property, properties))
    )
    conversation = _Conversation(pipeline, system, max_new_tokens)
    if prompt is not None:
        conversation.answer(prompt)
        return
    while (line := _read_line()) not in (None, "/exit"):
        if line == "/clear":
            conversation.clear()
        elif line:
            try:
                conversation.answer(line)
            except KeyboardInterrupt:
                echo("Stopped.", err=True)
            except OptionError as error:
                echo(f"{error} If the conversation has grown too long, /clear starts afresh.", err=True)


class _Conversation:
    def __init__(self, pipeline: Any, system: str | None, max_new_tokens: int | None) -> None:
        self._pipeline = pipeline
        self._opening = [{"role": "system", "content": system}] if system else []
        self._messages = list(self._opening)
        self._config = pipeline.get_generation_config()
        if max_new_tokens:
            self._config.max_new_tokens = max_new_tokens
        self._has_template = bool(pipeline.get_tokenizer().chat_template)
        if not self._has_template:
            echo("This model has no chat template, so it continues each text on its own.", err=True)

    def clear(self) -> None:
        self._messages = list(self._opening)

    def answer(self, text: str) -> None:
        """Print the answer as it comes. One that is interrupted is forgotten, with its question."""
        import openvino_genai as genai

        text = text.encode(errors="replace").decode()  # A terminal in another encoding leaves lone surrogates.
        messages = [*self._messages, {"role": "user", "content": text}]
        try:
            reply = self._stream(genai.ChatHistory(messages) if self._has_template else text)
        except RuntimeError as error:
            raise OptionError(f"The model could not answer: {_last_line(error)}.") from error
        finally:
            echo()
        self._messages = [*messages, {"role": "assistant", "content": reply}]

    def _stream(self, request: Any) -> str:
        """Generate in a second thread: Python sees Ctrl-C only in the main one, and only between its own steps."""
        from openvino_genai import StreamingStatus

        pieces: queue.SimpleQueue[str] = queue.SimpleQueue()
        cancelled = threading.Event()

        def receive(piece: str) -> Any:
            pieces.put(piece)
            return StreamingStatus.CANCEL if cancelled.is_set() else StreamingStatus.RUNNING

        reply = ""
        with ThreadPoolExecutor(1) as pool:
            try:
                generation = pool.submit(self._pipeline.generate, request, self._config, receive)
                while not (generation.done() and pieces.empty()):
                    with suppress(queue.Empty):
                        reply += (piece := pieces.get(timeout=0.05))
                        echo(piece.replace("\r", ""), newline=False)
            finally:
                cancelled.set()
        generation.result()
        return reply


def _load_pipeline(folder: Path, device: str | None, properties: dict[str, Any]) -> Any:
    manifest = read_manifest(folder)
    if manifest.get("task") != "text-generation":
        content = f"a model for the task {manifest['task']!r}" if manifest.get("task") else "only a tokenizer"
        raise OutputError(f"{folder} holds {content}, which cannot chat; export a chat model.")
    check_installation()
    import openvino as ov
    import openvino_genai as genai

    wanted = device or parse_device(str(manifest.get("device", "CPU")))
    # The NPU pipeline can be told to run on another device.
    if wanted != "CPU" and "NPUW_DEVICES" not in properties:
        present = ov.Core().available_devices
        if not is_present(wanted, present):
            if device:
                raise OptionError(
                    f"OpenVINO finds no {device}, only {', '.join(present)}; install its driver, or use --device CPU."
                )
            echo(f"OpenVINO finds no {wanted}, so the model runs on the CPU.", err=True)
            wanted = "CPU"
    try:
        with ProgressDisplay() as display:
            display(Progress(f"Compiling the model for the {wanted}"))
            return genai.LLMPipeline(folder, wanted, **properties)
    except RuntimeError as error:
        raise OutputError(f"OpenVINO cannot load {folder} on the {wanted}: {_last_line(error)}.") from error


def _parse_property(text: str) -> tuple[str, str | int]:
    key, separator, value = text.partition("=")
    if not key or not separator:
        raise OptionError(f"--property {text} has no value; write KEY=VALUE.")
    return key, int(value) if value.isdecimal() else value


def _read_line() -> str | None:
    try:
        return input("> " if sys.stdin.isatty() else "").strip().removeprefix("\ufeff")
    except EOFError:
        return None


def _last_line(error: Exception) -> str:
    """OpenVINO puts the cause after the places in its source that the error passed."""
    return (str(error).strip().splitlines() or ["no reason given"])[-1].rstrip(".")
