import ctypes
import json
import shutil
import sqlite3
import sys
from contextlib import closing

import jinja2
import numpy as np
import pytest

from gguf2ir import SourceError, UnsupportedModelError
from gguf2ir.source import ChatSettings, ollama, resolve
from tests.support.gguf_bytes import LLAMA, gguf_bytes, write_files
from tests.support.ollama_store import MANIFEST_LIST, add_blob, add_manifest, add_ollama_model, manifest_of

PLACE = "registry.ollama.ai/library/llama3.2/1b"
MODEL = gguf_bytes()


@pytest.fixture
def store(tmp_path, monkeypatch):
    for variable in ("HOME", "USERPROFILE", "LOCALAPPDATA"):
        monkeypatch.setenv(variable, str(tmp_path))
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


def test_the_default_store_is_in_the_home_folder(store, tmp_path, monkeypatch):
    monkeypatch.delenv("OLLAMA_MODELS")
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
                "top_k": 64,
                "repetition_penalty": 1.25,
            },
        ),
        (
            {"temperature": 0, "num_predict": 200, "repeat_last_n": 0},
            {"temperature": 0, "max_new_tokens": 200, "penalty_last_n": 0},
        ),
        (
            {"num_predict": -1, "top_k": 0, "top_p": "high", "min_p": float("nan"), "stop": ["", 3, "\ud800"]},
            {"top_k": 0},
        ),
    ],
)
def test_parameters_become_generation_settings(store, parameters, expected):
    add_ollama_model(store, PLACE, model=MODEL, params=parameters)
    assert resolve("ollama:llama3.2:1b").generation_overrides == expected


def test_the_system_prompt_is_carried_over(store):
    add_ollama_model(store, PLACE, model=MODEL, system="Sois bref, s'il te plaît.".encode())
    assert resolve("ollama:llama3.2:1b").chat.system_prompt == "Sois bref, s'il te plaît."


@pytest.mark.parametrize(("asked", "expected"), [(512, 512), (8192, 2048), (0, None), (-1, None), ("long", None)])
def test_num_ctx_is_limited_to_the_trained_length(store, asked, expected):
    add_ollama_model(store, PLACE, model=gguf_bytes(LLAMA | {"llama.context_length": 2048}), params={"num_ctx": asked})
    assert resolve("ollama:llama3.2:1b").default_context_length == expected


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("<|im_start|>user\n{{ .Prompt }}<|im_end|>\n<|im_start|>assistant\n", "chatml"),
        ("<|im_start|>user<|im_sep|>{{ .Prompt }}<|im_end|><|im_start|>assistant<|im_sep|>", "phi4"),
        ("<|start_header_id|>user<|end_header_id|>\n\n{{ .Prompt }}<|eot_id|>", "llama3"),
        ("<start_of_turn>user\n{{ .Prompt }}<end_of_turn>\n<start_of_turn>model\n", "gemma"),
        ("[INST] <<SYS>>{{ .System }}<</SYS>>\n\n{{ .Prompt }} [/INST]", "llama2-sys-bos"),
        ("[INST] {{ .System }} {{ .Prompt }} [/INST]", "llama2"),
        ("[SYSTEM_PROMPT]{{ .System }}[/SYSTEM_PROMPT][INST]{{ .Prompt }}[/INST]", "mistral-v7-tekken"),
        ("<|user|>\n{{ .Prompt }}<|end|>\n<|assistant|>\n", "phi3"),
        ("@@ Instruction\n{{ .Prompt }}\n\n@@ Response\n", None),
    ],
)
def test_a_go_template_gives_its_format(store, template, expected):
    add_ollama_model(store, PLACE, model=MODEL, template=template.encode())
    assert resolve("ollama:llama3.2:1b").chat == ChatSettings(has_template=True, template=expected)


@pytest.mark.parametrize("messages", [b"no JSON", {"role": "user"}, [{"role": "user", "content": 1}], [{}]])
def test_damaged_messages_are_refused(store, messages):
    add_ollama_model(store, PLACE, model=MODEL, messages=messages)
    with pytest.raises(SourceError, match="not a list of messages"):
        resolve("ollama:llama3.2:1b")


def test_each_format_is_one_of_llama_cpps():
    import llama_cpp

    names = (ctypes.c_char_p * 256)()
    count = llama_cpp.llama_chat_builtin_templates(names, len(names))
    assert set(ollama._CHAT_FORMATS) <= {name.decode() for name in names[:count]}


@pytest.mark.parametrize(("renderer", "expected"), [("qwen3.5", "chatml"), ("glimmer", None)])
def test_a_renderer_counts_before_the_template(store, renderer, expected):
    add_ollama_model(store, PLACE, model=MODEL, template=b"[INST]{{ .Prompt }}[/INST]", config={"renderer": renderer})
    assert resolve("ollama:llama3.2:1b").chat.template == expected


