"""Embedders and rerankers. A step takes one text, and jobs alternate, so a long list holds up no other."""

from collections import deque
from collections.abc import Iterator

from gguf2ir.generation.answers import Send
from gguf2ir.generation.jobs import Computed, Failed, RefusalError, Score, TooLong
from gguf2ir.runtime.pipelines import cause_of, load_tokenizer
from gguf2ir.runtime.recipe import LoadRecipe


class Scoring:
    def __init__(self, recipe: LoadRecipe, send: Send) -> None:
        self._pipeline, self._tokenizer, self._send = recipe.load(), load_tokenizer(recipe.export), send
        self._limit = min(recipe.max_prompt or recipe.max_total, recipe.max_total)
        self._jobs = deque[tuple[int, Iterator[Computed | None]]]()

    @property
    def has_work(self) -> bool:
        return bool(self._jobs)

    def add(self, number: int, job: Score) -> None:
        """A reranker's tokenizer cuts a long document itself."""
        inputs = [(text,) if job.query is None else ([job.query], [text]) for text in job.texts]
        lengths = [self._tokenizer.encode(*each).input_ids.size for each in inputs]
        if max(lengths) > self._limit:
            raise RefusalError(TooLong(max(lengths), self._limit))
        if not min(lengths):
            raise RefusalError(Failed("a text is empty"))
        self._jobs.append((number, self._steps(job, sum(lengths))))

    def cancel(self, number: int) -> None:
        self._jobs = deque(each for each in self._jobs if each[0] != number)

    def step(self) -> None:
        if not self._jobs:
            return
        number, steps = self._jobs.popleft()
        try:
            result: Computed | Failed | None = next(steps)
        except RuntimeError as error:
            result = Failed(cause_of(error))
        if result:
            self._send([(number, result)])
        else:
            self._jobs.append((number, steps))

    def _steps(self, job: Score, tokens: int) -> Iterator[Computed | None]:
        values = []
        for text in job.texts:
            if job.query is None:
                values.append(self._pipeline.embed_documents([text])[0])
            else:
                values.append(self._pipeline.rerank(job.query, [text])[0][1])
            yield None
        yield Computed(tokens, values)
