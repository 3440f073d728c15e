"""What an export does about a tokenizer that is wrong, or that it cannot make."""

import json
from dataclasses import replace

import pytest
from click.testing import CliRunner

import gguf2ir
from gguf2ir.cli import main
from gguf2ir.tokenizer.pretokenizers import PRE_TOKENIZERS
from gguf2ir.tokenizer.vocabulary import Vocabulary
from tests.tokenizer.harness import mismatches
from tests.tokenizer.random_text import random_texts
from tests.tokenizer.vocabularies import BYTE, bpe, sentencepiece, write_vocabulary


def test_a_difference_on_hard_text_gives_a_notice(oracle, export, monkeypatch):
    monkeypatch.setitem(PRE_TOKENIZERS, "qwen35", PRE_TOKENIZERS["qwen2"])  # They differ on combining marks.
    exported = export(oracle(bpe(), pre="qwen35"))
    (notice,) = exported.notices
    assert notice.startswith(f"The tokenizer differs from llama.cpp on {exported.report['differing_texts']} of ")


def test_a_difference_on_everyday_text_is_refused(oracle, export, monkeypatch):
    monkeypatch.setitem(PRE_TOKENIZERS, "gpt-2", replace(PRE_TOKENIZERS["gpt-2"], patterns=(".",)))
    with pytest.raises(gguf2ir.UnsupportedModelError, match=r"differs from llama\.cpp.*quick brown.*--tokenizer"):
        export(oracle(bpe()))


def test_a_difference_in_decoding_gives_a_notice(oracle, export, monkeypatch):
    pieces = Vocabulary.pieces
    monkeypatch.setattr(Vocabulary, "pieces", lambda *args: [piece.upper() for piece in pieces(*args)])
    (notice,) = export(oracle(bpe())).notices
    assert notice.startswith("The detokenizer differs")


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
    }
    assert json.loads(first["gguf2ir.json"])["tokenizer"]["pre_tokenizer"] == "gpt-2"
