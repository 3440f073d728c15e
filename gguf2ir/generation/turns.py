"""One answer at a time, in the order of arrival: on the NPU, without PagedAttention, or with a draft."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import openvino as ov
import openvino_genai as genai

from gguf2ir.generation.answers import Answer, Send
from gguf2ir.generation.jobs import Failed, TooLong
from gguf2ir.runtime.drafting import accepted_tokens
from gguf2ir.runtime.pipelines import cause_of
from gguf2ir.runtime.recipe import LoadRecipe

_LONGEST_HISTORY = 1000


class Turns:
    """A second thread generates, so that jobs are checked and cancelled meanwhile."""

    has_work = False

    def __init__(self, recipe: LoadRecipe, send: Send) -> None:
        self._recipe, self._send, self._pipeline = recipe, send, recipe.load()
        self.tokenizer = self._pipeline.get_tokenizer()
        self._thread, self._wanted = ThreadPoolExecutor(1), dict[int, Answer]()
        self._history: genai.ChatHistory | None = None
        self._cached_ids, self._cached_images = np.zeros(0, np.int64), list[np.ndarray]()

    def add(self, answer: Answer, accept: Callable[[], None]) -> None:
        accept()
        self._wanted[answer.number] = answer
        self._thread.submit(self._take_turn, answer.number)

    def cancel(self, number: int) -> None:
        self._wanted.pop(number, None)

    def step(self) -> None:
        pass

    def _take_turn(self, number: int) -> None:
        if not (answer := self._wanted.get(number)):
            return
        streamer = _Streamer(answer, self._send, lambda: number in self._wanted)
        try:
            generate = self._from_text if self._recipe.export.is_split else self._from_ids
            result = generate(answer, generation_config=answer.config, streamer=streamer)
            if streamer.error:
                raise streamer.error
            drafted = accepted_tokens(result) if self._recipe.drafting == "draft" else 0
            has_stopped = genai.GenerationFinishReason.STOP in result.finish_reasons
            self._send(answer.end(has_stopped, result.perf_metrics.get_num_input_tokens(), drafted))
        except Exception as error:
            is_too_long = answer.prompt.images and any(x in str(error) for x in ("MAX_PROMPT_LEN", "'max_length'"))
            self._send(
                [(number, TooLong(None, self._recipe.longest_prompt) if is_too_long else Failed(cause_of(error)))]
            )
            self._forget()
        finally:
            self._wanted.pop(number, None)

    def _from_ids(self, answer: Answer, **settings: Any) -> Any:
        """The stateful backend keeps its cache only for a history that grows, so the prompt travels beside one."""
        prompt, cached = answer.prompt, self._cached_ids
        if self._recipe.device == "NPU" or self._recipe.is_paged or not prompt.is_chat:
            if self._history is not None:
                self._forget()
            return self._pipeline.generate(ov.Tensor(prompt.ids[None]), **settings)
        # GenAI fails if nothing is left to read.
        is_new = prompt.ids[0] not in cached[:1] or np.array_equal(prompt.ids, cached[: len(prompt.ids)])
        if self._history is None or is_new or answer.must_repeat or len(self._history) > _LONGEST_HISTORY:
            self._forget()
            self._history = genai.ChatHistory()
        self._history.append({"role": "user", "content": ""})
        self._history.set_extra_context({"prompt": prompt.text})
        try:
            return self._pipeline.generate(self._history, **settings)
        finally:
            self._cached_ids = np.array([*prompt.ids, *answer.ids])

    def _from_text(self, answer: Answer, **settings: Any) -> Any:
        """GenAI encodes an image only once while a history holds it, so the last history is kept."""
        prompt, held = answer.prompt, self._cached_images
        images = list(map(ov.Tensor, _told_apart(prompt.images)))
        if self._recipe.has_mtp:  # That takes no history.
            return self._pipeline.generate(prompt.text, images=images, **settings)
        if len(held) > len(images) or not all(map(np.array_equal, held, prompt.images)):
            self._history = None
        history = genai.ChatHistory([{"role": "user", "content": prompt.text}])
        result = self._pipeline.generate(history, images=images, **settings)
        self._history, self._cached_images = history, list(prompt.images)
        return result

    def _forget(self) -> None:
        """GenAI's record of its cache is wrong after a failure, and crashes a history that follows token ids."""
        self._history = None
        self._pipeline.finish_chat()


def _told_apart(images: Sequence[np.ndarray]) -> list[np.ndarray]:
    """GenAI knows an image by its size and a sample of its bytes, and would take two similar screenshots for one.

    The first eight bytes are in that sample, so their lowest bits number the images of one size.
    """
    distinct = []
    for number, image in enumerate(images):
        alike = [each for each in images[:number] if each.shape == image.shape]
        distinct.append(image.copy() if alike else image)
        if alike:
            start, first = distinct[-1].reshape(-1)[:8], alike[0].reshape(-1)[:8]
            start[:] = start & 0xFE | (first ^ len(alike) >> np.arange(len(start))) & 1
    return distinct


class _Streamer(genai.StreamerBase):
    """An exception would abort the process, or leave the NPU's pipeline busy, so it is kept for later."""

    def __init__(self, answer: Answer, send: Send, is_wanted: Callable[[], bool]) -> None:
        super().__init__()
        self._answer, self._send, self._is_wanted = answer, send, is_wanted
        self.error: Exception | None = None

    def write(self, tokens: int | list[int]) -> Any:
        try:
            if events := self._answer.add([tokens] if isinstance(tokens, int) else tokens):
                self._send(events)
        except Exception as error:
            self.error = error
        goes_on = self._is_wanted() and not (self._answer.reason or self.error)
        return genai.StreamingStatus.RUNNING if goes_on else genai.StreamingStatus.STOP

    def end(self) -> None:
        pass
