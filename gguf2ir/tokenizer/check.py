"""Compare a written tokenizer with llama.cpp, through the libraries that will load it."""

from collections.abc import Sequence
from os.path import commonprefix
from pathlib import Path
from typing import Any

import openvino_genai

from gguf2ir.errors import UnsupportedModelError
from gguf2ir.llama.process import LlamaProcess
from gguf2ir.llama.vocabulary import spell, tokenize
from gguf2ir.progress import Reporter
from gguf2ir.tokenizer.framing import Framing
from gguf2ir.tokenizer.huggingface import JSON_NAME
from gguf2ir.tokenizer.recipe import ADVICE
from gguf2ir.tokenizer.vocabulary import Kind, Vocabulary

Differences = dict[str, str]  # By text, where the result goes wrong.


class TokenizerCheck:
    def __init__(self, folder: Path, llama: LlamaProcess, vocabulary: Vocabulary, framing: Framing) -> None:
        self._folder, self._llama, self._vocabulary, self._framing = folder, llama, vocabulary, framing
        self._genai = openvino_genai.Tokenizer(folder, add_second_input=framing.takes_pairs)

    def review(self, texts: list[str], is_supplied: bool, reporter: Reporter) -> int:
        """Refuse wrong ids for the first text, and give a notice for any other difference. Counts such texts."""
        encoding = self.encoding(texts)
        if texts[0] in encoding and not is_supplied:
            raise UnsupportedModelError(f"The tokenizer differs from llama.cpp's: {encoding[texts[0]]}; {ADVICE}.")
        findings = {"The tokenizer": encoding, "The detokenizer": self.decoding(texts)}
        # For BPE, tokenizer.json has the very same patterns and merges, and loading it would double the check's time.
        if self._vocabulary.kind is not Kind.BPE and not is_supplied:
            findings[f"{JSON_NAME}, which GenAI does not use,"] = self._json_encoding(texts)
        for subject, differences in findings.items():
            if differences:
                share, example = f"{len(differences)} of {len(texts)}", next(iter(differences.values()))
                reporter.notice(f"{subject} differs from llama.cpp on {share} hard texts: {example}.")
        return len(set().union(*findings.values()))

    def encoding(self, texts: list[str]) -> Differences:
        """With special tokens on and off."""
        bare = self._llama.call(tokenize, texts, parse_control=self._framing.parses_control)
        if self._framing.takes_pairs:
            expected, found = self._pairs(texts, bare), self._genai.encode(texts[:1] * len(texts), texts)
        else:
            expected, found = self._llama.call(tokenize, texts, add_special=True), self._genai.encode(texts)
        differences = _differences(texts, expected, unpadded(found))
        return differences | _differences(texts, bare, unpadded(self._genai.encode(texts, add_special_tokens=False)))

    def decoding(self, texts: list[str]) -> Differences:
        """With control tokens kept and dropped. A space that encoding puts before a text may be dropped too."""
        differences: Differences = {}
        if self._vocabulary.setting("pre") == "whitespace":  # llama.cpp decodes this kind as if it were byte-level.
            return differences
        rows = self._llama.call(tokenize, texts)
        for keep_control in (True, False):
            shown = [text.decode(errors="replace") for text in self._llama.call(spell, rows, keep_control)]
            found = [self._genai.decode(row, skip_special_tokens=not keep_control) if row else "" for row in rows]
            restored = [right if right == f" {ours}" else ours for right, ours in zip(shown, found, strict=True)]
            differences |= _differences(texts, shown, restored)
        return differences

    def _json_encoding(self, texts: list[str]) -> Differences:
        from tokenizers import Tokenizer

        encoder = Tokenizer.from_file(str(self._folder / JSON_NAME))
        found = [encoder.encode(text, add_special_tokens=False).ids for text in texts]
        return _differences(texts, self._llama.call(tokenize, texts), found)

    def _pairs(self, texts: list[str], rows: list[list[int]]) -> list[list[int]]:
        """What llama.cpp's server makes of the first text as the query and each as a document."""
        framing = self._framing
        if framing.pair_template is None:
            return [[*framing.before, *rows[0], *framing.between, *row, *framing.after] for row in rows]
        values = ({"{query}": texts[0], "{document}": text} for text in texts)
        return self._llama.call(tokenize, ["".join(pair.get(x, x) for x in framing.pair_template) for pair in values])


def unpadded(batch: Any) -> list[list[int]]:
    return [ids[mask == 1].tolist() for ids, mask in zip(batch.input_ids.data, batch.attention_mask.data, strict=True)]


def _differences(texts: list[str], expected: Sequence[Any], found: Sequence[Any]) -> Differences:
    differences = {}
    for text, right, ours in zip(texts, expected, found, strict=True):
        if right != ours:
            at = len(commonprefix([right, ours]))  # noqa: RUF071 (these are not paths)
            span = slice(at, at + 6)
            differences[text] = f"for {text[:40]!r} it has {ours[span]!r} at place {at}, not {right[span]!r}"
    return differences
