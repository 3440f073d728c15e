"""The part of the tokenizer's graph that turns texts into rows of token ids, following a recipe."""

import struct
from collections import defaultdict
from dataclasses import dataclass, replace

import numpy as np
import openvino as ov
import openvino.opset15 as op

from gguf2ir.tokenizer.ir.ops import (
    Rows,
    Strings,
    blob,
    but_last,
    byte_strings,
    counting,
    extension,
    folding_rules,
    integers,
    joined,
    length,
    packed,
    replaced,
    strings,
    take,
)
from gguf2ir.tokenizer.patterns import longest_of
from gguf2ir.tokenizer.recipe import (
    CharacterMap,
    Compose,
    Fold,
    Normalizer,
    Prepend,
    Recipe,
    Replace,
    Split,
    reachable_tokens,
    unigram_scores,
    wordpiece_spelling,
)
from gguf2ir.tokenizer.vocabulary import BYTE_TOKENS, SPACE_MARK, Attribute, Kind, SpecialToken, Vocabulary

_BPE_OPTIONS = {"unk_token": "(there is no unknown token)", "cache_capacity": 20_000}
_WORDPIECE_OPTIONS = {"suffix_indicator": "##", "max_bytes_per_word": 2**31 - 1}
# Of sentencepiece_model.proto.
_NORMAL, _UNKNOWN, _CONTROL, _BYTE = 1, 2, 3, 6
_UNIGRAM_TRAINER = b"\x18\x01"  # model_type
_BPE_TRAINER = b"\x18\x02\x98\x02\x01"  # model_type, byte_fallback
_NO_NORMALIZER = b"\x18\x00\x20\x00\x28\x00"  # add_dummy_prefix, remove_extra_whitespaces, escape_whitespaces
_ASCII_SPACES = r"[\t-\r ]*"


@dataclass(frozen=True)
class _Pieces:
    """Text i has been cut into the pieces from `first[i]` up to `stop[i]`."""

    first: ov.Output
    stop: ov.Output
    texts: Strings
    is_special: ov.Output

    @classmethod
    def of(cls, outputs: list[ov.Output]) -> "_Pieces":
        return cls(outputs[0], outputs[1], Strings(*outputs[2:5]), outputs[5])

    @property
    def inputs(self) -> tuple[ov.Output, ...]:
        return self.first, self.stop, *self.texts, self.is_special


def encode(vocabulary: Vocabulary, recipe: Recipe, parses_control: bool, texts: Strings) -> Rows:
    specials = [token for token in vocabulary.special_tokens if parses_control or not token.hidden]
    # Several ops go wrong when all texts are empty, so a dummy text is added, and dropped at the end.
    pieces = _cut_special_tokens(joined(texts, strings(["a"])), specials, recipe)
    for normalizer in recipe.normalizers:
        pieces = replace(pieces, texts=_normalize(pieces, normalizer))
    for split in recipe.splits:
        pieces = _split(pieces, split)
    if recipe.byte_level:
        pieces = replace(pieces, texts=Strings(*extension("BytesToChars", *pieces.inputs)[2:5]))

    # A piece is either looked up whole or left to the model, which then sees it empty.
    whole = _whole_tokens(pieces, vocabulary, recipe)
    is_whole = op.greater_equal(whole, integers(0))
    others = pieces.texts._replace(ends=op.select(is_whole, pieces.texts.begins, pieces.texts.ends).output(0))
    each_piece = counting(length(whole))
    looked_up = each_piece, op.add(each_piece, op.convert(is_whole, "i32")), whole
    built = _subword_tokens(others, vocabulary, recipe)
    begins, _, ids = extension("CombineSegments", *looked_up, *built, integers([0, 0]))[:3]
    return Rows(take(begins, but_last(pieces.first)), take(begins, but_last(pieces.stop)), ids)


