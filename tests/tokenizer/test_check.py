"""What an export does about a tokenizer that is wrong, or that it cannot make."""

import json
from dataclasses import replace

import pytest
from click.testing import CliRunner

import gguf2ir
from gguf2ir.cli import main
from gguf2ir.tokenizer.check import _FIXED_TEXTS
from gguf2ir.tokenizer.pretokenizers import PRE_TOKENIZERS
from gguf2ir.tokenizer.vocabulary import Vocabulary
from tests.tokenizer.harness import mismatches
from tests.tokenizer.random_text import random_texts
from tests.tokenizer.vocabularies import BYTE, bpe, sentencepiece, write_vocabulary


def test_a_difference_on_hard_text_is_refused(oracle, export, monkeypatch):
    monkeypatch.setitem(PRE_TOKENIZERS, "qwen35", PRE_TOKENIZERS["qwen2"])  # They differ on combining marks.
    with pytest.raises(gguf2ir.UnsupportedModelError, match=r"tokenizer differs from llama\.cpp.*--tokenizer"):
        export(oracle(bpe(), pre="qwen35"))


def test_a_difference_on_everyday_text_is_refused(oracle, export, monkeypatch):
    monkeypatch.setitem(PRE_TOKENIZERS, "gpt-2", replace(PRE_TOKENIZERS["gpt-2"], patterns=(".",)))
    with pytest.raises(gguf2ir.UnsupportedModelError, match=r"differs from llama\.cpp.*quick brown.*--tokenizer"):
        export(oracle(bpe()))


def test_a_difference_in_decoding_is_refused(oracle, export, monkeypatch):
    pieces = Vocabulary.pieces
    monkeypatch.setattr(Vocabulary, "pieces", lambda *args: [piece.upper() for piece in pieces(*args)])
    with pytest.raises(gguf2ir.UnsupportedModelError, match="The detokenizer differs"):
        export(oracle(bpe()))


def test_transformers_does_not_split_another_vocabulary_as_qwens(oracle, export):
    exported, texts = export(oracle(bpe(), pre="smollm", **{"general.architecture": "qwen2"})), list(_FIXED_TEXTS[:16])
    (exported.folder / "config.json").write_text('{"model_type": "qwen2"}')
    assert mismatches(texts, exported.encode_with_transformers(texts), exported.llama.encode(texts)) == []


@pytest.mark.parametrize(
    ("vocabulary", "settings", "cause"),
    [
        (sentencepiece, {"model": "plamo2"}, "the tokenizer model 'plamo2'"),
        (bpe, {"model": "hybriddna"}, "the tokenizer model 'hybriddna'"),
        (dict, {"model": "none"}, "has no vocabulary"),
    ],
)
def test_a_kind_that_cannot_be_expressed_is_refused_by_name(vocabulary, settings, cause, oracle, export):
    with pytest.raises(gguf2ir.UnsupportedModelError, match=f"{cause}.*--tokenizer"):
        export(oracle(vocabulary(), **settings))


def test_a_pre_tokenizer_that_only_llama_cpp_knows_is_refused_by_name(oracle, export, monkeypatch):
    monkeypatch.delitem(PRE_TOKENIZERS, "falcon")
    with pytest.raises(gguf2ir.UnsupportedModelError, match="the pre-tokenizer 'falcon'"):
        export(oracle(bpe(), pre="falcon"))


def test_a_flag_for_a_token_that_is_missing_is_refused(oracle, export):
    with pytest.raises(gguf2ir.SourceError, match="asks for a BOS token"):
        export(oracle(bpe("marked"), model="gemma4", bos_token_id=None))


def test_merges_that_repeat_or_cannot_happen_are_ignored(oracle, export):
    merges = bpe()["merges"]
    exported = export(oracle(bpe(), merges=["cam el", "no such", "x", *merges, *merges[:900]]))
    texts = random_texts(200)
    assert mismatches(texts, exported.encode(texts), exported.llama.encode(texts)) == []
    assert mismatches(texts, exported.encode_with_transformers(texts), exported.llama.encode(texts)) == []


def test_empty_and_broken_tokens_keep_the_other_ids_in_place(oracle, export):
    metadata = sentencepiece()
    tokens = list(metadata["tokens"])
    tokens[7:10] = "", "\udcff\udcfe", "nul\0inside"
    exported = export(oracle(metadata, tokens=tokens))
    assert exported.encode(["the nul 12"]) == exported.llama.encode(["the nul 12"], True)


@pytest.mark.parametrize("image_tokens", [(), ("<image>",)])
def test_a_character_that_is_split_over_two_ordinary_tokens_is_decoded(image_tokens, oracle, export):
    tokens = list(sentencepiece()["tokens"])
    tokens[500:502] = (part.decode(errors="surrogateescape") for part in ("▁鑫".encode()[:-1], "鑫".encode()[-1:]))
    exported = export(oracle(sentencepiece(), tokens=tokens), image_tokens=image_tokens)
    assert [exported.genai.decode([500, 501])] == exported.llama.decode([[500, 501]]) == [" 鑫"]
    assert "".join(exported.stream([500, 501])) == " 鑫"


def test_sentencepiece_without_byte_tokens(oracle, export):
    """llama.cpp aborts on a character that such a vocabulary lacks, so the check must avoid them."""
    metadata = sentencepiece()
    kept = metadata["token_type"] != BYTE
    tokens = [token for token, keep in zip(metadata["tokens"], kept, strict=True) if keep]
    exported = export(oracle(metadata, tokens=tokens, **{key: metadata[key][kept] for key in ("scores", "token_type")}))
    assert exported.notices == []
    assert exported.encode(["a𝄞"], add_special_tokens=False)[0][-1] == 0


def test_the_command_writes_only_the_tokenizer_from_a_vocabulary_only_file(tmp_path):
    source = write_vocabulary(tmp_path / "vocabulary.gguf", bpe(), **{"tokenizer.chat_template": "chatml"})
    for name in ("first", "second"):
        result = CliRunner().invoke(main, ["export", str(source), str(tmp_path / name), "--tokenizer-only"])
        assert result.exit_code == 0, result.output
    first, second = (
        {path.name: path.read_bytes() for path in (tmp_path / name).iterdir()} for name in ("first", "second")
    )
    assert first == second
    assert first.keys() == {
        *(f"openvino_{model}.{suffix}" for model in ("tokenizer", "detokenizer") for suffix in ("xml", "bin")),
        *("tokenizer.json", "tokenizer_config.json", "generation_config.json", "chat_template.jinja", "gguf2ir.json"),
        "README.md",
        "chat_template.original.jinja",
    }
    assert json.loads(first["gguf2ir.json"])["tokenizer"]["pre_tokenizer"] == "gpt-2"
