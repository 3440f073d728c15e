import json
import shutil

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from gguf2ir import Gguf2irError, SourceError, UnsupportedModelError
from gguf2ir.progress import Reporter
from gguf2ir.source import make_loadable, resolve
from tests.support.gguf_bytes import LLAMA, gguf_bytes, write_files
from tests.support.ollama_store import add_ollama_model

PLACE = "registry.ollama.ai/library/llama3.2/1b"
MODEL = gguf_bytes()


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "store"))
    return tmp_path / "store"


@pytest.mark.parametrize(
    ("name", "place"),
    [
        ("llama3.2:1b", PLACE),
        ("Llama3.2:1B", PLACE),
        ("//llama3.2:1b", PLACE),
        ("phi4", "registry.ollama.ai/library/phi4/latest"),
        ("user/tuned:v2", "registry.ollama.ai/user/tuned/v2"),
        ("hf.co/Org/Repo-GGUF:Q4_K_M", "hf.co/Org/Repo-GGUF/Q4_K_M"),
    ],
)
def test_names_as_ollama_lists_them(store, name, place):
    add_ollama_model(store, "registry.ollama.ai/library/llama3.2/3b", model=b"another")
    add_ollama_model(store, place, license=b"text", model=MODEL, projector=b"other")
    assert resolve(f"ollama:{name}").paths[0].read_bytes() == MODEL


def test_the_default_store_is_in_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.delenv("OLLAMA_MODELS", raising=False)
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    add_ollama_model(tmp_path / ".ollama" / "models", PLACE, model=MODEL)
    assert resolve("ollama:llama3.2:1b").paths[0].is_relative_to(tmp_path)


@pytest.mark.parametrize(
    ("parameters", "expected"),
    [
        (
            {"stop": ["<end>", "\n\n"], "temperature": 1, "top_k": 64, "repeat_penalty": 1.25, "num_ctx": 4096},
            {
                "stop_strings": ["<end>", "\n\n"],
                "temperature": 1.0,
                "do_sample": True,
                "top_k": 64,
                "repetition_penalty": 1.25,
            },
        ),
        ({"temperature": 0, "num_predict": 200}, {"do_sample": False, "max_new_tokens": 200}),
        ({"num_predict": -1, "top_k": 0, "top_p": "high", "min_p": float("nan"), "stop": ["", 3]}, {}),
    ],
)
def test_parameters_become_generation_settings(store, parameters, expected):
    add_ollama_model(store, PLACE, model=MODEL, params=parameters)
    assert resolve("ollama:llama3.2:1b").generation_overrides == expected


def test_a_system_prompt_is_pointed_out(store):
    add_ollama_model(store, PLACE, model=MODEL, system=b"Be brief.")
    resolve("ollama:llama3.2:1b", reporter=(reporter := Reporter()))
    assert "system prompt" in reporter.notices[0]


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("llama3.2", "only with the tags 1b"),
        ("mistral", "ollama pull mistral"),
        ("", "not the name"),
        ("../../x:y", "not the name"),
        ("a/b/c/d", "not the name"),
    ],
)
def test_a_name_that_the_store_lacks(store, name, advice):
    add_ollama_model(store, PLACE, model=MODEL)
    with pytest.raises(SourceError, match=advice):
        resolve(f"ollama:{name}")


def test_a_cloud_model_is_refused(store):
    add_ollama_model(store, PLACE)
    with pytest.raises(UnsupportedModelError, match="no GGUF"):
        resolve("ollama:llama3.2:1b")


def test_an_adapter_comes_with_its_model(store):
    add_ollama_model(store, PLACE, model=MODEL, adapter=b"lora")
    assert [path.read_bytes() for path in resolve("ollama:llama3.2:1b").adapter_paths] == [b"lora"]


def test_missing_weights(store):
    add_ollama_model(store, PLACE, model=MODEL)
    shutil.rmtree(store / "blobs")
    with pytest.raises(SourceError, match="ollama pull"):
        resolve("ollama:llama3.2:1b")


def test_a_digest_cannot_lead_out_of_the_store(store, tmp_path):
    write_files(tmp_path, {"outside": MODEL, "store/blobs/sha256-/keep": b""})
    layer = {"mediaType": "application/vnd.ollama.image.model", "digest": "sha256:/../../../outside"}
    add_ollama_model(store, PLACE).write_text(json.dumps({"layers": [layer]}))
    with pytest.raises(SourceError, match="no valid digest"):
        resolve("ollama:llama3.2:1b")


KEYS = st.sampled_from(["layers", "digest", "mediaType", "stop", "temperature", "top_k", "num_predict"])
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=6,
)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(JSON)
def test_any_json_is_refused_or_gives_valid_settings(store, content):
    manifest = add_ollama_model(store, PLACE, model=MODEL, params=content)
    if isinstance(content, dict):
        assert json.dumps(resolve("ollama:llama3.2:1b").generation_overrides, allow_nan=False)
    manifest.write_text(json.dumps(content))
    with pytest.raises(Gguf2irError):
        resolve("ollama:llama3.2:1b")


@pytest.mark.parametrize("alignment", [1, 32, 256])
def test_the_text_model_is_copied_out_of_a_combined_file(tmp_path, alignment):
    metadata = LLAMA | {"tokens": ["a", "b"]}
    text = {"token_embd.weight": np.ones((3, 5), np.float32), "values.weight": np.arange(7, dtype=np.float32)}
    encoders = {name: np.ones(9, np.float32) for name in ("v.blk.0.weight", "mm.0.weight", "a.conv.weight")}
    blob = gguf_bytes({"general.alignment": alignment} | metadata, encoders | text)
    model = resolve(write_files(tmp_path, {"blob": blob}) / "blob")
    make_loadable(model, tmp_path / "copy", Reporter(), preview=False, require_room=None)
    assert (tmp_path / "copy").read_bytes() == gguf_bytes(metadata, text)
