"""The texts on which each export's tokenizer is compared with llama.cpp."""

from collections.abc import Sequence
from typing import TypeVar

from gguf2ir.llama.process import LlamaProcess
from gguf2ir.llama.vocabulary import spell
from gguf2ir.tokenizer.vocabulary import BYTE_TOKENS, SPACE_MARK, Attribute, Kind, Vocabulary

Item = TypeVar("Item")

EVERYDAY_TEXT = "The quick brown fox, aged 12, didn't jump over the lazy dog.\nWhy not?"
_FIXED_TEXTS = (
    EVERYDAY_TEXT,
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


def hard_texts(vocabulary: Vocabulary, llama: LlamaProcess) -> list[str]:
    """The fixed texts, with the everyday one first, and some made of this vocabulary's own tokens."""
    texts = list(_FIXED_TEXTS)
    for token in _spread([token.text for token in vocabulary.special_tokens], _SAMPLED_SPECIAL_TOKENS):
        texts.append(f"{token}a {token} b{token}{token}\n c  {token}")
    words = llama.call(spell, [[token] for token in _spread(vocabulary.having(Attribute.NORMAL), _SAMPLED_TOKENS)])
    texts += [separator.join(words).decode(errors="ignore") for separator in (b"", b"\n")]
    return spellable(texts, vocabulary)


def spellable(texts: Sequence[str], vocabulary: Vocabulary) -> list[str]:
    """The texts without what makes llama.cpp abort."""
    if vocabulary.model_name == "gpt2" and vocabulary.setting("pre") == "whitespace":  # A space among others.
        return [" ".join(text.split()) for text in texts]
    if vocabulary.kind is not Kind.SENTENCEPIECE or vocabulary.ids.keys() >= set(BYTE_TOKENS):
        return list(texts)

    def known(character: str) -> bool:
        """Whether it has a token, or each of its bytes has."""
        character = character.replace(" ", SPACE_MARK)
        return character in vocabulary.ids or all(BYTE_TOKENS[byte] in vocabulary.ids for byte in character.encode())

    return ["".join(filter(known, text)) for text in texts] if known(" ") else [""] * len(texts)


def _spread(values: list[Item], count: int) -> list[Item]:
    return values if len(values) <= count else [values[i * (len(values) - 1) // (count - 1)] for i in range(count)]
