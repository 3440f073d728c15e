"""The step that turns each piece of text into ids, one function for each kind of vocabulary."""

import struct

import numpy as np
import openvino as ov
import openvino.opset15 as op

from gguf2ir.tokenizer.ir.ops import (
    Rows,
    Strings,
    blob,
    byte_strings,
    counting,
    extension,
    integers,
    length,
    packed,
    strings,
    take,
)
from gguf2ir.tokenizer.merges import reachable_tokens
from gguf2ir.tokenizer.recipe import Recipe, unigram_scores, wordpiece_spelling
from gguf2ir.tokenizer.vocabulary import BYTE_TOKENS, Attribute, Kind, Vocabulary

# Of sentencepiece_model.proto.
_NORMAL, _UNKNOWN, _CONTROL, _BYTE = 1, 2, 3, 6
_UNIGRAM_TRAINER = b"\x18\x01"  # model_type
_BPE_TRAINER = b"\x18\x02\x98\x02\x01"  # model_type, byte_fallback
_NO_NORMALIZER = b"\x18\x00\x20\x00\x28\x00"  # add_dummy_prefix, remove_extra_whitespaces, escape_whitespaces


def tokens_of_pieces(pieces: Strings, vocabulary: Vocabulary, recipe: Recipe) -> Rows:
    """A row for each piece. An empty piece gets an empty row."""
    if recipe.kind in (Kind.SENTENCEPIECE, Kind.UNIGRAM):
        return _sentencepiece(pieces, vocabulary)
    first = counting(length(pieces.begins))
    last = op.add(first, op.minimum(op.subtract(pieces.ends, pieces.begins), integers(1)))
    if recipe.kind is Kind.BPE:
        return Rows(*extension("BPETokenizer", first, last, *pieces, *_bpe_tables(vocabulary, recipe), **_BPE_OPTIONS))
    tables = *strings(wordpiece_spelling(vocabulary)), integers(vocabulary.unknown or 0)
    return Rows(*extension("WordpieceTokenizer", first, last, *pieces, *tables, **_WORDPIECE_OPTIONS))


_BPE_OPTIONS = {"unk_token": "(there is no unknown token)", "cache_capacity": 20_000}
_WORDPIECE_OPTIONS = {"suffix_indicator": "##", "max_bytes_per_word": 2**31 - 1}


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
