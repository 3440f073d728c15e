"""The steps that turn text into a vocabulary's tokens. The IR and tokenizer.json are both built from them."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import compress, repeat
from typing import Any

import numpy as np

from gguf2ir.errors import UnsupportedModelError
from gguf2ir.tokenizer.patterns import SPACE, characters, code_points
from gguf2ir.tokenizer.pretokenizers import ANY_WORD, PRE_TOKENIZERS, Preparation
from gguf2ir.tokenizer.vocabulary import BYTE_ALPHABET, BYTE_TOKENS, KINDS, SPACE_MARK, Kind, Spelling, Vocabulary


@dataclass(frozen=True)
class Replace:
    pattern: str
    text: str


@dataclass(frozen=True)
class Prepend:
    """Leaves an empty text empty."""

    text: str


@dataclass(frozen=True)
class Fold:
    """Character by character. Stripping accents keeps only the first part of a decomposition."""

    lowercase: bool
    strip_accents: bool = False


@dataclass(frozen=True)
class Compose:
    """Unicode's NFC."""


@dataclass(frozen=True)
class CharacterMap:
    """SentencePiece's precompiled normalization rules."""

    data: bytes


@dataclass(frozen=True)
class Split:
    pattern: str
    keep_matches: bool = True


Normalizer = Replace | Prepend | Fold | Compose | CharacterMap


@dataclass
class Recipe:
    """Special tokens are cut out first. The text between them is normalized, split, and given to the model."""

    kind: Kind
    normalizers: list[Normalizer] = field(default_factory=list)
    splits: list[Split] = field(default_factory=list)
    pre_tokenizer: str | None = None
    spelling: Spelling = Spelling.MARKED_SPACES
    marks_start: bool = False  # A space goes before the whole input, unless it starts with one or a special token.
    strips_first_space: bool = False  # When tokenizer.json decodes.
    merges: np.ndarray = field(default_factory=lambda: np.empty((0, 3), np.int64))  # See `_stored_merges`.
    whole_words: list[int] = field(default_factory=list)
    has_unknown_token: bool = False

    @property
    def byte_level(self) -> bool:
        return self.spelling is Spelling.BYTES


_MARK_SPACES = Replace(" ", SPACE_MARK)
_IDEOGRAPHS = code_points("3400-4DBF 4E00-9FFF F900-FAFF 20000-2A6DF 2A700-2B81F 2B920-2CEAF 2F800-2FA1F")
_PREPARATIONS: dict[Preparation, list[Normalizer]] = {
    Preparation.NONE: [],
    Preparation.MARK_EACH_LINE: [Prepend("▁"), Replace(r"\A▁(?=[▁\n])", ""), Replace(r"\n(?=[^▁\n])", "\n▁")],
    Preparation.DROP_JOINER_AFTER_BRACKET: [Replace(r"(?<=[\[<])\x{200C}", "")],
    Preparation.LOWER_AND_SQUEEZE: [Replace(f"[{SPACE}]+", " "), Replace("İ", "i\u0307"), Fold(lowercase=True)],
}
ADVICE = "pass the model's Hugging Face tokenizer with --tokenizer DIR_OR_REPO"


def require_supported(metadata: Mapping[str, Any]) -> None:
    """Refuse a GGUF whose tokenizer has no recipe."""
    model_name = metadata.get("tokenizer.ggml.model", "none")
    if model_name in ("none", "no_vocab"):
        raise UnsupportedModelError(f"This GGUF has no vocabulary; {ADVICE}.")
    if model_name not in KINDS:
        raise UnsupportedModelError(f"gguf2ir does not support the tokenizer model {model_name!r}; {ADVICE}.")
    if KINDS[model_name] is Kind.BPE and (name := _pre_tokenizer_name(metadata)) not in PRE_TOKENIZERS:
        raise UnsupportedModelError(f"gguf2ir does not know the pre-tokenizer {name!r}; {ADVICE}.")


def recipe_for(vocabulary: Vocabulary) -> Recipe:
    require_supported(vocabulary.metadata)
    makers = {Kind.BPE: _bpe, Kind.SENTENCEPIECE: _sentencepiece, Kind.WORDPIECE: _wordpiece, Kind.UNIGRAM: _unigram}
    makers[Kind.LONGEST_MATCH] = _longest_match
    return makers[KINDS[vocabulary.model_name]](vocabulary)


def _pre_tokenizer_name(metadata: Mapping[str, Any]) -> str:
    return "gemma4" if metadata["tokenizer.ggml.model"] == "gemma4" else metadata.get("tokenizer.ggml.pre") or "default"


