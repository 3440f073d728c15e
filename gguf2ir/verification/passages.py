"""The inputs on which an export and llama.cpp are compared."""

from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np

from gguf2ir import late
from gguf2ir.errors import OptionError, OutputError, VerificationError
from gguf2ir.reference.images import Image
from gguf2ir.runtime.export import Export
from gguf2ir.vision.families import Contract

SINGLE_STEPS = 2  # how many of a passage's last tokens are fed one at a time
_SAMPLE = Path(__file__).with_name("sample.txt")
_CHARACTERS_PER_TOKEN = 12  # More than any tokenizer packs into one, on average.
_TEXTS_PER_BATCH, _WORDS_PER_TEXT, _WORDS_PER_QUERY = 8, (6, 9, 13, 18), 8
_LEAST_TOKENS, _LEAST_PASSAGES = 8, 4
_WORDS_AROUND_IMAGE = (4, 20)


@dataclass(frozen=True, eq=False)
class Passage:
    """One row of tokens to continue, of which the last `scored` are compared; or a batch of texts to embed or rank."""

    rows: tuple[np.ndarray, ...]
    scored: int = 0
    is_past_window: bool = False
    texts: tuple[str, ...] = ()  # of a batch
    query: str = ""  # that they are ranked for
    image: Image | None = None  # whose placeholders are among the tokens
    prompt: str = ""  # from which VLMPipeline makes those tokens

    @property
    def place(self) -> str:
        """For a message, what sets its outputs apart."""
        return " past the attention window" * self.is_past_window + " after an image" * bool(self.image)

    @property
    def size(self) -> int:
        return sum(map(len, self.rows))


def read_text(path: Path | None, tokens: int) -> str:
    """The start of the file, or of the built-in text."""
    try:
        with (path or _SAMPLE).open(encoding="utf-8-sig") as file:
            text = file.read(max(tokens, 1000) * _CHARACTERS_PER_TOKEN).strip()
    except OSError as error:
        raise OptionError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise OptionError(f"{path} is not UTF-8 text; save it as UTF-8.") from error
    if "\0" in text:
        raise OptionError(f"{path} is not UTF-8 text; save it as UTF-8.")
    if len(text) < _LEAST_TOKENS:
        raise OptionError(f"{path} holds too little text to compare the models on; give a sentence or more.")
    return text


