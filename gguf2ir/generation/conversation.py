"""A chat with a loaded export."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any, NoReturn, Self

import numpy as np

from gguf2ir.errors import OptionError, OutputError
from gguf2ir.folder.manifest import TEMPLATE_NAME
from gguf2ir.generation.generator import Generator
from gguf2ir.generation.jobs import (
    Chat,
    Computed,
    Continuation,
    Count,
    Event,
    Failed,
    Finished,
    Generate,
    Json,
    TooLong,
    image_tag,
    thinking,
)
from gguf2ir.npu.properties import rounded_limit
from gguf2ir.runtime.export import Export
from gguf2ir.runtime.machine import ROOM_FOR_ANSWER
from gguf2ir.runtime.recipe import LoadRecipe
from gguf2ir.runtime.reply_format import reply_format
from gguf2ir.system.child import wait_for
from gguf2ir.tokenizer.chat.replies import Reasoning, Text
from gguf2ir.tokenizer.sampling import at_temperature


@dataclass(frozen=True)
class ChatOptions:
    """None leaves the value of generation_config.json, or for `seed`, a new one for each answer."""

    system: str | None = None
    max_new_tokens: int | None = None
    temperature: float | None = None
    seed: int | None = None
    no_think: bool = False

    def generation(self, export: Export) -> dict[str, Any]:
        """For the recipe, which drafts only where that leaves the answer as it is."""
        return {} if self.temperature is None else at_temperature(export.generation, self.temperature)


@dataclass(frozen=True)
class Turn:
    question: str
    images: list[np.ndarray]
    answer: Json | None = None


class Conversation:
    """`resize` gives a recipe for so many tokens, where the NPU's limit may grow."""

    def __init__(
        self,
        recipe: LoadRecipe,
        options: ChatOptions,
        tell: Callable[[str], None],
        resize: Callable[[int], LoadRecipe],
    ) -> None:
        self._options, self._tell, self._resize, self.system = options, tell, resize, options.system
        export = recipe.export
        self._replies, self._has_template = reply_format(export), bool(export.text(TEMPLATE_NAME))
        self._longest_answer = options.max_new_tokens or export.generation.get("max_new_tokens") or ROOM_FOR_ANSWER
        self.clear()
        self._load(recipe)
        if options.seed is not None and not (export.generation | recipe.generation).get("do_sample"):
            tell("The model always takes its likeliest token, so --seed changes nothing; give a --temperature too.")
        if not self._has_template:
            tell("This model has no chat template, so it continues each text on its own.")
        elif options.no_think and not self._has_thinking_switch():
            tell("This model's chat template has no switch for reasoning, so --no-think changes nothing.")

    @property
    def recipe(self) -> LoadRecipe:
        return self._generator.recipe

    def clear(self) -> None:
        self.turns: list[Turn] = []
        self.images: list[np.ndarray] = []  # They go with the next message that gets an answer.

    def answer(self, text: str, write: Callable[[Text | Reasoning], None]) -> Finished:
        """Streams the answer to `write`. One that fails or is interrupted is forgotten."""
        options, new, said = self._options, Turn(text, self.images), {Text: "", Reasoning: ""}
        self._make_room(new)
        job = Generate(self._prompt([*self.turns, new]), seed=options.seed, max_tokens=options.max_new_tokens)
        with closing(self._generator.events(job)) as events:
            try:
                for event in events:
                    if isinstance(event, Text | Reasoning):
                        said[type(event)] += event.text
                        write(event)
            finally:
                write(Text("\n"))
        if not isinstance(event, Finished):
            self._fail(event)
        if event.prompt_tokens + event.new_tokens >= (limit := self.recipe.max_total) and event.reason == "length":
            advice = "; raise --max-prompt" * (limit < self.recipe.export.context_length)
            self._tell(
                f"The answer was cut off, as {self._holds()} and the prompt has {event.prompt_tokens:,}{advice}."
            )
        reply = {"role": "assistant", "content": said[Text]}
        reply |= {"reasoning_content": said[Reasoning]} if said[Reasoning] else {}
        self.turns, self.images = [*self.turns, Turn(text, self.images, reply)], []
        return event

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._generator.close()

    def _load(self, recipe: LoadRecipe) -> None:
        self._generator = Generator(recipe, self._replies)
        try:
            wait_for(self._generator.loaded)
        except BaseException:
            self._generator.close()
            raise

    def _grow(self, larger: LoadRecipe) -> None:
        """If that fails or is interrupted, the limit stays as it was from now on."""
        earlier = self.recipe
        self._generator.close()
        try:
            self._load(larger)
        except BaseException as error:
            self._generator, self._resize = Generator(earlier, self._replies), lambda _: earlier
            if not isinstance(error, OutputError):
                raise
            self._tell(str(error))

    def _make_room(self, new: Turn) -> None:
        """Grows the NPU's limit, or else forgets the oldest turns, until the prompt fits with room for an answer."""
        turns, tokens = self.turns, self._count(self._prompt([*self.turns, new])).prompt_tokens
        is_too_small = self.recipe.max_prompt and tokens > self._wanted_tokens
        if is_too_small and (larger := self._resize(2 * tokens)).max_total > self.recipe.max_total:
            self._tell(f"The NPU is being set up for {larger.max_prompt:,} tokens, as the conversation has {tokens:,}.")
            self._grow(larger)
        while tokens > self._wanted_tokens and turns:
            turns = turns[1:]
            tokens = self._count(self._prompt([*turns, new])).prompt_tokens
        if tokens > self.recipe.longest_prompt:
            self._fail(TooLong(tokens, self.recipe.longest_prompt))
        if dropped := len(self.turns) - len(turns):
            oldest = f"{dropped} oldest turns were" if dropped > 1 else "oldest turn was"
            self._tell(f"The {oldest} dropped, as {self._holds()}.")
            self.turns = turns

    @property
    def _wanted_tokens(self) -> int:
        total = self.recipe.max_total
        return min(self.recipe.longest_prompt, total - min(self._longest_answer, ROOM_FOR_ANSWER, total // 4))

    def _prompt(self, turns: Sequence[Turn]) -> Chat | Continuation:
        messages: list[Json] = [{"role": "system", "content": _clean(self.system)}] if self.system else []
        images: list[np.ndarray] = []
        for turn in turns if self._has_template else turns[-1:]:
            tags = "".join(image_tag(len(images) + number) for number in range(len(turn.images)))
            messages += filter(None, ({"role": "user", "content": tags + _clean(turn.question)}, turn.answer))
            images += turn.images
        if not self._has_template:
            return Continuation(messages[-1]["content"], images)
        return Chat(messages, (), thinking(False) if self._options.no_think else {}, images)

    def _count(self, prompt: Chat | Continuation) -> Computed:
        *_, event = self._generator.events(Count(prompt))
        if not isinstance(event, Computed):
            self._fail(event)
        return event

    def _has_thinking_switch(self) -> bool:
        hello = [{"role": "user", "content": "Hello"}]
        return self._count(Chat(hello, (), thinking(True))) != self._count(Chat(hello, (), thinking(False)))

    def _holds(self) -> str:
        total = self.recipe.max_total
        return f"the {'NPU' if total < self.recipe.export.context_length else 'context'} holds {total:,} tokens"

    def _fail(self, event: Event) -> NoReturn:
        if isinstance(event, Failed):
            raise OptionError(f"The model could not answer: {event.cause}.")
        assert isinstance(event, TooLong)
        export, is_npu_limit = self.recipe.export, event.limit < self.recipe.max_total - 1
        cause = f"the NPU was set up for {event.limit:,}" if is_npu_limit else self._holds()
        if event.tokens is None:
            advice = "start again with a higher --max-prompt" if is_npu_limit else "send less"
            raise OptionError(f"The images make too many tokens, as {cause}", advice)
        most = export.longest_npu_prompt
        advice = f"start again with --max-prompt {min(rounded_limit(event.tokens + ROOM_FOR_ANSWER), most)}"
        can_grow = event.tokens < export.context_length and event.tokens <= most
        raise OptionError(f"That makes {event.tokens:,} tokens, and {cause}", advice if can_grow else "send less")


def _clean(text: str) -> str:
    """A terminal may leave lone surrogates."""
    return text.encode(errors="replace").decode()
