"""A chat with a loaded export."""

import queue
import random
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import openvino as ov
import openvino_genai as genai

from gguf2ir.errors import OptionError
from gguf2ir.npu.properties import rounded_limit
from gguf2ir.runtime.machine import ROOM_FOR_ANSWER
from gguf2ir.runtime.pipelines import cause_of, load_tokenizer
from gguf2ir.runtime.recipe import LoadRecipe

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

    @property
    def generation(self) -> dict[str, Any]:
        """For the recipe, which drafts only where that leaves the answer as it is."""
        if self.temperature is None:
            return {}
        return {"do_sample": self.temperature > 0, "temperature": self.temperature or 1.0}

    @property
    def variables(self) -> dict[str, bool]:
        return dict.fromkeys(_THINKING_SWITCHES, False) if self.no_think else {}

    def messages(self, turns: "Sequence[Turn]", text: str) -> Messages:
        pairs = [("system", self.system)] if self.system else []
        pairs += [pair for turn in turns for pair in (("user", turn.question), ("assistant", turn.answer))]
        # A terminal may leave lone surrogates.
        return [{"role": role, "content": x.encode(errors="replace").decode()} for role, x in (*pairs, ("user", text))]

    def count_tokens(self, tokenizer: genai.Tokenizer, messages: Messages) -> int:
        if not tokenizer.chat_template:
            return tokenizer.encode(messages[-1]["content"]).input_ids.size
        prompt = _prompt(tokenizer, messages, self.variables)
        return tokenizer.encode(prompt, add_special_tokens=False).input_ids.size


@dataclass(frozen=True)
class Turn:
    question: str
    images: list[np.ndarray]
    answer: str