class PassageBuilder:
    """Cuts a text into passages with the folder's own tokenizer, which adds the special tokens of the task."""

    def __init__(self, export: Export, text: str, vocabulary_size: int) -> None:
        self._export, self._text, self._vocabulary_size = export, text, vocabulary_size
        self._query = " ".join(text.split()[:_WORDS_PER_QUERY])[: _WORDS_PER_QUERY * _CHARACTERS_PER_TOKEN]
        try:
            self._tokenizer = late.genai.Tokenizer(export.folder, add_second_input=export.task == "rerank")
        except RuntimeError as error:
            raise OutputError(f"OpenVINO cannot read the tokenizer in {export.folder}; export again.") from error

    def ordinary(self, tokens: int, length: int) -> list[Passage]:
        """About `tokens` in all, if the text has that many, in passages of at most `length`.

        There are several even of a short text, since the verdict on a model with experts needs them.
        """
        if not self._export.generates:
            return self._batches(tokens)
        opening, body = self._opening_and_body()
        body, length = body[:tokens], min(length, self._export.context_length)
        count = max(-(-len(body) // max(length - len(opening), 1)), min(len(body) // _LEAST_TOKENS, _LEAST_PASSAGES))
        rows = [np.concatenate([opening, piece])[:length] for piece in np.array_split(body, count)]
        return [Passage((row,), len(row)) for row in rows]

    def past_window(self, length: int, scored: int, count: int) -> list[Passage]:
        return [replace(passage, is_past_window=True) for passage in self.of_length(length, count, scored)]

    def of_length(self, length: int, count: int, scored: int = 0, as_text: bool = False) -> list[Passage]:
        """`count` passages, each from another place in the text. A text that is too short is repeated."""
        words = self._text.split(" ")
        starts = (len(words) * number // count for number in range(count))
        texts = (" ".join(islice(cycle(words), start, start + length)) for start in starts)
        return [self._of_length(text, length, scored, as_text) for text in texts]

    def around_image(self, image: Image, contract: Contract, count: int) -> list[Passage]:
        """`count` passages with the image early in the text."""
        words, passages = cycle(self._text.split()), []
        for _ in range(count):
            before, after = (" ".join(islice(words, n))[: n * _CHARACTERS_PER_TOKEN] for n in _WORDS_AROUND_IMAGE)
            framed = contract.before + contract.placeholder * len(image.embeddings) + contract.after
            [row] = self._tokenizer.encode(before + framed + after).input_ids.data.copy()
            placeholder = self._tokenizer.encode(contract.placeholder, add_special_tokens=False).input_ids.data[0, -1]
            placed = replace(image, start=int((row == placeholder).argmax()))
            prompt = f"{before}<ov_genai_image_0>{after}"
            passages.append(Passage((row,), len(row) - placed.end, prompt=prompt, image=placed))
        return passages

    def paragraphs(self) -> list[str]:
        return [paragraph for paragraph in self._text.split("\n\n") if paragraph]

    def decode(self, rows: Iterable[np.ndarray]) -> list[str]:
        return [self._tokenizer.decode(row.tolist(), skip_special_tokens=False) for row in rows]

    def _of_length(self, text: str, length: int, scored: int, as_text: bool) -> Passage:
        text = text[: length * _CHARACTERS_PER_TOKEN]
        if self._export.generates and not as_text:
            return Passage((np.resize(self._encode([text])[0], length),), scored)
        end = bisect_left(range(len(text)), length, key=lambda end: self._batch([text[:end]]).size)
        end -= as_text and self._batch([text[:end]]).size > length  # One character may add several tokens.
        return self._batch([text[:end]])

    def _opening_and_body(self) -> tuple[np.ndarray, np.ndarray]:
        """Many models make nonsense of a passage that lacks their BOS token."""
        [framed], [body] = self._encode([self._text]), self._encode([self._text], add_special_tokens=False)
        if len(body) < 2:
            raise OptionError("The text has too few tokens to compare the models on; give a sentence or more.")
        return framed[: int(framed[0] != body[0])], body

    def _batches(self, tokens: int) -> list[Passage]:
        """Texts of unequal length, so that the batch has padding."""
        words, texts = self._text.split(), list[str]()
        while words:
            count = _WORDS_PER_TEXT[len(texts) % len(_WORDS_PER_TEXT)]
            texts.append(" ".join(words[:count])[: count * _CHARACTERS_PER_TOKEN])
            del words[:count]
        passages: list[Passage] = []
        for start in range(0, len(texts), _TEXTS_PER_BATCH):
            batch = texts[start : start + _TEXTS_PER_BATCH]
            if passages and (len(batch) < _TEXTS_PER_BATCH or sum(each.size for each in passages) >= tokens):
                break
            passages.append(self._batch(batch))
        return passages

    def _batch(self, texts: list[str]) -> Passage:
        return Passage(tuple(self._encode(texts)), texts=tuple(texts), query=self._query)

    def _encode(self, texts: list[str], **options: Any) -> list[np.ndarray]:
        inputs = ([self._query], texts) if self._export.task == "rerank" else (texts,)
        batch = self._tokenizer.encode(*inputs, **options)
        rows = [ids[mask == 1] for ids, mask in zip(batch.input_ids.data, batch.attention_mask.data, strict=True)]
        if any(row.max(initial=0) >= self._vocabulary_size for row in rows):
            raise VerificationError(
                f"The tokenizer in {self._export.folder} has tokens that this model lacks; it is another model's."
            )
        return rows
