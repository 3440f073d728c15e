"""Compare the written tokenizer with llama.cpp, through the libraries that will load it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import openvino_genai
import tokenizers

from gguf2ir.llama.process import LlamaProcess
from gguf2ir.llama.vocabulary import spell, tokenize
from gguf2ir.tokenizer.framing import Framing
from gguf2ir.tokenizer.vocabulary import BYTE_TOKENS, SPACE_MARK, Attribute, Kind, Vocabulary

HARD_TEXTS = (
    "",
    " ",
    "Hello",
    " Hello,  world!   How are    you?     ",
    "She's sure they'RE right; I'd've said we'LL go. DON'T say 'tis o'clock, l'été’s.",
    "camelCaseWord HTTPServer snake_case ÉcoleNormale ǅungla STRASSE Straße İstanbul ΟΔΟΣ οδός",
    "1 12 123 1234 12345 1234567 3.14159 1,000,000 -42 x86_64 2024-02-29 ٣٤٥٦ ²³ ½ Ⅻ ７７７７",
    "\n",
    "a\n\nb\r\n\r\nc \n d\t\te \t\n \n\n\n" + " " * 37 + "f" + "\n" * 19,
    'def f(x):\n    if x != 0 and x <= 10:  # why?\n        return {"a": [1, 2]}/\n\n\treturn `$PATH` | ~x ^ y\n',
    "https://example.org/a/b?c=d&e=%20#f <b>bold</b> ... !!!!!!! ---===--- (a) [b] <0x41> ▁ ##ing",
    "Привет, мир! Γειά σου. שלום עולם مرحبا، بالعالم۔ नमस्ते दुनिया। สวัสดีชาวโลก Xin chào thế giới",
    "你好，世界！今天是2024年。こんにちは、カタカナとABC。안녕하세요 세계 𠮷野家　ｆｕｌｌ ｶﾀｶﾅ",
    "🙂 👍🏽 👩‍👩‍👧 🇯🇵🇧🇷 ❤️x 🦙.cpp © € → ∑",
    "e\u0301 cafe\u0301s \u0301a Z\u0351\u036b\u0343 ﬁ Å \u212b",
    "no\u00a0break\u2003em\u3000wide\u2028line\x85next\u200bzero\u200c\u180e\ufeff\u00ad",
    "!\x04!\x00a\x1b[0m\x7f\x0b\x0c\ufffd\ue000",
    "a" * 130 + " " + "ab" * 40 + " " + "0" * 41,
)
_SAMPLED_SPECIAL_TOKENS = 24
_SAMPLED_TOKENS = 200


@dataclass(frozen=True)
class Comparison:
    """Each difference is a sentence that gives the text."""

    texts: int
    encoding: list[str]
    decoding: list[str]
    tokenizer_json: list[str]


def compare(folder: Path, llama: LlamaProcess, vocabulary: Vocabulary, framing: Framing, strips: bool) -> Comparison:
    """`strips` says whether decoding drops a space at the start."""
    genai = openvino_genai.Tokenizer(folder)
    texts = hard_texts(vocabulary, llama)
    expected = llama.call(tokenize, texts)
    encoding = list(_differences(texts, expected, unpadded(genai.encode(texts, add_special_tokens=False))))
    framed = [[*framing.before, *row, *framing.after] for row in expected]
    encoding += _differences(texts, framed, unpadded(genai.encode(texts)))

    decoding = []
    for keep_control in (False, True):
        shown = [text.decode(errors="replace") for text in llama.call(spell, expected, keep_control)]
        decoded = [genai.decode(row, skip_special_tokens=not keep_control) if row else "" for row in expected]
        decoding += _differences(texts, [text.removeprefix(" " * strips) for text in shown], decoded)

    in_json = []
    if (path := folder / "tokenizer.json").exists():
        encoder = tokenizers.Tokenizer.from_file(str(path))
        in_json = list(_differences(texts, framed, [encoder.encode(text).ids for text in texts]))
    return Comparison(len(texts), encoding, decoding, in_json)


def unpadded(batch: Any) -> list[list[int]]:
    return [ids[mask == 1].tolist() for ids, mask in zip(batch.input_ids.data, batch.attention_mask.data, strict=True)]


def hard_texts(vocabulary: Vocabulary, llama: LlamaProcess) -> list[str]:
    """The built-in texts, and some made of this vocabulary's own tokens."""
    texts = list(HARD_TEXTS)
    special = [token.text for token in vocabulary.special_tokens]
    for token in _spread(special, _SAMPLED_SPECIAL_TOKENS):
        texts.append(f"{token}a {token} b{token}{token}\n c  {token}")
    words = llama.call(spell, [[token] for token in _spread(vocabulary.having(Attribute.NORMAL), _SAMPLED_TOKENS)])
    texts += [separator.join(words).decode(errors="ignore") for separator in (b"", b"\n")]
    if vocabulary.kind is Kind.SENTENCEPIECE and not vocabulary.ids.keys() >= set(BYTE_TOKENS):
        texts = _spellable(texts, vocabulary)
    return texts


def _spellable(texts: list[str], vocabulary: Vocabulary) -> list[str]:
    """llama.cpp aborts on a character that has no token when the vocabulary lacks one of its bytes."""

    def known(character: str) -> bool:
        character = character.replace(" ", SPACE_MARK)
        return character in vocabulary.ids or all(BYTE_TOKENS[byte] in vocabulary.ids for byte in character.encode())

    return ["".join(filter(known, text)) for text in texts] if known(" ") else [""]


def _spread(values: list[Any], count: int) -> list[Any]:
    return values if len(values) <= count else [values[i * (len(values) - 1) // (count - 1)] for i in range(count)]


def _differences(texts: list[str], expected: Sequence[Sequence[Any]], found: Sequence[Sequence[Any]]) -> Iterator[str]:
    for text, right, ours in zip(texts, expected, found, strict=True):
        if right != ours:
            at = next(
                (i for i, (a, b) in enumerate(zip(right, ours, strict=False)) if a != b), min(len(right), len(ours))
            )
            yield f"for {text[:40]!r} it gives {ours[at : at + 6]!r} at place {at}, not {right[at : at + 6]!r}"
