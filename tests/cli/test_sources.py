"""However a model is stored, it gives the same export."""

import json
import os
import stat

import numpy as np
import openvino_genai
import pytest

import gguf2ir
from tests.support.command import refuse
from tests.support.gguf_bytes import contents, edited, gguf_bytes, split_files, write_files
from tests.support.ollama_store import add_ollama_model
from tests.support.tiny_models import write_tiny_model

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
    assert "layout of Ollama's converter" in result.notices[0]
    assert gguf2ir.inspect("ollama:tiny:1b").bits_per_weight == result.bits_per_weight


def test_ollamas_system_prompt_and_stop_token_serve_a_plain_pipeline(store, tmp_path, tiny_gguf):
    add_ollama_model(store, PLACE, model=tiny_gguf.read_bytes(), system=b"Be brief.", params={"stop": ["<|im_start|>"]})
    folder = gguf2ir.export("ollama:tiny:1b", tmp_path / "out", verify=False).output
    pipeline = openvino_genai.LLMPipeline(folder, "CPU")
    prompt = "<|im_start|>system: Be brief.<|im_end|><|im_start|>user: Hi<|im_end|><|im_start|>assistant:"
    (ids,) = pipeline.get_tokenizer().encode(prompt, add_special_tokens=False).input_ids.data
    assert pipeline.generate(["Hi"], max_new_tokens=1).perf_metrics.get_num_input_tokens() == len(ids)
    assert ids[0] in pipeline.get_generation_config().stop_token_ids


@pytest.mark.parametrize(("stored", "top_p"), [({}, 0.9), ({"general.sampling.top_p": 0.5}, 0.5)])
def test_ollamas_messages_and_sampling_defaults_are_kept(store, tmp_path, tiny_gguf, stored, top_p):
    examples = [{"role": "user", "content": "2+2?"}, {"role": "assistant", "content": "It's 4."}]
    metadata, tensors = contents(tiny_gguf)
    add_ollama_model(store, PLACE, model=gguf_bytes(metadata | stored, tensors), system=b"Add.", messages=examples)
    folder = gguf2ir.export("ollama:tiny:1b", tmp_path / "out", tokenizer_only=True).output
    prompt = openvino_genai.Tokenizer(folder).apply_chat_template([{"role": "user", "content": "3+3?"}], False)
    turns = ("system: Add.", "user: 2+2?", "assistant: It's 4.", "user: 3+3?")
    assert prompt == "".join(f"<|im_start|>{turn}<|im_end|>" for turn in turns)
    config = json.loads((folder / "generation_config.json").read_bytes())
    assert [config.get(key) for key in ("do_sample", "temperature", "top_k", "top_p", "min_p")] == [
        True,
        0.8,
        40,
        top_p,
        None,
    ]


def test_ollamas_gpt_oss_gives_the_export_of_llama_cpps(store, tmp_path):
    source = write_tiny_model(tmp_path / "model.gguf", "gpt-oss", settings={"rope.scaling.type": "yarn"})
    metadata, tensors = contents(source)
    metadata = {key.replace("gpt-oss", "gptoss"): value for key, value in metadata.items()}
    del metadata["gptoss.expert_feed_forward_length"], metadata["gptoss.rope.scaling.type"]
    for ours, theirs in {"attn_output": "attn_out", "sinks.weight": "sinks", "post_attention_norm": "ffn_norm"}.items():
        tensors = {name.replace(ours, theirs): tensor for name, tensor in tensors.items()}
    add_ollama_model(store, PLACE, model=gguf_bytes(metadata | {"general.architecture": "gptoss"}, tensors))
    mended, expected = (
        gguf2ir.export("ollama:tiny:1b", tmp_path / "a"),
        gguf2ir.export(source, tmp_path / "b", verify=False),
    )
    assert mended.architecture == "gpt-oss"
    for name in ("openvino_model.xml", "openvino_model.bin"):
        assert (mended.output / name).read_bytes() == (expected.output / name).read_bytes()


def test_ollamas_gemma4_is_tokenized_by_its_merges(store, tmp_path):
    import openvino_genai

    tokens = ["<bos>", "<eos>", "a", "b", "c", "ab", "bc", "▁", *(f"<0x{byte:02X}>" for byte in range(256))]
    vocabulary = {
        "model": "llama",
        "pre": "gemma4",
        "tokens": tokens,
        "merges": ["b c", "a b"],
        "scores": -np.arange(len(tokens), dtype=np.float32),  # As SentencePiece, "ab" would win.
        "token_type": np.array([3, 3] + [1] * 6 + [6] * 256, np.int32),
        "bos_token_id": 0,
        "eos_token_id": 1,
    }
    metadata = {"general.architecture": "gemma4"} | {f"tokenizer.ggml.{key}": item for key, item in vocabulary.items()}
    add_ollama_model(store, PLACE, model=gguf_bytes(metadata, ENCODER))
    result = gguf2ir.export("ollama:tiny:1b", tmp_path / "out", tokenizer_only=True)
    ids = openvino_genai.Tokenizer(result.output).encode("abc").input_ids.data[0]
    assert [tokens[each] for each in ids] == ["<bos>", "a", "bc"]


def test_ollamas_num_ctx_is_the_default_context_length(store, tmp_path, tiny_gguf):
    add_ollama_model(store, PLACE, model=tiny_gguf.read_bytes(), params={"num_ctx": 300})
    result = gguf2ir.export("ollama:tiny:1b", tmp_path / "out", verify=False)
    assert (
        result.context_length
        == json.loads((result.output / "generation_config.json").read_bytes())["max_length"]
        == 300
    )
    assert result.notices == ["ollama:tiny:1b sets a context of 300 tokens; for another, pass --context-length."]
    assert gguf2ir.inspect("ollama:tiny:1b", context_length=700).context_length == 700


def test_a_model_for_another_program_is_not_met_with_an_upgrade(tmp_path):
    write_files(tmp_path, {"speech.gguf": gguf_bytes({"general.architecture": "parakeet"})})
    sentence = refuse("export", tmp_path / "speech.gguf", tmp_path / "out")
    assert sentence.endswith("it is made for a program other than llama.cpp.")
    assert "upgrade" not in sentence


@pytest.mark.parametrize(
    ("metadata", "cause"),
    [
        ({"general.architecture": "imagegen"}, "imagegen"),
        ({"llama.block_count": 0}, "1 to 512 layers"),
        ({"llama.rope.local.freq_base": 1e4}, "would ignore the setting"),
    ],
)
def test_a_file_for_ollamas_own_engine_says_so(store, tmp_path, tiny_gguf, metadata, cause):
    add_ollama_model(store, PLACE, model=edited(tiny_gguf, metadata))
    sentence = refuse("export", "ollama:tiny:1b", tmp_path / "out")
    assert cause in sentence
    assert sentence.endswith("take a GGUF of the same model from the Hub.")