def _sentencepiece(vocabulary: Vocabulary) -> Recipe:
    prefix = bool(vocabulary.setting("add_space_prefix", True))
    normalizers: list[Normalizer] = [Prepend(SPACE_MARK), _MARK_SPACES] if prefix else [_MARK_SPACES]
    return Recipe(Kind.SENTENCEPIECE, normalizers, strips_first_space=prefix)


def _wordpiece(vocabulary: Vocabulary) -> Recipe:
    lowercase = bool(vocabulary.setting("normalizer.lowercase", True))
    fold = Fold(lowercase, bool(vocabulary.setting("normalizer.strip_accents", lowercase)))
    drop_controls = Replace(rf"(?![{SPACE}])[\p{{Cc}}\p{{Cf}}\p{{Co}}\x{{FFFD}}]", "")
    return Recipe(
        Kind.WORDPIECE,
        [drop_controls, fold] if fold.lowercase or fold.strip_accents else [drop_controls],
        [Split(f"[{SPACE}]+", keep_matches=False), Split(rf"[\p{{P}}$+<=>^`|~{_IDEOGRAPHS}]")],
        strips_first_space=bool(vocabulary.setting("add_space_prefix", False)),
    )


def _unigram(vocabulary: Vocabulary) -> Recipe:
    prefix = bool(vocabulary.setting("add_space_prefix", False))
    normalizers: list[Normalizer] = [Compose()] if vocabulary.setting("normalizer.nfc", False) else []
    if (rules := vocabulary.setting("precompiled_charsmap")) is not None:
        normalizers.append(CharacterMap(np.asarray(rules).tobytes()))
    if vocabulary.setting("remove_extra_whitespaces", False):
        normalizers += [Prepend(" "), Replace(" +", " "), Replace(r" \z", "")]
    elif prefix:  # Text that is all spaces gets none added.
        normalizers += [Prepend(" "), Replace(r"\A (?= *\z)", "")]
    # The IR adds up scores in f32, which is exact only for a short stretch. So cut where no token can span the cut.
    spans_words = re.search(f"[^\0{SPACE_MARK}]{SPACE_MARK}", "\0".join(vocabulary.tokens))
    splits = [] if spans_words or SPACE_MARK not in vocabulary.ids else [Split(f"{SPACE_MARK}+[^{SPACE_MARK}]*")]
    return Recipe(Kind.UNIGRAM, [*normalizers, _MARK_SPACES], splits, strips_first_space=prefix)


def _longest_match(vocabulary: Vocabulary) -> Recipe:
    if not vocabulary.ids.keys() >= set(BYTE_ALPHABET):
        raise UnsupportedModelError(f"This vocabulary has no token for some bytes; {ADVICE}.")
    # `tokenizers` tries every length from the longest down, so the text is cut after words, if no token spans that.
    spans_words = re.search(f"[A-Za-z][{BYTE_ALPHABET[10]}{BYTE_ALPHABET[32]}]", "\0".join(vocabulary.tokens))
    splits = [] if spans_words else [Split(r"[\s\S]*?[A-Za-z](?=[\n ])")]
    return Recipe(Kind.LONGEST_MATCH, splits=splits, spelling=Spelling.BYTES)


def _bpe(vocabulary: Vocabulary) -> Recipe:
    name = _pre_tokenizer_name(vocabulary.metadata)
    pre = PRE_TOKENIZERS[name]
    marks_start = vocabulary.setting("metaspace.prepend_scheme") == "first"
    recipe = Recipe(
        Kind.BPE,
        normalizers=[_MARK_SPACES] if pre.spelling is Spelling.MARKED_SPACES else [],
        splits=[Split(pattern) for pattern in pre.patterns],
        pre_tokenizer=name,
        spelling=pre.spelling,
        marks_start=marks_start,
        strips_first_space=marks_start or bool(vocabulary.setting("add_space_prefix", False)),
        merges=_stored_merges(vocabulary),
        has_unknown_token=pre.has_unknown_token,
    )
    recipe.normalizers += _PREPARATIONS[pre.preparation]
    if vocabulary.model_name == "whitespace":
        recipe.splits.insert(0, Split(f"[{SPACE}]+", keep_matches=False))
        if vocabulary.setting("normalizer.lowercase", name != "whitespace"):
            recipe.normalizers.append(Fold(lowercase=True))
    if lacking := _characters_without_token(vocabulary, recipe):
        # llama.cpp drops them after merging and the other libraries before, which would let their neighbours merge.
        recipe.splits.append(Split(f"[{lacking}]"))
    ids = range(len(vocabulary.tokens))
    if pre.whole_words == ANY_WORD:
        recipe.whole_words = list(ids)
    elif pre.whole_words:
        recipe.whole_words = list(compress(ids, map(re.compile(pre.whole_words).fullmatch, vocabulary.tokens)))
    return recipe


