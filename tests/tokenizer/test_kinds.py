import re

import pytest

from gguf2ir.llama.vocabulary import token_roles
from tests.tokenizer.harness import mismatches
from tests.tokenizer.random_text import random_texts
from tests.tokenizer.vocabularies import (
    BOS,
    EOS,
    SEP,
    SPECIAL_TOKENS,
    bpe,
    longest_match,
    sentencepiece,
    unigram,
    wordpiece,
)

TEXTS = ["", " ", *random_texts(300), *random_texts(200, 1, [*SPECIAL_TOKENS, "<think></think>"])]
KINDS = {
    "bpe": (bpe, {}),
    "bpe without pre": (bpe, {"pre": None}),
    "bpe without merges": (bpe, {"pre": "kimi-k2", "merges": None}),
    "bpe stripping before mask": (bpe, {"pre": "jina-v2-de"}),
    "bpe marking the start": (lambda: bpe("marked"), {"pre": "domyn-small", "metaspace.prepend_scheme": "first"}),
    "gemma4": (lambda: bpe("marked"), {"model": "gemma4", "pre": None}),
    "whitespace": (lambda: bpe("plain"), {"model": "whitespace", "pre": "whitespace", "normalizer.lowercase": True}),
    "sentencepiece": (sentencepiece, {}),
    "sentencepiece without prefix": (sentencepiece, {"add_space_prefix": False}),
    "sentencepiece stripping after tokens": (sentencepiece, {"general.name": "Phi-3 mini"}),
    "rwkv": (longest_match, {}),
    "rwkv across words": (lambda: longest_match(spans_words=True), {}),
    "wordpiece": (wordpiece, {}),
    "wordpiece cased": (wordpiece, {"normalizer.lowercase": False}),
    "wordpiece with accents": (wordpiece, {"normalizer.strip_accents": False}),
    "unigram": (unigram, {}),
    "unigram keeping spaces": (unigram, {"remove_extra_whitespaces": False}),
    "unigram nfc": (unigram, {"normalizer.nfc": True, "precompiled_charsmap": None}),
    "unigram bare": (unigram, {"remove_extra_whitespaces": False, "add_space_prefix": False}),
}


@pytest.fixture(scope="module", params=KINDS)
def exported(request, oracle, export):
    vocabulary, settings = KINDS[request.param]
    return export(oracle(vocabulary(), **settings))


def test_the_export_finds_no_difference(exported):
    assert exported.notices == []
    assert (exported.report["differing_texts"], exported.report["checked_texts"] > 20) == (0, True)


def texts_for(exported, in_transformers=False):
    """All but the exceptions that docs/tokenizers.md lists."""
    excepted = {"WordPiece": "▁"}
    if in_transformers:
        excepted |= {
            "Unigram": "[\u00a0７½][\u0300-\u0e4e\u200c-\u20dd\ufe0f🏽]",
            "SentencePiece": r"[>)/\]]\s*[^\S\0-\x7f]",
        }
    return [text for text in TEXTS if not re.search(excepted.get(exported.report["kind"], "(?!)"), text)]


@pytest.mark.parametrize("add_special", [True, False])
def test_genai_gives_the_ids_of_llama_cpp(exported, add_special):
    texts = texts_for(exported)
    found = exported.encode(texts, add_special_tokens=add_special)
    assert mismatches(texts, found, exported.llama.encode(texts, add_special)) == []


def test_a_text_alone_gives_what_it_gives_in_a_batch(exported):
    texts = ["", " ", "<s>", *TEXTS[-10:]]
    assert [exported.genai.encode(text).input_ids.data[0].tolist() for text in texts] == exported.encode(texts)


def test_transformers_gives_the_ids_of_llama_cpp(exported):
    texts = texts_for(exported, in_transformers=True)
    assert mismatches(texts, exported.encode_with_transformers(texts), exported.llama.encode(texts, True)) == []


