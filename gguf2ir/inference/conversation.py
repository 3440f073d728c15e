"""A chat with a loaded export."""

import queue
import random
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import openvino as ov
import openvino_genai as genai

from gguf2ir.errors import OptionError
from gguf2ir.inference.drafts import PROMPT_LOOKUP
from gguf2ir.inference.loading import ROOM_FOR_ANSWER, Loading, Tell, cause_of, load_tokenizer
from gguf2ir.npu.properties import rounded_limit

Messages = list[dict[str, str]]
# The template variables that switch reasoning off: Qwen's and most others', and DeepSeek's and Granite's.
_THINKING_SWITCHES = ("enable_thinking", "thinking")
# With an MTP head GenAI takes no ChatHistory, so it gets the finished prompt. Without any template it would add a BOS.
_AS_IT_IS = "{{ messages[0]['content'] }}"


@dataclass(frozen=True)
class ChatOptions:
    """None leaves the value of generation_config.json, or for `seed`, a new one for each answer."""

    system: str | None = None
    max_new_tokens: int | None = None
    temperature: float | None = None
    seed: int | None = None
    no_think: bool = False

    def messages(self, history: Messages, text: str) -> Messages:
        opening = [_message("system", self.system)] if self.system else []
        return [*(history or opening), _message("user", text)]

    @property
    def variables(self) -> dict[str, bool]:
        return dict.fromkeys(_THINKING_SWITCHES, False) if self.no_think else {}

    def count_tokens(self, tokenizer: genai.Tokenizer, messages: Messages) -> int:
        if not tokenizer.chat_template:
            return tokenizer.encode(messages[-1]["content"]).input_ids.size
        return tokenizer.encode(_prompt(tokenizer, messages, self.variables), add_special_tokens=False).input_ids.size


class Conversation:
    def __init__(self, pipeline: Any, loading: Loading, options: ChatOptions, tell: Tell) -> None:
        self.clear()
        self._pipeline, self._loading, self._options, self._tell = pipeline, loading, options, tell
        self._tokenizer, self._config = pipeline.get_tokenizer(), pipeline.get_generation_config()
        if loading.properties.get("prompt_lookup"):
            self._config.update_generation_config(**PROMPT_LOOKUP)
        elif loading.draft:
            self._config.update_generation_config(**loading.draft.settings)
        if options.max_new_tokens:
            self._config.max_new_tokens = options.max_new_tokens
        if options.temperature is not None:
            self._config.do_sample, self._config.temperature = options.temperature > 0, options.temperature or 1
        if options.seed is not None and not self._config.do_sample:
            tell("The model always takes its likeliest token, so --seed changes nothing; give a --temperature too.")
        if not self._tokenizer.chat_template:
            self._config.apply_chat_template = False
            tell("This model has no chat template, so it continues each text on its own.")
        elif options.no_think and not self._has_thinking_switch():
            tell("This model's chat template has no switch for reasoning, so --no-think changes nothing.")
        self._writes_prompt = bool(self._tokenizer.chat_template and loading.draft and loading.draft.kind == "mtp")
        if self._writes_prompt:
            self._tokenizer = load_tokenizer(loading.folder)  # It keeps the real template.
            pipeline.get_tokenizer().set_chat_template(_AS_IT_IS)

    @property
    def has_draft(self) -> bool:
        return self._loading.draft is not None

    def clear(self) -> None:
        self.history: Messages = []
        self.images: list[np.ndarray] = []  # They go with the next message that gets an answer.
        self._shown: list[np.ndarray] = []  # those of earlier messages, where GenAI does not keep them
        self._chat = genai.ChatHistory()  # GenAI keeps the images of earlier turns in this very object.

    def answer(self, text: str, write: Callable[[str], None]) -> Any:
        """Streams the answer to `write`, and returns GenAI's result. One that fails is forgotten."""
        if self._writes_prompt:
            numbers = range(len(self._shown), len(self._shown) + len(self.images))
            text = "".join(f"<ov_genai_image_{number}>" for number in numbers) + text
        messages, limits, seed = self._options.messages(self.history, text), self._loading, self._options.seed
        if limits.max_prompt and (tokens := self._options.count_tokens(self._tokenizer, messages)) > limits.max_prompt:
            raise OptionError(
                f"That makes {tokens:,} tokens, and the NPU was set up for {limits.max_prompt:,}; "
                f"start again with --max-prompt {rounded_limit(tokens + ROOM_FOR_ANSWER)}."
            )
        self._config.rng_seed = random.getrandbits(32) if seed is None else seed
        try:
            reply, result = self._stream(self._request(messages), write)
        except RuntimeError as error:
            advice = "; start again with a higher --max-prompt" * ("MAX_PROMPT_LEN" in str(error))
            raise OptionError(f"The model could not answer: {cause_of(error)}{advice}.") from error
        finally:
            write("\n")
        metrics = result.perf_metrics
        if limits.max_total and metrics.get_num_input_tokens() + metrics.get_num_generated_tokens() >= limits.max_total:
            self._tell(f"The answer was cut off, as the NPU holds {limits.max_total:,} tokens; raise --max-prompt.")
        if self._writes_prompt:
            self._shown += self.images
        self.history, self.images = [*messages, _message("assistant", reply)], []
        return result

    def _request(self, messages: Messages) -> Any:
        if not self._tokenizer.chat_template:
            return messages[-1]["content"] if self._loading.is_vlm else [messages[-1]["content"]]
        if self._writes_prompt:
            return _prompt(self._tokenizer, messages, self._options.variables)
        while len(self._chat) > max(len(self.history) - 1, 0):  # What follows the last answered message has failed.
            self._chat.pop()
        for message in messages[len(self._chat) :]:
            self._chat.append(message)
        self._chat.set_extra_context(self._options.variables)
        return self._chat

    def _has_thinking_switch(self) -> bool:
        messages = self._options.messages([], "Hello")
        on, off = (_prompt(self._tokenizer, messages, dict.fromkeys(_THINKING_SWITCHES, x)) for x in (True, False))
        return on != off

    def _stream(self, request: Any, write: Callable[[str], None]) -> tuple[str, Any]:
        """A second thread generates: Python sees Ctrl-C only in the main one, and only between its own steps."""
        pieces: queue.SimpleQueue[str] = queue.SimpleQueue()
        cancelled = threading.Event()

        def receive(piece: str) -> Any:
            pieces.put(piece)
            return genai.StreamingStatus.CANCEL if cancelled.is_set() else genai.StreamingStatus.RUNNING

        reply, settings = "", {"generation_config": self._config}
        if self._loading.is_vlm:
            settings["images"] = list(map(ov.Tensor, [*self._shown, *self.images]))
        with ThreadPoolExecutor(1) as pool:
            try:
                generation = pool.submit(self._pipeline.generate, request, streamer=receive, **settings)
                while not (generation.done() and pieces.empty()):
                    with suppress(queue.Empty):
                        reply += (piece := pieces.get(timeout=0.05))
                        write(piece)
            finally:
                cancelled.set()
        return reply, generation.result()


def _message(role: str, text: str) -> dict[str, str]:
    return {"role": role, "content": text.encode(errors="replace").decode()}  # A terminal may leave lone surrogates.


def _prompt(tokenizer: genai.Tokenizer, messages: Messages, variables: dict[str, bool]) -> str:
    try:
        return tokenizer.apply_chat_template(messages, add_generation_prompt=True, extra_context=variables)
    except RuntimeError as error:
        raise OptionError(f"The chat template failed: {cause_of(error)}.") from error
