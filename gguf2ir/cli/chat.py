"""`gguf2ir chat`."""

import queue
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, chdir, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from gguf2ir.cli import options
from gguf2ir.cli.terminal import ProgressDisplay, echo
from gguf2ir.errors import OptionError, OutputError
from gguf2ir.folder.manifest import Manifest, read_manifest
from gguf2ir.progress import Progress
from gguf2ir.system.arguments import is_present, parse_device
from gguf2ir.system.installation import check_installation

if TYPE_CHECKING:
    from gguf2ir.npu.loading import Loading


@click.command("chat", short_help="Talk with an exported model.")
@click.argument("folder", type=click.Path(path_type=Path))
@click.option("-d", "--device", metavar="DEVICE", help="Default: the device that it was exported for, if present.")
@click.option("--prompt", metavar="TEXT", help="Answer this, and exit.")
@click.option("--system", metavar="TEXT", help="A system prompt.")
@click.option("--max-new-tokens", type=click.IntRange(1, 2**31), metavar="N", help="The longest answer, in tokens.")
@options.max_prompt_option
@click.option(
    "--property",
    "properties",
    multiple=True,
    metavar="KEY=VALUE",
    help="An OpenVINO property, such as CACHE_DIR=cache. Repeatable.",
)
def chat_command(
    folder: Path,
    device: str | None,
    prompt: str | None,
    system: str | None,
    max_new_tokens: int | None,
    max_prompt: int | None,
    properties: tuple[str, ...],
) -> None:
    """Talk with the model in FOLDER.

    Ctrl-C stops an answer, /clear starts afresh, and /exit or the end of input leaves.
    """
    if prompt is not None and not prompt.strip():
        raise OptionError("The prompt is empty; give some text, or leave --prompt out to start a conversation.")
    given = dict(map(_parse_property, properties))
    folder = folder.expanduser().absolute()
    opening = [{"role": "system", "content": _valid(system)}] if system else []
    manifest = _manifest_of_chat_model(folder)
    device, limits = _choose_device(manifest, device and parse_device(device), given), None
    if device.startswith("NPU"):
        from gguf2ir.npu.loading import plan_loading

        first = [*opening, {"role": "user", "content": _valid(prompt or "")}]
        limits = plan_loading(folder, manifest, first, max_prompt, max_new_tokens, given, partial(echo, err=True))
        given = limits.properties
    conversation = _Conversation(_load_pipeline(folder, device, given, limits), opening, max_new_tokens, limits)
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
    def __init__(
        self, pipeline: Any, opening: list[dict[str, str]], max_new_tokens: int | None, limits: "Loading | None"
    ) -> None:
        self._pipeline, self._opening, self._limits = pipeline, opening, limits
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

        text = _valid(text)
        messages = [*self._messages, {"role": "user", "content": text}]
        if self._limits:
            self._limits.require_room(messages)
        try:
            reply, tokens = self._stream(genai.ChatHistory(messages) if self._has_template else [text])
        except RuntimeError as error:
            raise OptionError(f"The model could not answer: {_last_line(error)}.") from error
        finally:
            echo()
        if self._limits and tokens >= self._limits.max_total:
            echo(
                f"The answer was cut off, as the NPU holds {self._limits.max_total:,} tokens; raise --max-prompt.",
                err=True,
            )
        self._messages = [*messages, {"role": "assistant", "content": reply}]

    def _stream(self, request: Any) -> tuple[str, int]:
        """The answer, and the number of tokens with the prompt.

        It is generated in a second thread: Python sees Ctrl-C only in the main one, and only between its own steps.
        """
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
        metrics = generation.result().perf_metrics
        return reply, metrics.get_num_input_tokens() + metrics.get_num_generated_tokens()


def _manifest_of_chat_model(folder: Path) -> Manifest:
    manifest = read_manifest(folder)
    if manifest.get("task") != "text-generation":
        content = f"a model for the task {manifest['task']!r}" if manifest.get("task") else "only a tokenizer"
        raise OutputError(f"{folder} holds {content}, which cannot chat; export a chat model.")
    check_installation()
    return manifest


def _choose_device(manifest: Manifest, device: str | None, properties: dict[str, Any]) -> str:
    import openvino as ov

    wanted = device or parse_device(str(manifest.get("device", "CPU")))
    if wanted.startswith("NPU") and not (npu := manifest["backends"]["npu"])["supported"]:
        echo(f"This model is not for the NPU: {npu['note']}.{'' if device else ' It runs on the CPU.'}", err=True)
        wanted = device or "CPU"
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
    return wanted


def _load_pipeline(folder: Path, device: str, properties: dict[str, Any], limits: "Loading | None") -> Any:
    import openvino_genai as genai

    try:
        with ProgressDisplay() as display, ExitStack() as stack:
            blob = properties.get("BLOB_PATH")
            if blob and not blob.isascii():  # On Windows, GenAI does not find it by such a path.
                stack.enter_context(chdir(Path(blob).parent))
                properties = properties | {"BLOB_PATH": Path(blob).name}
            display(Progress(f"Loading {Path(blob).name}" if blob else f"Compiling the model for the {device}"))
            return genai.LLMPipeline(folder, *([limits.tokenizer] if limits else []), device, **properties)
    except RuntimeError as error:
        raise OutputError(f"OpenVINO cannot load {folder} on the {device}: {_last_line(error)}.") from error


def _valid(text: str) -> str:
    """A terminal in another encoding leaves lone surrogates."""
    return text.encode(errors="replace").decode()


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
