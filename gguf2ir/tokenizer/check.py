"""Compare a written tokenizer with llama.cpp's, through the libraries that will load it."""

import re
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from os.path import commonprefix
from pathlib import Path
from typing import Any
from unicodedata import ucd_3_2_0

from tokenizers import Tokenizer

from gguf2ir import late
from gguf2ir.errors import OptionError, UnsupportedModelError
from gguf2ir.llama.process import LlamaProcess
from gguf2ir.llama.vocabulary import spell, token_roles, tokenize
from gguf2ir.progress import Reporter
from gguf2ir.source import GgufModel
from gguf2ir.tokenizer.chat.conversations import PREPARED_SINCE
from gguf2ir.tokenizer.chat.templates import check_written_template
from gguf2ir.tokenizer.huggingface import JSON_NAME
from gguf2ir.tokenizer.recipe import ADVICE
from gguf2ir.tokenizer.vocabulary import (
    BYTE_TOKENS,
    GENERATION,
    SPACE_MARK,
    Attribute,
    Framing,
    Kind,
    Vocabulary,
    framing_for,
)

_FIXED_TEXTS = (
    "The quick brown fox, aged 12, didn't jump over the lazy dog.\nWhy not?",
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
Encode = Callable[[list[str]], list[list[int]]]
Differences = dict[str, str]  # For each text, a description of its first difference.


class TokenizerCheck:
    def __init__(
        self, folder: Path, llama: LlamaProcess, vocabulary: Vocabulary, framing: Framing, preserved: Sequence[int]
    ) -> None:
        self._folder, self._llama, self._vocabulary, self._framing = folder, llama, vocabulary, framing
        self._preserved = preserved
        self._genai = late.genai.Tokenizer(folder, add_second_input=framing.takes_pairs)

    def review(self, texts: list[str], supplied: Encode | None, reporter: Reporter) -> int:
        """Refuse wrong ids or text. Returns on how many texts a `supplied` tokenizer, or tokenizer.json, differs."""
        encoding = self.encoding(texts)
        if supplied:  # Where it differs from llama.cpp, it is the user's choice, but its conversion must be faithful.
            differing = list(encoding)
            found = unpadded(self._genai.encode(differing, add_special_tokens=False)) if differing else []
            if wrong := _differences(differing, supplied(differing), found):
                raise OptionError(
                    f"openvino-tokenizers converts this tokenizer wrongly: {_first(wrong)}",
                    "give another, or leave --tokenizer out",
                )
        elif encoding:
            raise UnsupportedModelError(f"The tokenizer differs from llama.cpp's: {_first(encoding)}; {ADVICE}.")
        if decoding := self.decoding(texts):
            raise UnsupportedModelError(f"The detokenizer differs from llama.cpp's: {_first(decoding)}; {ADVICE}.")
        subject = "The supplied tokenizer"
        # For BPE, tokenizer.json has the very same patterns and merges, and loading it would double the check's time.
        if self._vocabulary.kind is not Kind.BPE and not supplied:
            subject, encoding = f"{JSON_NAME}, which GenAI does not use,", self._json_encoding(texts)
        if encoding:
            share = f"{len(encoding)} of {len(texts)}"
            reporter.notice(
                f"{subject} differs from llama.cpp on {share} hard texts: {_first(encoding)}.", code="differs"
            )
        return len(encoding)

    def require_single_tokens(self, texts: Sequence[str]) -> None:
        for text in texts:
            if self._genai.encode(text, add_special_tokens=False).input_ids.size != 1:
                raise UnsupportedModelError(
                    f"VLMPipeline needs {text} to be one token, and this tokenizer splits it; "
                    "give --tokenizer one that has it, or export without --mmproj."
                )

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
        """With control tokens kept and dropped."""
        differences: Differences = {}
        if self._vocabulary.setting("pre") == "whitespace":  # llama.cpp decodes this kind as if it were byte-level.
            return differences
        rows = self._llama.call(tokenize, texts)
        for keep_control in (True, False):
            shown = [
                text.decode(errors="replace") for text in self._llama.call(spell, rows, keep_control, self._preserved)
            ]
            found = [self._genai.decode(row, skip_special_tokens=not keep_control) if row else "" for row in rows]
            differences |= _differences(texts, shown, found)
        return differences

    def _json_encoding(self, texts: list[str]) -> Differences:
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


def _first(differences: Differences) -> str:
    return next(iter(differences.values()))


def _differences(texts: list[str], expected: Sequence[Any], found: Sequence[Any]) -> Differences:
    differences = {}
    for text, right, ours in zip(texts, expected, found, strict=True):
        if right != ours:
            at = len(commonprefix([right, ours]))  # noqa: RUF071 (these are not paths)
            span = slice(at, at + 6)
            differences[text] = f"for {text[:40]!r} it has {ours[span]!r} at index {at}, not {right[span]!r}"
    return differences


@dataclass(frozen=True)
class TokenizerComparison:
    texts: int
    wrong: list[str]  # Differences in the ids of ordinary text.
    rare: list[str]  # Those on hard texts, and in decoding.
    conversations: int
    chat: dict[str, str]  # By feature, how GenAI's prompt differs from Jinja2's.
    unprepared: tuple[str, ...] = ()  # Features that differ as the export's release did not yet prepare messages.


def compare_tokenizer(
    model: GgufModel, folder: Path, llama: LlamaProcess, *, task: str, record: Mapping[str, Any], texts: Sequence[str]
) -> TokenizerComparison:
    """Repeat an export's checks on its folder. `texts` are ordinary texts to try besides the built-in ones."""

    vocabulary = Vocabulary(model.metadata, llama.call(token_roles))
    if not vocabulary.tokens:
        return TokenizerComparison(0, [], [], 0, {})
    everyday, *hard = hard_texts(vocabulary, llama)
    ordinary = [everyday, *spellable(texts, vocabulary)]
    check = TokenizerCheck(
        folder, llama, vocabulary, framing_for(vocabulary, task, None), record.get("preserved_token_ids", ())
    )
    rare = [*check.encoding(hard).values(), *check.decoding(hard).values()]
    was_replaced, is_chat = bool(record.get("chat_template_replaced")), task == GENERATION
    outcome = check_written_template(folder, model, vocabulary.without_guessed_end(), was_replaced) if is_chat else None
    failures = outcome.failures if outcome else {}
    unprepared = tuple(name for name in failures if PREPARED_SINCE.get(name, 0) > record.get("template_version", 0))
    return TokenizerComparison(
        texts=len(ordinary) + len(hard),
        wrong=list(check.encoding(ordinary).values()),
        rare=rare,
        conversations=outcome.conversations if outcome else 0,
        chat={name: cause for name, cause in failures.items() if name not in unprepared},
        unprepared=unprepared,
    )


def hard_texts(vocabulary: Vocabulary, llama: LlamaProcess) -> list[str]:
    """The fixed texts, with the everyday one first, and some made of this vocabulary's own tokens."""
    texts = list(_FIXED_TEXTS)
    for token in _spread([token.text for token in vocabulary.special_tokens], _SAMPLED_SPECIAL_TOKENS):
        texts.append(f"{token}a {token} b{token}{token}\n c  {token}")
    words = llama.call(spell, [[token] for token in _spread(vocabulary.having(Attribute.NORMAL), _SAMPLED_TOKENS)])
    for separator in (b"", b"\n"):
        # Joined bytes may spell any character, and the libraries class the newest ones by their versions of Unicode.
        text = separator.join(words).decode(errors="ignore")
        texts.append("".join(character for character in text if ucd_3_2_0.category(character) != "Cn"))
    return spellable(texts, vocabulary)


def spellable(texts: Sequence[str], vocabulary: Vocabulary) -> list[str]:
    """The texts without the characters on which llama.cpp's tokenizer would abort, or which it would misread."""
    if vocabulary.kind is Kind.BPE:
        texts = as_splittable(texts)
    if vocabulary.model_name == "gpt2" and vocabulary.setting("pre") == "whitespace":  # A space among others.
        return [" ".join(text.split()) for text in texts]
    if vocabulary.kind is not Kind.SENTENCEPIECE or vocabulary.ids.keys() >= set(BYTE_TOKENS):
        return list(texts)

    def known(character: str) -> bool:
        """Whether it has a token, or each of its bytes has."""
        character = character.replace(" ", SPACE_MARK)
        return character in vocabulary.ids or all(BYTE_TOKENS[byte] in vocabulary.ids for byte in character.encode())

    return ["".join(filter(known, text)) for text in texts] if known(" ") else [""] * len(texts)


def as_splittable(texts: Sequence[str]) -> list[str]:
    """On Windows, llama.cpp matches some patterns against only the low 16 bits of each character."""
    return [re.sub("[^\0-\uffff]", "", text) if sys.platform == "win32" else text for text in texts]


def _spread(values: list[Any], count: int) -> list[Any]:
    return values if len(values) <= count else [values[i * (len(values) - 1) // (count - 1)] for i in range(count)]