def _cut_special_tokens(texts: Strings, specials: list[SpecialToken], recipe: Recipe) -> _Pieces:
    by_stripping = defaultdict(list)
    for token in specials:
        by_stripping[token.strip_left, token.strip_right].append(token.text)
    choices = [
        f"{_ASCII_SPACES * left}({longest_of(tokens)}){_ASCII_SPACES * right}"
        for (left, right), tokens in sorted(by_stripping.items(), reverse=True)
    ]
    pattern = f"(?|{'|'.join(choices)})" if choices else "((?!))"
    if recipe.marks_start:
        texts = replaced(texts, rf"\A(?!{pattern})[^ {SPACE_MARK}]", f"{SPACE_MARK}$0")
    first = counting(length(texts.begins))
    return _Pieces.of(extension("SpecialTokensSplit", first, op.add(first, integers(1)), *texts, blob(pattern)))


def _normalize(pieces: _Pieces, normalizer: Normalizer) -> Strings:
    def mapped(*rules: ov.Output, form: str = "") -> Strings:
        options = {"add_dummy_prefix": False, "remove_extra_whitespaces": False, "escape_whitespaces": False}
        inputs = *pieces.texts, pieces.is_special, *rules
        return Strings(*extension("CharsMapNormalization", *inputs, normalization_form=form, **options)[:3])

    match normalizer:
        case Replace(pattern, text):
            return replaced(pieces.texts, pattern, text, pieces.is_special)
        case Prepend(text):
            return replaced(pieces.texts, r"(?s)\A.", f"{text}$0", pieces.is_special)
        case Fold():
            return mapped(blob(folding_rules(normalizer)))
        case Compose():
            return mapped(form="nfc")
        case CharacterMap(data):
            return mapped(blob(data))


def _split(pieces: _Pieces, split: Split) -> _Pieces:
    options = {"behaviour": "isolate" if split.keep_matches else "remove", "invert": False, "max_splits": -1}
    return _Pieces.of(extension("RegexSplit", *pieces.inputs, blob(split.pattern), **options))


def _whole_tokens(pieces: _Pieces, vocabulary: Vocabulary, recipe: Recipe) -> ov.Output:
    """The id of each piece that is a special token or a whole word, and -1 for the others."""

    def look_up(ids: list[int]) -> ov.Output:
        if not ids:
            return integers(-1)
        table = strings(map(vocabulary.tokens.__getitem__, ids))
        return extension("VocabEncoder", *pieces.texts, *table, integers(ids), integers(-1))[0]

    special = look_up([token.id for token in vocabulary.special_tokens])
    # The CPU plugin's Select cannot read an extension's booleans.
    is_special = op.greater(op.convert(pieces.is_special, "i32"), integers(0))
    return op.select(is_special, special, look_up(recipe.whole_words)).output(0)


def _subword_tokens(pieces: Strings, vocabulary: Vocabulary, recipe: Recipe) -> Rows:
    """A row for each piece. An empty piece gets an empty row."""
    if recipe.kind in (Kind.SENTENCEPIECE, Kind.UNIGRAM):
        return _sentencepiece(pieces, vocabulary)
    first = counting(length(pieces.begins))
    last = op.add(first, op.minimum(op.subtract(pieces.ends, pieces.begins), integers(1)))
    if recipe.kind is Kind.BPE:
        return Rows(*extension("BPETokenizer", first, last, *pieces, *_bpe_tables(vocabulary, recipe), **_BPE_OPTIONS))
    if recipe.kind is Kind.LONGEST_MATCH:
        ids = integers(list(vocabulary.ids.values()))
        return Rows(*extension("TrieTokenizer", first, last, *pieces, *strings(vocabulary.ids), ids))
    tables = *strings(wordpiece_spelling(vocabulary)), integers(vocabulary.unknown or 0)
    return Rows(*extension("WordpieceTokenizer", first, last, *pieces, *tables, **_WORDPIECE_OPTIONS))