class Conversation:
    def __init__(self, recipe: LoadRecipe, options: ChatOptions, tell: Callable[[str], None]) -> None:
        self.recipe, self._options, self._tell, self._pipeline = recipe, options, tell, recipe.load()
        self._tokenizer, self._config = self._pipeline.get_tokenizer(), self._pipeline.get_generation_config()
        self._longest_answer = options.max_new_tokens or self._config.max_new_tokens
        self.clear()
        if options.seed is not None and not self._config.do_sample:
            tell("The model always takes its likeliest token, so --seed changes nothing; give a --temperature too.")
        if not self._tokenizer.chat_template:
            self._config.apply_chat_template = False
            tell("This model has no chat template, so it continues each text on its own.")
        elif options.no_think and not self._has_thinking_switch():
            tell("This model's chat template has no switch for reasoning, so --no-think changes nothing.")
        self._writes_prompt = bool(self._tokenizer.chat_template and recipe.has_mtp)
        if self._writes_prompt:
            self._tokenizer = load_tokenizer(recipe.export)  # It keeps the real template.
            self._pipeline.get_tokenizer().set_chat_template(_AS_IT_IS)

    def clear(self) -> None:
        self.turns: list[Turn] = []
        self.images: list[np.ndarray] = []  # They go with the next message that gets an answer.
        self._chat = genai.ChatHistory()  # GenAI keeps the images of earlier turns in this very object.

    def answer(self, text: str, write: Callable[[str], None]) -> Any:
        """Streams the answer to `write`, and returns GenAI's result. One that fails is forgotten."""
        tokens, limit = self._make_room(text), self.recipe.max_total
        shown = [image for turn in self.turns for image in turn.images] if self._writes_prompt else []
        if self._writes_prompt:
            text = "".join(f"<ov_genai_image_{len(shown) + n}>" for n in range(len(self.images))) + text
        self._config.max_new_tokens = min(self._longest_answer, limit - tokens)
        self._config.rng_seed = random.getrandbits(32) if self._options.seed is None else self._options.seed
        try:
            request = self._request(self._options.messages(self.turns, text))
            reply, result = self._stream(request, [*shown, *self.images], write)
        except RuntimeError as error:
            advice = "start again with a higher --max-prompt" * ("MAX_PROMPT_LEN" in str(error))
            raise OptionError(f"The model could not answer: {cause_of(error)}{'.' * (not advice)}", advice) from error
        finally:
            write("\n")
        tokens = max(tokens, result.perf_metrics.get_num_input_tokens())  # which leaves out those that were cached
        if tokens + result.perf_metrics.get_num_generated_tokens() >= limit:
            advice = "; raise --max-prompt" * (limit < self.recipe.export.context_length)
            self._tell(f"The answer was cut off, as {self._holds(limit)} and the prompt has {tokens:,}{advice}.")
        self.turns, self.images = [*self.turns, Turn(text, self.images, reply)], []
        return result

    def _make_room(self, text: str) -> int:
        """Forgets the oldest turns until the prompt fits with room for an answer, and returns its length."""
        total, turns = self.recipe.max_total, self.turns
        longest = min(self.recipe.max_prompt or total, total - 1)
        wanted = min(longest, total - min(self._longest_answer, ROOM_FOR_ANSWER, total // 4))
        while (tokens := self._count_tokens(turns, text)) > wanted and turns:
            # GenAI keeps an image only in the history that it came with, so none outlasts this.
            turns = turns[max((n for n, turn in enumerate(turns) if turn.images), default=0) + 1 :]
        if tokens > longest:
            most = self.recipe.export.longest_npu_prompt
            cause = f"the NPU was set up for {longest:,}" if longest < total - 1 else self._holds(total)
            advice = f"start again with --max-prompt {min(rounded_limit(tokens + ROOM_FOR_ANSWER), most)}"
            can_grow = tokens < self.recipe.export.context_length and tokens <= most
            raise OptionError(f"That makes {tokens:,} tokens, and {cause}", advice if can_grow else "send less")
        if dropped := len(self.turns) - len(turns):
            oldest = f"{dropped} oldest turns were" if dropped > 1 else "oldest turn was"
            self._tell(f"The {oldest} dropped, as {self._holds(total)}.")
            self.turns, self._chat = turns, genai.ChatHistory()
        return tokens

    def _count_tokens(self, turns: list[Turn], text: str) -> int:
        """For an image, the fewest that it can take."""
        images = len(self.images) + sum(len(turn.images) for turn in turns)
        tokens = images and images * self.recipe.export.manifest["projector"]["tokens"][0]
        return tokens + self._options.count_tokens(self._tokenizer, self._options.messages(turns, text))

    def _holds(self, tokens: int) -> str:
        return f"the {'NPU' if tokens < self.recipe.export.context_length else 'context'} holds {tokens:,} tokens"

    def _request(self, messages: Messages) -> Any:
        if not self._tokenizer.chat_template:
            return messages[-1]["content"] if self.recipe.export.is_split else [messages[-1]["content"]]
        if self._writes_prompt:
            return _prompt(self._tokenizer, messages, self._options.variables)
        while len(self._chat) > (len(messages) - 2) * bool(self.turns):  # What follows the last answer has failed.
            self._chat.pop()
        for message in messages[len(self._chat) :]:
            self._chat.append(message)
        self._chat.set_extra_context(self._options.variables)
        return self._chat

    def _has_thinking_switch(self) -> bool:
        messages = self._options.messages([], "Hello")
        on, off = (_prompt(self._tokenizer, messages, dict.fromkeys(_THINKING_SWITCHES, x)) for x in (True, False))
        return on != off

    def _stream(self, request: Any, images: list[np.ndarray], write: Callable[[str], None]) -> tuple[str, Any]:
        """A second thread generates: Python sees Ctrl-C only in the main one, and only between its own steps."""
        pieces: queue.SimpleQueue[str] = queue.SimpleQueue()
        cancelled = threading.Event()

        def receive(piece: str) -> Any:
            pieces.put(piece)
            return genai.StreamingStatus.CANCEL if cancelled.is_set() else genai.StreamingStatus.RUNNING

        reply, settings = "", {"generation_config": self._config}
        if self.recipe.export.is_split:
            settings["images"] = list(map(ov.Tensor, images))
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


def _prompt(tokenizer: genai.Tokenizer, messages: Messages, variables: dict[str, bool]) -> str:
    try:
        return tokenizer.apply_chat_template(messages, add_generation_prompt=True, extra_context=variables)
    except RuntimeError as error:
        raise OptionError(f"The model could not answer: {cause_of(error)}.") from error
