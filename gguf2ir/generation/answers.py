"""A job as GenAI's settings, and its tokens as events."""

import json
import math
import random
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Literal

import openvino_genai as genai

from gguf2ir.folder.manifest import GENERATION_NAME
from gguf2ir.generation.decoding import Decoder, speller
from gguf2ir.generation.grammars import constrain, grammar_for
from gguf2ir.generation.jobs import Chat, Event, Failed, Finished, Generate, RefusalError, TooLong
from gguf2ir.generation.prompts import Prompt, Prompts
from gguf2ir.runtime.recipe import LoadRecipe
from gguf2ir.system.resources import peak_memory
from gguf2ir.tokenizer.chat.replies import Call, Piece, ReplyFormat, ReplyReader, Text

Send = Callable[[Iterable[tuple[int, Event]]], None]
_SECONDS_BETWEEN_PIECES = 0.06  # Each wakes the server and the client, which take a core from the model.
UNLIMITED = genai.GenerationConfig().max_new_tokens


class Answer:
    def __init__(
        self, number: int, job: Generate, prompt: Prompt, config: genai.GenerationConfig, decoder: Decoder
    ) -> None:
        self.number, self.job, self.prompt, self.config, self._decoder = number, job, prompt, config, decoder
        self.grammar: str | None = None
        self.reader: ReplyReader | None = None  # A continuation has no markup.
        self.ids: list[int] = []
        self.reason: Literal["stop", "length"] | None = None
        self._most, self._stops = config.max_new_tokens, set() if config.ignore_eos else config.stop_token_ids
        self._has_its_call, self._unread, self._last_read = False, "", -math.inf
        self._begun = self._first = time.perf_counter()

    @property
    def must_repeat(self) -> bool:
        """Whether the same job must give the same answer again, whatever a cache holds by then."""
        return self.job.seed is not None and self.config.do_sample

    def add(self, tokens: Iterable[int]) -> list[tuple[int, Event]]:
        """Sets `reason` once no more are wanted."""
        pieces: list[Piece] = []
        for token in tokens:
            if self.reason:
                break
            if not self.ids:
                self._first = time.perf_counter()
            self.ids.append(token)
            if token not in self._stops:
                self._unread += self._decoder.add(token)
            if not self.job.parallel_calls or time.perf_counter() - self._last_read >= _SECONDS_BETWEEN_PIECES:
                pieces += self._read()
            if token in self._stops or self._decoder.stop_string or self._has_its_call:
                self.reason = "stop"
            elif len(self.ids) >= self._most:
                self.reason = "length"
        return [(self.number, piece) for piece in pieces]

    def end(self, has_stopped: bool, prompt_tokens: int = 0, drafted: int = 0) -> list[tuple[int, Event]]:
        """`has_stopped` is GenAI's word that the model ended the answer. Its `prompt_tokens` count for images."""
        reason, stop_string = self.reason or ("stop" if has_stopped else "length"), self._decoder.stop_string
        self._unread += self._decoder.rest()
        events: list[Event] = [*self._read()]
        if self.reader:
            events += self._wanted(self.reader.finish(cut_off=reason == "length" or stop_string is not None))
        seconds = self._first - self._begun, time.perf_counter() - self._first
        tokens = max(prompt_tokens, self.prompt.tokens) if self.prompt.images else self.prompt.tokens
        events.append(Finished(reason, tokens, len(self.ids), stop_string, *seconds, drafted, peak_memory()))
        return [(self.number, event) for event in events]

    def _read(self) -> list[Piece]:
        if not self._unread:
            return []
        text, self._unread, self._last_read = self._unread, "", time.perf_counter()
        return self._wanted(self.reader.feed(text)) if self.reader else [Text(text)]

    def _wanted(self, pieces: Sequence[Piece]) -> list[Piece]:
        wanted = []
        for piece in pieces:
            if not self._has_its_call:
                wanted.append(piece)
                self._has_its_call = isinstance(piece, Call) and not self.job.parallel_calls
        return wanted


class Answers:
    def __init__(self, recipe: LoadRecipe, tokenizer: genai.Tokenizer, replies: ReplyFormat) -> None:
        self._recipe, self._replies, self._spell = recipe, replies, speller(tokenizer)
        self.prompts = Prompts(recipe.export, tokenizer)
        self._defaults = genai.GenerationConfig(recipe.export.folder / GENERATION_NAME)
        self._names = [name for name in recipe.export.generation if hasattr(self._defaults, name)]

    def begin(self, number: int, job: Generate) -> Answer:
        prompt, total = self.prompts.of(job.prompt), self._recipe.max_total
        if not prompt.tokens:
            raise RefusalError(Failed("the prompt is empty"))
        if prompt.tokens > (limit := self._recipe.longest_prompt):
            raise RefusalError(TooLong(prompt.tokens, limit))
        config = self._config(job)
        config.max_length, config.apply_chat_template = total, True
        config.max_new_tokens = min(job.max_tokens or config.max_new_tokens, total - prompt.tokens)
        stop_strings, config.stop_strings = [*config.stop_strings, *filter(None, job.stop)], set()
        answer = Answer(number, job, prompt, config, Decoder(self._spell, stop_strings))
        if prompt.images and not self._recipe.drafting:  # Only GenAI knows how much room they leave.
            config.max_new_tokens = UNLIMITED
        if isinstance(job.prompt, Chat):
            answer.reader = self._replies.reader(prompt.text, job.prompt.tools)
        if grammar := grammar_for(job, prompt.text, self._replies):
            answer.grammar = json.dumps(grammar)
            constrain(config, answer.grammar)
        config.validate()
        return answer

    def _config(self, job: Generate) -> genai.GenerationConfig:
        config = genai.GenerationConfig()
        for name in (*self._names, "stop_token_ids"):
            setattr(config, name, getattr(self._defaults, name))
        for name, value in (self._recipe.generation | dict(job.sampling)).items():
            setattr(config, name, value)
        config.rng_seed = random.getrandbits(32) if job.seed is None else job.seed % 2**32
        return config