def _bpe_tables(vocabulary: Vocabulary, recipe: Recipe) -> list[ov.Output]:
    # The op starts from the longest tokens that no merge makes, where BPE starts from characters. So it sees no others.
    begins, ends, text = packed(vocabulary.tokens)
    data, merges = blob(text), recipe.merges
    tables = [integers(begins), integers(np.where(reachable_tokens(vocabulary, merges), ends, begins)), data]
    for part in (merges[:, 0], merges[:, 1]):
        tables += [integers(begins[part]), integers(ends[part]), data]

    # Lone bytes match where no character does. The op's own byte fallback would also match the text "<0x41>".
    fallback = {}
    if recipe.has_unknown_token:
        fallback = dict.fromkeys((*range(0x80), *range(0xC0, 0x100)), vocabulary.unknown or 0)
    elif not recipe.byte_level:
        fallback = {byte: vocabulary.ids[token] for byte, token in enumerate(BYTE_TOKENS) if token in vocabulary.ids}
    if fallback:
        tables += [*byte_strings(bytes([byte]) for byte in fallback), integers(list(fallback.values()))]
    return tables


def _sentencepiece(pieces: Strings, vocabulary: Vocabulary) -> Rows:
    """SentencePiece itself merges by score and, between equal scores, from the left, which no list of merges can."""
    model, size = _sentencepiece_model(vocabulary)
    options = {"nbest_size": 1, "alpha": 1.0, "add_bos": False, "add_eos": False, "reverse": False}
    positions, ids, _ = extension("SentencepieceTokenizer", blob(model), *pieces, **options)
    if size > len(vocabulary.tokens):
        ids = op.select(op.less(ids, integers(len(vocabulary.tokens))), ids, integers(vocabulary.unknown or 0)).output(
            0
        )
    piece_of_id = take(op.convert(positions, "i32"), integers(0), axis=1)
    zeros, ones = (op.broadcast(integers(n), op.shape_of(x)) for n, x in ((0, pieces.begins), (1, piece_of_id)))
    counts = op.scatter_elements_update(zeros, piece_of_id, ones, integers(0), reduction="sum")
    ends = op.cumsum(counts, integers(0))
    return Rows(op.subtract(ends, counts).output(0), ends.output(0), ids)


def _sentencepiece_model(vocabulary: Vocabulary) -> tuple[bytes, int]:
    """A serialized model, and its size: it needs an unknown token and all bytes, even if the vocabulary has not."""
    is_unigram = vocabulary.kind is Kind.UNIGRAM
    scores = (unigram_scores(vocabulary) if is_unigram else vocabulary.scores).tolist()
    tokens = list(vocabulary.tokens)
    types = [_NORMAL] * len(tokens)

    def declare(token: int | None, text: str, piece_type: int) -> None:
        if token is None:
            tokens.append(text)
            scores.append(0.0)
            types.append(piece_type)
        else:
            types[token] = piece_type

    if is_unigram:
        trainer = _UNIGRAM_TRAINER
        types = [_CONTROL] * len(tokens)
        # Padding tokens stay out: their scores would set that of the unknown token, far beyond exact sums.
        for token in vocabulary.having(Attribute.NORMAL):
            types[token] = _NORMAL
        declare(vocabulary.unknown, "(unknown token)", _UNKNOWN)
    else:
        trainer = _BPE_TRAINER
        for text in BYTE_TOKENS:
            declare(vocabulary.ids.get(text), text, _BYTE)
        is_reserved = vocabulary.special_text(vocabulary.unknown) is not None
        declare(vocabulary.unknown if is_reserved else None, "(unknown token)", _UNKNOWN)

    score_and_type = struct.Struct("<BfBB").pack
    entries = (
        _field(1, _field(1, token.encode()) + score_and_type(0x15, score, 0x18, piece_type))
        for token, score, piece_type in zip(tokens, scores, types, strict=True)
    )
    return b"".join(entries) + _field(2, trainer) + _field(3, _NO_NORMALIZER), len(tokens)


def _field(number: int, payload: bytes) -> bytes:
    """A length-delimited field of a protocol buffer."""
    head, size = [number << 3 | 2], len(payload)
    while size > 0x7F:
        head.append(size & 0x7F | 0x80)
        size >>= 7
    return bytes((*head, size)) + payload
