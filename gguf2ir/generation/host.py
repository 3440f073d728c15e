"""The child's side: it checks each job as it arrives, and hands it to the engine that suits the folder."""

from collections.abc import Iterable
from typing import Protocol

from gguf2ir.errors import OutputError
from gguf2ir.generation.answers import Answer, Answers
from gguf2ir.generation.batching import Batching
from gguf2ir.generation.grammars import GrammarTrials
from gguf2ir.generation.jobs import Accepted, Computed, Count, Event, Failed, Generate, Job, RefusalError, Score
from gguf2ir.generation.scoring import Scoring
from gguf2ir.generation.turns import Turns
from gguf2ir.runtime.pipelines import cause_of
from gguf2ir.runtime.recipe import LoadRecipe
from gguf2ir.system.child import Channel
from gguf2ir.tokenizer.chat.replies import ReplyFormat


class _Engine(Protocol):
    @property
    def has_work(self) -> bool: ...
    def cancel(self, number: int) -> None: ...
    def step(self) -> None: ...


class Host:
    def __init__(self, channel: Channel, recipe: LoadRecipe, replies: ReplyFormat, batches: bool) -> None:
        self._channel, self._on_trial = channel, dict[int, Answer]()
        self._engine: _Engine
        if recipe.export.generates:
            self._engine = self._writer = (Batching if batches and recipe.is_paged else Turns)(recipe, self._send)
            self._answers = Answers(recipe, self._writer.tokenizer, replies)
            self._trials = GrammarTrials(recipe.export)
        else:
            self._engine = self._scorer = Scoring(recipe, self._send)

    def run(self) -> None:
        self._send([])  # That says that the model is loaded.
        while True:
            for number, message in self._channel.receive(wait=not self._engine.has_work):
                try:
                    self._take(number, message)
                except RefusalError as refusal:
                    self._send([(number, refusal.event)])
                except (RuntimeError, ValueError, TypeError) as error:  # GenAI's and pybind11's, for what they dislike
                    self._send([(number, Failed(cause_of(error)))])
            try:
                self._engine.step()
            except RuntimeError as error:  # Every later step would fail too.
                raise OutputError(f"The model failed: {cause_of(error)}.") from error

    def _take(self, number: int, message: Job | Accepted | Failed | None) -> None:
        match message:
            case None:
                self._on_trial.pop(number, None)
                self._engine.cancel(number)
            case Score():
                self._scorer.add(number, message)
            case Count():
                prompt = self._answers.prompts.of(message.prompt)
                self._send([(number, Computed(prompt.tokens, prompt.ids.tolist()))])
            case Generate():
                answer = self._answers.begin(number, message)
                accepted = Accepted(answer.prompt.tokens)
                if answer.grammar is None:
                    self._start(answer, accepted)
                else:
                    self._on_trial[number] = answer
                    self._trials.start(
                        answer.grammar, lambda failure: self._channel.post((number, failure or accepted))
                    )
            case Accepted() if number in self._on_trial:
                self._start(self._on_trial.pop(number), message)
            case Failed() if self._on_trial.pop(number, None):
                raise RefusalError(message)

    def _start(self, answer: Answer, accepted: Accepted) -> None:
        self._writer.add(answer, lambda: self._send([(answer.number, accepted)]))

    def _send(self, events: Iterable[tuple[int, Event]]) -> None:
        self._channel.send(list(events))
