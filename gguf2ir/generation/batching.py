"""Continuous batching: all answers share each step, and a prefix cache keeps what earlier prompts have read."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import openvino as ov
import openvino_genai as genai

from gguf2ir.generation.answers import Answer, Send
from gguf2ir.generation.jobs import Event, Failed, RefusalError, TooLong
from gguf2ir.runtime.memory import paged_bytes_per_token
from gguf2ir.runtime.pipelines import load_batching
from gguf2ir.runtime.recipe import LoadRecipe, whole_prompts
from gguf2ir.system.arguments import kind_of
from gguf2ir.system.resources import free_memory

_BLOCK_TOKENS = {"CPU": 32, "GPU": 16}
_CACHED_CONTEXTS = 2  # One conversation, and the requests for titles and tags that its client sends in between.
_LEAST_TOKENS = 4096


@dataclass
class _Running:
    answer: Answer
    handle: Any
    only_reads: bool  # the prompt, into the cache
    has_stopped: bool = False


class Batching:
    def __init__(self, recipe: LoadRecipe, send: Send) -> None:
        self._recipe, self._send, self._scheduler = recipe, send, _scheduler(recipe)
        self._pipeline = load_batching(recipe, self._scheduler)
        self.tokenizer = self._pipeline.get_tokenizer()
        self._running, self._ids = dict[int, _Running](), itertools.count()
        blocks = self._scheduler.get("num_kv_blocks")
        self._cached_tokens = blocks * _BLOCK_TOKENS[kind_of(recipe.device)] if blocks else recipe.max_total

    @property
    def has_work(self) -> bool:
        return bool(self._running) or self._pipeline.has_non_finished_requests()

    def add(self, answer: Answer, accept: Callable[[], None]) -> None:
        """A cached prompt gives slightly other logits, so one with a seed is first read into the cache."""
        if answer.prompt.tokens >= self._cached_tokens:
            raise RefusalError(TooLong(answer.prompt.tokens, self._cached_tokens - 1))
        self._request(answer, only_reads=answer.must_repeat and "num_kv_blocks" in self._scheduler)
        accept()

    def cancel(self, number: int) -> None:
        if running := self._running.pop(number, None):
            running.handle.cancel()

    def step(self) -> None:
        if not self.has_work:
            return
        ending = {number for number, running in self._running.items() if running.answer.reason}
        self._pipeline.step()
        events: list[tuple[int, Event]] = []
        for number, running in list(self._running.items()):
            answer, handle = running.answer, running.handle
            while handle.can_read():
                for output in handle.read().values():
                    events += answer.add(() if running.only_reads else output.generated_ids)
                    running.has_stopped = output.finish_reason == genai.GenerationFinishReason.STOP
            if handle.get_status() != genai.GenerationStatus.RUNNING or number in ending:
                events += self._end(self._running.pop(number))
            elif answer.reason:  # The next step lets it go, and tells the length of its images.
                handle.stop()
        if events:
            self._send(events)

    def _end(self, running: _Running) -> list[tuple[int, Event]]:
        answer, handle = running.answer, running.handle
        if handle.get_status() == genai.GenerationStatus.IGNORED and not answer.ids:
            return [(answer.number, Failed("the memory has no room for the prompt's cache", "model"))]
        if running.only_reads:
            self._request(answer, only_reads=False)
            return []
        tokens = handle.get_perf_metrics().get_num_input_tokens() if answer.prompt.images else 0
        return answer.end(running.has_stopped, tokens)

    def _request(self, answer: Answer, only_reads: bool) -> None:
        prompt, config = answer.prompt, answer.config
        if only_reads:
            config = genai.GenerationConfig(max_new_tokens=1, max_length=config.max_length)
        given = (prompt.text, list(map(ov.Tensor, prompt.images)))
        try:
            inputs = given if self._recipe.export.is_split else (ov.Tensor(prompt.ids[None]),)
            handle = self._pipeline.add_request(next(self._ids), *inputs, config)
        except RuntimeError as error:
            if "'max_length'" in str(error):
                raise RefusalError(TooLong(None, self._recipe.longest_prompt)) from error
            raise
        self._running[answer.number] = _Running(answer, handle, only_reads)


def _scheduler(recipe: LoadRecipe) -> dict[str, Any]:
    """A prefix cache needs a fixed size, or the next request overwrites it. It takes up to half of what is free."""
    export = recipe.export
    settings = whole_prompts(export) if export.manifest["backends"]["pa"]["needs_whole_images"] else {}
    if recipe.scheduler is not None:
        return settings | recipe.scheduler
    free = free_memory()
    if kind_of(recipe.device) == "GPU":
        free = min(free, ov.Core().get_property(recipe.device, "GPU_DEVICE_TOTAL_MEM_SIZE"))
    room = (free - export.weight_bytes) // 2
    fitting = room // paged_bytes_per_token(export.model_path, recipe.properties)
    tokens = max(min(_CACHED_CONTEXTS * export.context_length, fitting), _LEAST_TOKENS)
    return settings | {"enable_prefix_caching": True, "num_kv_blocks": tokens // _BLOCK_TOKENS[kind_of(recipe.device)]}
