"""The tokens on which an export is tried."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from gguf2ir.errors import OptionError, VerificationError
from gguf2ir.verification.export import Export

_SAMPLE = Path(__file__).with_name("sample.txt")
_CHARACTERS_PER_TOKEN = 12  # More than any tokenizer packs into one, on average.
_TEXTS_PER_BATCH, _WORDS_PER_TEXT = 8, (6, 9, 13, 18)
_LEAST_TOKENS, _LEAST_PASSAGES = 8, 4


@dataclass(frozen=True, eq=False)
class Passage:
    """One row of tokens to continue, of which the last `scored` are compared; or a batch of texts to embed or rank."""

    rows: tuple[np.ndarray, ...]
    scored: int = 0
    is_past_window: bool = False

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


class Passages:
    """Cuts a text up with the folder's own tokenizer, which frames each piece as the task needs."""

    def __init__(self, export: Export, text: str, vocabulary_size: int) -> None:
        import openvino_genai

        self._export, self._text, self._vocabulary_size = export, text, vocabulary_size
        self._tokenizer = openvino_genai.Tokenizer(export.folder, add_second_input=export.task == "rerank")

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
        """`count` passages of this length. A text that is too short is repeated."""
        starts = [len(self._text) * number // count for number in range(count)]
        texts = [self._text[start:] + f"\n\n{self._text}" * (length * 4 // len(self._text) + 1) for start in starts]
        rows = (self._encode([text[: length * _CHARACTERS_PER_TOKEN]])[0] for text in texts)
        # The last token stays, as it may be the one that is pooled.
        return [Passage((np.append(np.resize(row[:-1], length - 1), row[-1]),), scored, True) for row in rows]

    def spell(self, tokens: np.ndarray) -> list[str]:
        return self._tokenizer.decode(tokens[:, None].tolist(), skip_special_tokens=False)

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
            passages.append(Passage(tuple(self._encode(batch))))
        return passages

    def _encode(self, texts: list[str], **options: Any) -> list[np.ndarray]:
        inputs = ([" ".join(texts[0].split()[:8])], texts) if self._export.task == "rerank" else (texts,)
        batch = self._tokenizer.encode(*inputs, **options)
        rows = [ids[mask == 1] for ids, mask in zip(batch.input_ids.data, batch.attention_mask.data, strict=True)]
        if any(row.max(initial=0) >= self._vocabulary_size for row in rows):
            raise VerificationError(
                f"The tokenizer in {self._export.folder} has tokens that this model lacks; it is another model's."
            )
        return rows