def test_equal_scores_merge_from_the_left_which_tokenizer_json_cannot_express(oracle, export):
    exported = export(oracle(sentencepiece(), scores=None))
    assert mismatches(TEXTS, exported.encode(TEXTS), exported.llama.encode(TEXTS, True)) == []
    (notice,) = exported.notices
    assert notice.startswith("tokenizer.json, which GenAI does not use, differs from llama.cpp")


@pytest.mark.parametrize("keep_control", [True, False])
def test_decoding_gives_the_text_of_llama_cpp(exported, keep_control):
    if exported.report["pre_tokenizer"] == "whitespace":
        assert exported.genai.decode(exported.encode(["é 你好"])[0]) == "é你好"  # llama.cpp garbles this kind.
        return
    rows = exported.llama.encode([f"<think>{text}" for text in TEXTS])
    rows = [row for row in rows if len(row) > 1]
    found = [exported.genai.decode(row, skip_special_tokens=not keep_control) for row in rows[::5]]
    expected = exported.llama.decode(rows[::5], keep_control)
    assert mismatches(expected, found, expected) == []


@pytest.mark.parametrize("vocabulary", [bpe, sentencepiece])
def test_decoding_drops_control_tokens_and_keeps_tags(vocabulary, oracle, export):
    exported = export(oracle(vocabulary(), add_space_prefix=False))
    (ids,) = exported.encode(["<s><think>a</think> <tool_call>b<|im_end|></s>"])
    assert exported.genai.decode(ids) == "<think>a</think> <tool_call>b"


def test_every_entry_is_decoded_as_by_llama_cpp(exported):
    if exported.report["pre_tokenizer"] != "whitespace":  # llama.cpp garbles this kind.
        rows = [[token] for token in range(len(exported.llama.call(token_roles).attributes))]
        expected = exported.llama.decode(rows)
        assert mismatches(expected, exported.genai.decode(rows), expected) == []


def test_streaming_keeps_the_indents_of_a_sentencepiece_model(oracle, export):
    exported, code = export(oracle(sentencepiece())), "def f(x):\n    if x:\n        return 1\n a"
    (ids,) = exported.encode([code])
    assert "".join(exported.stream(ids)) == exported.genai.decode(ids) == exported.llama.decode([ids])[0] == f" {code}"


@pytest.mark.parametrize("vocabulary", [bpe, sentencepiece])
def test_streaming_keeps_characters_whole(vocabulary, oracle, export):
    exported, text = export(oracle(vocabulary(), add_space_prefix=False)), "Grüße 🦙🦙 aus 東京\nund 𝄞!"
    chunks = exported.stream(exported.encode([text])[0])
    assert "".join(chunks) == text
    assert len(chunks) > 5


@pytest.mark.parametrize(
    ("vocabulary", "settings", "before", "after"),
    [
        (bpe, {}, [], []),
        (bpe, {"pre": "llama-bpe"}, [BOS], []),
        (bpe, {"pre": "llama-bpe", "add_bos_token": False}, [], []),
        (bpe, {"add_bos_token": True, "add_eos_token": True}, [BOS], [EOS]),
        (sentencepiece, {}, [BOS], []),
        (sentencepiece, {"add_bos_token": False, "add_eos_token": True}, [], [EOS]),
        (unigram, {}, [], [EOS]),
        (unigram, {"add_bos_token": True, "add_eos_token": False}, [BOS], []),
        (wordpiece, {"add_bos_token": False}, [BOS], [SEP]),
    ],
)
def test_the_flags_for_bos_and_eos(vocabulary, settings, before, after, oracle, export):
    exported = export(oracle(vocabulary(), **settings))
    (bare,) = exported.llama.encode(["the 12"])
    assert exported.encode(["the 12"], add_special_tokens=False) == [bare]
    assert exported.encode(["the 12"]) == exported.llama.encode(["the 12"], True) == [[*before, *bare, *after]]
    assert exported.encode_with_transformers(["the 12"]) == [[*before, *bare, *after]]
