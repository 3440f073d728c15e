"""Compare the written tokenizer with llama.cpp, through the libraries that will load it."""

from collections.abc import Sequence
from dataclasses import dataclass
from os.path import commonprefix
from pathlib import Path
from typing import Any

import openvino_genai

from gguf2ir.errors import UnsupportedModelError
from gguf2ir.llama.process import LlamaProcess
from gguf2ir.llama.vocabulary import spell, tokenize
from gguf2ir.progress import Reporter
from gguf2ir.tokenizer.framing import Framing
from gguf2ir.tokenizer.hard_texts import hard_texts
from gguf2ir.tokenizer.huggingface import JSON_NAME
from gguf2ir.tokenizer.recipe import ADVICE, Recipe
from gguf2ir.tokenizer.vocabulary import Kind, Vocabulary

Differences = dict[str, str]  # By text, where the result goes wrong.


@dataclass(frozen=True)
class Check:
    texts: int
    differing: int


def check_tokenizer(
    folder: Path,
    llama: LlamaProcess,
    vocabulary: Vocabulary,
    recipe: Recipe | None,
    framing: Framing,
    reporter: Reporter,
) -> Check:
    """Give a notice for any difference, and refuse wrong ids for everyday text. A supplied tokenizer has no recipe."""
    texts = hard_texts(vocabulary, llama)
    genai = openvino_genai.Tokenizer(folder, add_second_input=framing.takes_pairs)
    bare = llama.call(tokenize, texts, parse_control=framing.parses_control)
    encoding = _differences(texts, bare, unpadded(genai.encode(texts, add_special_tokens=False)))
    if framing.takes_pairs:
        encoding |= _differences(texts, _pairs(texts, llama, framing), unpadded(genai.encode(texts[:1], texts)))
    else:
        encoding |= _differences(texts, llama.call(tokenize, texts, True), unpadded(genai.encode(texts)))
    if recipe and texts[0] in encoding:
        raise UnsupportedModelError(f"The tokenizer differs from llama.cpp's: {encoding[texts[0]]}; {ADVICE}.")

    findings = {"The tokenizer": encoding, "The detokenizer": _decoding(texts, bare, genai, llama, recipe)}
    # For BPE, tokenizer.json has the very same patterns and merges, and loading it would double the check's time.
    if recipe and recipe.kind is not Kind.BPE:
        findings[f"{JSON_NAME}, which GenAI does not use,"] = _json_encoding(texts, folder, llama)
    for subject, differences in findings.items():
        if differences:
            example = next(iter(differences.values()))
            reporter.notice(
                f"{subject} differs from llama.cpp on {len(differences)} of {len(texts)} hard texts: {example}."
            )
    return Check(len(texts), len(set().union(*findings.values())))


def unpadded(batch: Any) -> list[list[int]]:
    return [ids[mask == 1].tolist() for ids, mask in zip(batch.input_ids.data, batch.attention_mask.data, strict=True)]


def _pairs(texts: list[str], llama: LlamaProcess, framing: Framing) -> list[list[int]]:
    """What llama.cpp's server makes of the first text as the query and each as a document."""
    if framing.pair_template is not None:
        values = ({"{query}": texts[0], "{document}": text} for text in texts)
        return llama.call(tokenize, ["".join(pair.get(x, x) for x in framing.pair_template) for pair in values])
    rows = llama.call(tokenize, texts, parse_control=False)
    return [[*framing.before, *rows[0], *framing.between, *row, *framing.after_pair] for row in rows]


def _decoding(
    texts: list[str], rows: list[list[int]], genai: Any, llama: LlamaProcess, recipe: Recipe | None
) -> Differences:
    differences: Differences = {}
    for keep_control in (True, False):
        shown = [text.decode(errors="replace") for text in llama.call(spell, rows, keep_control)]
        decoded = [genai.decode(row, skip_special_tokens=not keep_control) if row else "" for row in rows]
        if recipe is None:  # Whether it drops a space at the start is its own affair.
            shown, decoded = ([text.lstrip(" ") for text in side] for side in (shown, decoded))
        elif recipe.strips_first_space:
            shown = [text.removeprefix(" ") for text in shown]
        differences |= _differences(texts, shown, decoded)
    return differences


def _json_encoding(texts: list[str], folder: Path, llama: LlamaProcess) -> Differences:
    from tokenizers import Tokenizer

    encoder = Tokenizer.from_file(str(folder / JSON_NAME))
    found = [encoder.encode(text, add_special_tokens=False).ids for text in texts]
    return _differences(texts, llama.call(tokenize, texts), found)


def _differences(texts: list[str], expected: Sequence[Any], found: Sequence[Any]) -> Differences:
    differences = {}
    for text, right, ours in zip(texts, expected, found, strict=True):
        if right != ours:
            at = len(commonprefix([right, ours]))  # noqa: RUF071 (these are not paths)
            differences[text] = (
                f"for {text[:40]!r} it has {ours[at : at + 6]!r} at place {at}, not {right[at : at + 6]!r}"
            )
    return differences
