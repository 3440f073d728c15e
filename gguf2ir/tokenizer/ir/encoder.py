"""Texts to rows of token ids, by a recipe."""

from collections import defaultdict
from dataclasses import dataclass, replace

import openvino as ov
import openvino.opset15 as op

from gguf2ir.tokenizer.ir.character_map import folding_rules
from gguf2ir.tokenizer.ir.models import tokens_of_pieces
from gguf2ir.tokenizer.ir.ops import (
    Rows,
    Strings,
    blob,
    but_last,
    counting,
    extension,
    integers,
    joined,
    length,
    replaced,
    strings,
    take,
)
from gguf2ir.tokenizer.patterns import longest_of
from gguf2ir.tokenizer.recipe import CharacterMap, Compose, Fold, Normalizer, Prepend, Recipe, Replace, Split
from gguf2ir.tokenizer.vocabulary import SPACE_MARK, SpecialToken, Vocabulary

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


def encode(texts: Strings, vocabulary: Vocabulary, recipe: Recipe, specials: list[SpecialToken]) -> Rows:
    # Several ops go wrong when all texts are empty, so one more rides along until the end.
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
    built = tokens_of_pieces(others, vocabulary, recipe)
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
