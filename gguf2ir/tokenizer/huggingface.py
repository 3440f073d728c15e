"""tokenizer.json and tokenizer_config.json, for transformers and for servers."""

import base64
import json
from pathlib import Path
from typing import Any

import numpy as np

from gguf2ir.tokenizer.patterns import code_points
from gguf2ir.tokenizer.pretokenizers import PRE_TOKENIZERS
from gguf2ir.tokenizer.recipe import (
    CharacterMap,
    Compose,
    Fold,
    Normalizer,
    Prepend,
    Recipe,
    Replace,
    merges_from_scores,
    unigram_scores,
    wordpiece_spelling,
)
from gguf2ir.tokenizer.vocabulary import SPACE_MARK, Framing, Kind, Vocabulary

Json = dict[str, Any]

JSON_NAME, CONFIG_NAME = "tokenizer.json", "tokenizer_config.json"
_BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
_SYLLABLES_PER_CONSONANT = 588
# By architecture: transformers distrusts the tokenizer files of these model types, and builds its own.
_IMPOSED_PRE_TOKENIZERS = {"qwen2": "qwen2", "qwen2vl": "qwen2", "qwen35": "qwen35", "qwen35moe": "qwen35"}


def write_tokenizer_json(folder: Path, vocabulary: Vocabulary, recipe: Recipe, framing: Framing) -> None:
    tokens = wordpiece_spelling(vocabulary) if recipe.kind is Kind.WORDPIECE else vocabulary.tokens
    normalizers = [step for normalizer in recipe.normalizers for step in _normalizers(normalizer)]
    pre_tokenizers = _pre_tokenizers(recipe)
    document = {
        "version": "1.0",
        "truncation": None,
        "padding": None,
        "added_tokens": [
            {
                "id": token.id,
                "content": token.text,
                "single_word": False,
                "lstrip": token.strip_left,
                "rstrip": token.strip_right,
                "normalized": False,
                "special": token.hidden,
            }
            for token in vocabulary.special_tokens
        ],
        "normalizer": {"type": "Sequence", "normalizers": normalizers} if normalizers else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": pre_tokenizers} if pre_tokenizers else None,
        "post_processor": _post_processor(tokens, framing),
        "decoder": _decoder(recipe),
        "model": _model(tokens, vocabulary, recipe),
    }
    text = json.dumps(document, ensure_ascii=False, check_circular=False, separators=(",", ":"))
    (folder / JSON_NAME).write_bytes(text.encode())


def tokenizer_config(vocabulary: Vocabulary, framing: Framing) -> Json:
    roles = vocabulary.roles
    named = {"bos": roles.bos, "eos": roles.eos, "pad": vocabulary.pad, "sep": roles.sep, "unk": vocabulary.unknown}
    config: Json = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_input_names": ["input_ids", "attention_mask"],
        "padding_side": "right" if framing.pad_right else "left",
        "clean_up_tokenization_spaces": False,
    }
    if framing.max_length:
        config["model_max_length"] = framing.max_length
    if framing.takes_pairs and not framing.before:  # Or OpenVINO Model Server would add special tokens of its own.
        config["add_bos_token"] = False
    if _would_be_split_as_qwen(
        vocabulary
    ):  # With this entry AutoTokenizer goes by `tokenizer_class`. It names no code.
        config["auto_map"] = {"AutoTokenizer": [None, "transformers.PreTrainedTokenizerFast"]}
    # transformers would cut an ordinary token out of every word if it were named here.
    return config | {f"{role}_token": text for role, token in named.items() if (text := vocabulary.special_text(token))}


def _would_be_split_as_qwen(vocabulary: Vocabulary) -> bool:
    """Whether AutoTokenizer would put a pattern that is not this vocabulary's in the place of tokenizer.json's."""
    imposed = _IMPOSED_PRE_TOKENIZERS.get(vocabulary.metadata.get("general.architecture", ""))
    own = PRE_TOKENIZERS.get(vocabulary.setting("pre", "default"))
    return imposed is not None and (own is None or own.patterns != PRE_TOKENIZERS[imposed].patterns)


def _replace(pattern: str, text: str) -> Json:
    return {"type": "Replace", "pattern": {"Regex": pattern}, "content": text}