def _characters_without_token(vocabulary: Vocabulary, recipe: Recipe) -> str:
    """For use between brackets."""
    if not recipe.byte_level:
        if recipe.has_unknown_token or vocabulary.ids.keys() >= set(BYTE_TOKENS):
            return ""
        return "^" + characters(vocabulary.tokens[token] for token in np.flatnonzero(vocabulary.lengths == 1))
    # The characters that each byte can start.
    starts = {byte: (byte, byte) for byte in range(0x80)}
    starts |= {0xC0 + n: (n << 6, (n << 6) + 0x3F) for n in range(2, 32)}
    starts |= {0xE0 + n: (max(n << 12, 0x800), 0xD7FF if n == 13 else (n << 12) + 0xFFF) for n in range(16)}
    starts |= {0xF0 + n: (max(n << 18, 0x10000), min((n << 18) + 0x3FFFF, 0x10FFFF)) for n in range(5)}
    lacking = (span for byte, span in starts.items() if BYTE_ALPHABET[byte] not in vocabulary.ids)
    return code_points(" ".join(f"{first:X}-{last:X}" for first, last in lacking))


def unigram_scores(vocabulary: Vocabulary) -> np.ndarray:
    """Rounded so that their sums are exact, as in llama.cpp: two orders of the same tokens then tie."""
    return np.round(vocabulary.scores * 2**14) / 2**14


def wordpiece_spelling(vocabulary: Vocabulary) -> list[str]:
    """GGUF marks the start of a word. The IR and tokenizer.json mark its continuation instead."""
    tokens = [token[1:] if token[0] == SPACE_MARK and token[1:] else f"##{token}" for token in vocabulary.tokens]
    for special in vocabulary.special_tokens:
        tokens[special.id] = special.text
    return tokens


def _stored_merges(vocabulary: Vocabulary) -> np.ndarray:
    """Rows of ids in order of priority: the left part, the right part, and the token that they make.

    Merges that can never apply are dropped: neither openvino-tokenizers nor `tokenizers` would load them.
    """
    lines = vocabulary.setting("merges", [])
    text = "\0".join(lines)
    parts, made = text.replace(" ", "\0").split("\0"), text.replace(" ", "").split("\0")
    if len(parts) != 2 * len(lines) or not all(parts):  # A part may hold a space.
        pairs = [(line[:at], line[at + 1 :]) for line in lines if (at := line.find(" ", 1)) > 0]
        parts, made = [part for pair in pairs for part in pair], [left + right for left, right in pairs]
    merges = np.column_stack((_ids(vocabulary, parts).reshape(-1, 2), _ids(vocabulary, made)))
    merges = merges[(merges >= 0).all(axis=1)]
    _, first_uses = np.unique(merges[:, 0] * len(vocabulary.tokens) + merges[:, 1], return_index=True)
    merges = merges[np.sort(first_uses)]
    while not (usable := reachable_tokens(vocabulary, merges)[merges].all(axis=1)).all():
        merges = merges[usable]
    return merges


def reachable_tokens(vocabulary: Vocabulary, merges: np.ndarray) -> np.ndarray:
    """For each token, whether it is one character or a merge makes it."""
    reachable = vocabulary.lengths == 1
    reachable[merges[:, 2]] = True
    return reachable


def merges_from_scores(vocabulary: Vocabulary) -> np.ndarray:
    """Every way to make a SentencePiece token from two others, best score first.

    Between equal scores llama.cpp takes the leftmost pair, so a run of spaces grows from its start. Putting longer
    tokens and longer left parts first has the same effect.
    """
    tokens, ids = vocabulary.tokens, vocabulary.ids
    ranked = np.lexsort((-vocabulary.lengths, -vocabulary.scores)).tolist()
    merges = [
        (left, right, made)
        for made, token in zip(ranked, map(tokens.__getitem__, ranked), strict=True)
        for at in range(len(token) - 1, 0, -1)
        if (left := ids.get(token[:at])) is not None and (right := ids.get(token[at:])) is not None
    ]
    return np.array(merges, np.int64).reshape(-1, 3)


def _ids(vocabulary: Vocabulary, texts: Iterable[str]) -> np.ndarray:
    return np.fromiter(map(vocabulary.ids.get, texts, repeat(-1)), np.int64)