@pytest.mark.parametrize(
    ("tensor", "ending"), [("per_layer_token_embd.weight", ""), ("token_embd.weight", "<|channel>thought\n<channel|>")]
)
def test_gemma4_gets_the_turns_that_ollama_renders(store, tensor, ending):
    model = gguf_bytes(LLAMA, {tensor: np.ones(2, np.float32)})
    add_ollama_model(store, PLACE, model=model, config={"renderer": "gemma4"})
    template = jinja2.Template(resolve("ollama:llama3.2:1b").chat.template, trim_blocks=True, lstrip_blocks=True)
    messages = [{"role": role, "content": f" {role[0]} "} for role in ("system", "user", "assistant", "user")]
    assert template.render(bos_token="<bos>", messages=messages, add_generation_prompt=True) == (
        "<bos><|turn>system\ns<turn|>\n<|turn>user\nu<turn|>\n<|turn>model\na<turn|>\n<|turn>user\nu<turn|>\n"
        f"<|turn>model\n{ending}"
    )


@pytest.mark.parametrize(
    ("metadata", "template"),
    [({"tokenizer.chat_template": "own"}, b"[INST][/INST]"), ({"llama.pooling_type": 1}, b"?"), ({}, b"{{ .Prompt }}")],
)
def test_no_format_is_taken_where_none_is_wanted(store, metadata, template):
    add_ollama_model(store, PLACE, model=gguf_bytes(LLAMA | metadata), template=template)
    assert resolve("ollama:llama3.2:1b").chat == ChatSettings()


@pytest.mark.parametrize(
    ("name", "place"),
    [
        ("llama3.2:1b", "ollama.com/library/llama3.2/1b"),
        ("registry.ollama.ai/library/llama3.2:1b", "ollama.com/library/llama3.2/1b"),
        ("registry.example:5000/team/tuned", "registry.example%3A5000/team/tuned/latest"),
    ],
)
def test_the_newer_layout_counts_before_the_older(store, name, place):
    add_ollama_model(store, PLACE, model=b"stale")
    add_manifest(store, place, manifest_of(store, model=MODEL), "manifests-v2")
    assert resolve(f"ollama:{name}").paths[0].read_bytes() == MODEL


@pytest.mark.parametrize("is_inline", [False, True])
@pytest.mark.parametrize(
    ("pulled", "expected"), [("mlx ggml llamacpp", "llamacpp"), ("mlx ggml", "ggml"), ("mlx", None)]
)
def test_of_a_manifest_list_the_best_runner_that_was_pulled_is_taken(store, is_inline, pulled, expected):
    entries = []
    for runner in ("mlx", "ggml", "llamacpp"):
        manifest = manifest_of(store, model=gguf_bytes(LLAMA | {"general.name": runner}))
        entry = manifest if is_inline else {"digest": add_blob(store, manifest)}
        entries.append({"runner": runner} | (entry if runner in pulled else {"digest": "sha256:" + "0" * 64}))
    add_manifest(
        store, "ollama.com/library/m/latest", {"mediaType": MANIFEST_LIST, "manifests": entries}, "manifests-v2"
    )
    if expected:
        assert resolve("ollama:m").name == expected
    else:
        with pytest.raises(UnsupportedModelError, match="no GGUF"):
            resolve("ollama:m")


@pytest.mark.parametrize("setting", ["elsewhere é #1", "", "unplugged", None])
def test_the_desktop_apps_folder_counts_first_if_it_is_there(store, tmp_path, setting):
    add_ollama_model(store, PLACE, model=MODEL)
    add_ollama_model(tmp_path / "elsewhere é #1", PLACE, model=MODEL)
    places = {"win32": "Ollama", "darwin": "Library/Application Support/Ollama"}
    path = write_files(tmp_path / places.get(sys.platform, ".ollama"), {"db.sqlite": b""}) / "db.sqlite"
    if setting is None:
        path.write_bytes(b"not a database" * 100)
    else:
        with closing(sqlite3.connect(path)) as database, database:
            database.execute("PRAGMA journal_mode = WAL")
            database.execute("CREATE TABLE settings (id INTEGER PRIMARY KEY, models TEXT)")
            database.execute("INSERT INTO settings VALUES (1, ?)", [setting and str(tmp_path / setting)])
    expected = tmp_path / setting if setting == "elsewhere é #1" else store
    assert resolve("ollama:llama3.2:1b").paths[0].is_relative_to(expected)


def test_a_projector_comes_with_its_model(store):
    add_ollama_model(store, PLACE, model=MODEL, projector=b"eyes")
    assert [each.fetch().read_bytes() for each in resolve("ollama:llama3.2:1b").companions("projector")] == [b"eyes"]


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