def _normalizers(normalizer: Normalizer) -> list[Json]:
    match normalizer:
        case Replace(pattern, text):
            return [_replace(pattern, text)]
        case Prepend(text):
            return [{"type": "Prepend", "prepend": text}]
        case Fold(lowercase, strip_accents):
            steps = [*_first_jamo(), {"type": "NFD"}, _replace(r"\p{M}", "")] if strip_accents else []
            return [*steps, _replace("İ", "i"), {"type": "Lowercase"}] if lowercase else steps
        case Compose():
            return [{"type": "NFC"}]
        case CharacterMap(data):
            return [{"type": "Precompiled", "precompiled_charsmap": base64.b64encode(data).decode()}]


def _first_jamo() -> list[Json]:
    """Keeping the first part of a decomposition leaves a Hangul syllable its first consonant."""
    firsts = range(ord("가"), ord("힣"), _SYLLABLES_PER_CONSONANT)
    spans = (code_points(f"{first:X}-{first + _SYLLABLES_PER_CONSONANT - 1:X}") for first in firsts)
    return [_replace(f"[{span}]", chr(0x1100 + consonant)) for consonant, span in enumerate(spans)]


def _pre_tokenizers(recipe: Recipe) -> list[Json]:
    steps: list[Json] = []
    if recipe.marks_start:
        steps.append({"type": "Metaspace", "replacement": SPACE_MARK, "prepend_scheme": "first", "split": False})
    for split in recipe.splits:
        behavior = "Isolated" if split.keep_matches else "Removed"
        steps.append({"type": "Split", "pattern": {"Regex": split.pattern}, "behavior": behavior, "invert": False})
    return [*steps, _BYTE_LEVEL] if recipe.byte_level else steps


def _post_processor(tokens: list[str], framing: Framing) -> Json:
    def fixed(ids: list[int]) -> list[Json]:
        return [{"SpecialToken": {"id": tokens[token], "type_id": 0}} for token in ids]

    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    between = framing.between if framing.takes_pairs else framing.after
    used = [*framing.before, *between, *framing.after]
    return {
        "type": "TemplateProcessing",
        "single": [*fixed(framing.before), first, *fixed(framing.after)],
        "pair": [*fixed(framing.before), first, *fixed(between), second, *fixed(framing.after)],
        "special_tokens": {tokens[i]: {"id": tokens[i], "ids": [i], "tokens": [tokens[i]]} for i in used},
    }


def _decoder(recipe: Recipe) -> Json:
    if recipe.byte_level:
        return _BYTE_LEVEL
    if recipe.kind is Kind.WORDPIECE:
        return {"type": "WordPiece", "prefix": "##", "cleanup": False}
    steps: list[Json] = [_replace(SPACE_MARK, " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
    if recipe.strips_first_space:
        steps.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return {"type": "Sequence", "decoders": steps}


def _model(tokens: list[str], vocabulary: Vocabulary, recipe: Recipe) -> Json:
    unknown = vocabulary.unknown or 0
    if recipe.kind is Kind.UNIGRAM:
        entries = list(zip(tokens, unigram_scores(vocabulary).tolist(), strict=True))
        return {"type": "Unigram", "unk_id": unknown, "byte_fallback": False, "vocab": entries}
    if recipe.kind in (Kind.WORDPIECE, Kind.LONGEST_MATCH):
        return {
            "type": "WordPiece",
            "unk_token": tokens[unknown],
            "continuing_subword_prefix": "##" if recipe.kind is Kind.WORDPIECE else "",
            "max_input_chars_per_word": 2**31 - 1,
            "vocab": {token: number for number, token in enumerate(tokens)},
        }
    is_bpe = recipe.kind is Kind.BPE
    merges = recipe.merges if is_bpe else merges_from_scores(vocabulary)
    return {
        "type": "BPE",
        "unk_token": tokens[unknown] if recipe.has_unknown_token or not is_bpe else None,
        "fuse_unk": False,
        "byte_fallback": not recipe.byte_level and not recipe.has_unknown_token,
        "ignore_merges": len(recipe.whole_words) == len(tokens),
        "vocab": vocabulary.ids,
        "merges": _spelled(merges, tokens),
    }


def _spelled(merges: np.ndarray, tokens: list[str]) -> list[Any]:
    """A line of text is much faster to write and to read than a pair, but its parts can hold no space."""
    parts = np.array(tokens, object)[merges[:, :2]]
    lines = (parts[:, 0] + " " + parts[:, 1]).tolist()
    return lines if "".join(lines).count(" ") == len(lines) else parts.tolist()
