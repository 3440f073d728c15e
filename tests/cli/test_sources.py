"""However a model is stored, it gives the same export."""

import json
import os
import stat

import numpy as np
import pytest

import gguf2ir
from tests.support.command import refuse
from tests.support.gguf_bytes import contents, edited, gguf_bytes, split_files, write_files
from tests.support.ollama_store import add_ollama_model

PLACE = "registry.ollama.ai/library/tiny/1b"
ENCODER = {"v.blk.0.attn_q.weight": np.ones((4, 4), np.float32), "mm.0.weight": np.ones(3, np.float32)}


@pytest.fixture
def export_alike(tmp_path, tiny_export):
    def export(source):
        result = gguf2ir.export(source, tmp_path / "out", verify=False)
        for name in ("openvino_model.xml", "openvino_model.bin", "openvino_tokenizer.bin"):
            assert (result.output / name).read_bytes() == (tiny_export / name).read_bytes()
        return result

    return export


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "store"))
    return tmp_path / "store"


@pytest.mark.parametrize(("version", "alignment"), [(2, 32), (3, 1), (3, 8), (3, 4096)])
def test_any_version_and_alignment(tmp_path, tiny_gguf, export_alike, version, alignment):
    (tmp_path / "model.gguf").write_bytes(edited(tiny_gguf, {"general.alignment": alignment}, version=version))
    export_alike(tmp_path / "model.gguf")


def test_a_read_only_folder_with_an_awkward_name_and_a_projector(tmp_path, tiny_gguf, export_alike):
    files = {"modèle 模型.gguf": tiny_gguf.read_bytes(), "mmproj.gguf": gguf_bytes({"general.architecture": "clip"})}
    folder = write_files(tmp_path / "mes modèles 模型", files)
    for path in (*folder.iterdir(), folder):
        path.chmod(stat.S_IRUSR | stat.S_IXUSR)
    export_alike(folder)
    assert sorted(path.name for path in folder.iterdir()) == sorted(files)


@pytest.mark.skipif(os.name == "nt", reason="making a link takes a privilege on Windows")
def test_a_link(tmp_path, tiny_gguf, export_alike):
    (tmp_path / "link").symlink_to(tiny_gguf)
    export_alike(tmp_path / "link")


@pytest.mark.parametrize("alignment", [32, 2])
def test_a_split_model_given_its_last_part(tmp_path, tiny_gguf, export_alike, alignment):
    metadata, tensors = contents(tiny_gguf)
    write_files(tmp_path, split_files("tiny", metadata | {"general.alignment": alignment}, tensors, 3))
    export_alike(tmp_path / "tiny-00003-of-00003.gguf")


@pytest.mark.parametrize("source", ["org/repo/tiny-F16.gguf", "org/repo:Q8_0"])
def test_the_hub(hub, tiny_gguf, export_alike, source):
    parts = split_files("Q8_0/tiny-Q8_0", *contents(tiny_gguf), 2)
    hub.add("org/repo", parts | {"tiny-F16.gguf": tiny_gguf.read_bytes()})
    assert export_alike(source).source.startswith("org/repo/")


def test_ollama_with_its_parameters_and_an_image_encoder(store, tiny_gguf, export_alike):
    parameters = {"stop": ["END"], "temperature": 0.25}
    add_ollama_model(store, PLACE, model=edited(tiny_gguf, tensors=ENCODER), params=parameters)
    result = export_alike("ollama:tiny:1b")
    config = json.loads((result.output / "generation_config.json").read_bytes())
    assert (config["stop_strings"], config["temperature"], config["do_sample"]) == (["END"], 0.25, True)
    assert "Left out 2 tensors" in result.notices[0]
    assert gguf2ir.inspect("ollama:tiny:1b").bits_per_weight == result.bits_per_weight


@pytest.mark.parametrize(
    ("metadata", "cause"),
    [
        ({"general.architecture": "gptoss"}, "gptoss"),
        ({"llama.block_count": 0}, "llama.cpp stopped"),
        ({"llama.rope.local.freq_base": 1e4}, "would ignore the setting"),
    ],
)
def test_a_file_for_ollamas_own_engine_says_so(store, tmp_path, tiny_gguf, metadata, cause):
    add_ollama_model(store, PLACE, model=edited(tiny_gguf, metadata))
    sentence = refuse("export", "ollama:tiny:1b", tmp_path / "out")
    assert cause in sentence
    assert sentence.endswith("take a GGUF of the same model from the Hub.")
