"""--tokenizer"""

import json
import shutil

import pytest

import gguf2ir
from gguf2ir.tokenizer.check import unpadded
from gguf2ir.tokenizer.supplied import SuppliedTokenizer
from tests.tokenizer.harness import mismatches
from tests.tokenizer.vocabularies import BOS, EOS, bpe, sentencepiece, wordpiece

TEXTS = ["The dog didn't jump.", " 12 + 345 = 357\n", "<s>привет<think>你好"]


@pytest.fixture(scope="module")
def hugging_face(oracle, export, tmp_path_factory):
    def folder(vocabulary, **settings):
        path, written = tmp_path_factory.mktemp("hugging-face"), export(oracle(vocabulary, **settings)).folder
        for name in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copy(written / name, path)
        return path

    return folder


def test_it_serves_a_kind_that_is_otherwise_refused(hugging_face, oracle, export):
    llama = oracle(bpe(), model="hybriddna", **{"tokenizer.chat_template": "chatml"})
    exported = export(llama, tokenizer=str(hugging_face(bpe())))
    assert (exported.report["kind"], exported.report["chat_templates"]) == ("supplied", {"default": "rewritten"})
    assert mismatches(TEXTS, exported.encode(TEXTS), llama.encode(TEXTS)) == []
    assert mismatches(TEXTS, exported.encode_with_transformers(TEXTS), llama.encode(TEXTS)) == []
    assert exported.genai.decode(exported.encode(["<s><think>a b</s>"])[0]) == "<think>a b"


def test_it_fills_in_the_rerank_template_of_the_gguf(hugging_face, oracle, export):
    llama = oracle(bpe(), **{"tokenizer.chat_template.rerank": "<s>{query}: {document}?"})
    exported = export(llama, task="rerank", tokenizer=str(hugging_face(bpe())))
    assert unpadded(exported.genai.encode(["a dog"], ["a fox", ""])) == llama.encode(
        ["<s>a dog: a fox?", "<s>a dog: ?"]
    )


def test_its_patterns_cut_one_after_another(hugging_face, oracle, export):
    exported = export(oracle(bpe(), pre="smollm"), tokenizer=str(hugging_face(bpe(), pre="smollm")))
    assert exported.encode(["a 1 ٣٤"]) == exported.llama.encode(["a 1 ٣٤"])


def test_where_it_differs_from_llama_cpp_there_is_a_notice(hugging_face, oracle, export):
    exported = export(oracle(bpe(), pre="qwen2"), tokenizer=str(hugging_face(bpe()) / "tokenizer.json"))
    assert exported.notices[0].startswith("The supplied tokenizer differs from llama.cpp")


@pytest.mark.parametrize("vocabulary", [wordpiece, sentencepiece])
def test_another_vocabulary_is_refused(vocabulary, hugging_face, oracle, export):
    metadata = vocabulary()
    tokens = list(metadata["tokens"])
    tokens[500:502] = tokens[501], tokens[500]
    with pytest.raises(gguf2ir.OptionError, match="does not match the model's: token 500 is"):
        export(oracle(metadata), tokenizer=str(hugging_face(metadata, tokens=tokens)))


def test_a_larger_or_smaller_vocabulary_is_refused(hugging_face, oracle, export):
    shorter = {"tokens": bpe()["tokens"][:-1]}
    with pytest.raises(gguf2ir.OptionError, match="tokens and the model"):
        export(oracle(bpe(), **shorter), tokenizer=str(hugging_face(bpe())))
    with pytest.raises(gguf2ir.OptionError, match="is missing there"):
        export(oracle(bpe()), tokenizer=str(hugging_face(bpe(), **shorter)))


def test_it_gives_a_file_without_a_vocabulary_its_tokens(hugging_face, oracle, export):
    exported = export(oracle({"model": "none"}), tokenizer=str(hugging_face(bpe(), add_bos_token=True)))
    assert exported.encode(TEXTS) == oracle(bpe(), add_bos_token=True).encode(TEXTS, True)
    config = json.loads((exported.folder / "generation_config.json").read_text())
    assert (config["bos_token_id"], config["eos_token_id"]) == (BOS, [EOS])


def test_it_may_be_a_hub_repository(hugging_face, hub, oracle, export):
    hub.add("org/model", {path.name: path.read_bytes() for path in hugging_face(bpe()).iterdir()})
    exported = export(oracle(bpe()), tokenizer="org/model")
    assert exported.encode(TEXTS) == exported.llama.encode(TEXTS)


def test_its_files_may_come_from_notepad_and_transformers_keeps_their_splitting(hugging_face, oracle, export):
    folder = hugging_face(bpe(), pre="smollm")
    (folder / "config.json").write_text('{"model_type": "qwen2"}')
    for path in folder.iterdir():
        path.write_text(path.read_text("utf-8"), "utf-8-sig", newline="\r\n")
    assert export(oracle(bpe(), pre="smollm"), tokenizer=str(folder)).notices == []


@pytest.mark.parametrize(("content", "cause"), [("{}".encode("utf-16"), "not UTF-8"), (b'{"a": 1,}', "not JSON")])
def test_a_broken_file_is_named(content, cause, oracle, export, tmp_path):
    (tmp_path / "tokenizer_config.json").write_bytes(content)
    with pytest.raises(gguf2ir.OptionError, match=f"tokenizer_config.json is {cause}"):
        export(oracle(bpe()), tokenizer=str(tmp_path))


def test_one_that_is_converted_wrongly_is_refused(hugging_face, oracle, export, monkeypatch):
    monkeypatch.setattr(SuppliedTokenizer, "encode", lambda _, texts: [[0]] * len(texts))
    with pytest.raises(gguf2ir.OptionError, match="converts this tokenizer wrongly"):
        export(oracle(bpe(), pre="qwen2"), tokenizer=str(hugging_face(bpe())))


def test_a_folder_without_a_tokenizer_is_refused(oracle, export, tmp_path):
    with pytest.raises(gguf2ir.OptionError, match="Cannot load a tokenizer"):
        export(oracle(bpe()), tokenizer=str(tmp_path))


def test_code_in_the_folder_is_never_run(oracle, export, tmp_path):
    config = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!a}, 'w')")
    with pytest.raises(gguf2ir.OptionError, match="Cannot load a tokenizer"):
        export(oracle(bpe()), tokenizer=str(tmp_path))
    assert not (tmp_path / "ran").exists()
