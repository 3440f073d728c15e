import json

import gguf
import numpy as np
import openvino_genai
import pytest

import gguf2ir
from gguf2ir.llama.vocabulary import token_roles
from gguf2ir.tokenizer.sampling import at_temperature
from tests.support.tiny_architectures import WIDTH
from tests.support.tiny_models import VOCABULARY, write_tiny_model
from tests.tokenizer.vocabularies import END_OF_TURN, EOS, NORMAL, SPECIAL_TOKENS, bpe, wordpiece

TEMPLATE = "tokenizer.chat_template"


def loaded(exported):
    return openvino_genai.GenerationConfig(exported.folder / "generation_config.json")


def test_every_end_of_generation_token_stops(oracle, export):
    ids = list(SPECIAL_TOKENS).index
    config = loaded(export(oracle(bpe(), eos_token_id=END_OF_TURN, eom_token_id=ids("<mask>"))))
    assert config.eos_token_id == END_OF_TURN
    assert config.stop_token_ids == {EOS, END_OF_TURN, ids("<|endoftext|>"), ids("<mask>")}


SAMPLED = {"do_sample": True, "temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05}  # llama.cpp's defaults


@pytest.mark.parametrize(
    ("settings", "overrides", "expected"),
    [
        ({}, {}, {}),
        ({"temp": 0.6}, {}, SAMPLED | {"temperature": 0.6}),
        ({"top_k": np.int32(20), "top_p": float("nan")}, {}, SAMPLED | {"top_k": 20}),
        ({"top_k": np.int32(-1), "min_p": 0.0}, {}, {"do_sample": True, "temperature": 0.8, "top_p": 0.95}),
        ({"temp": 0.0, "top_k": 5}, {}, {"do_sample": False}),
        (
            {"temp": 0.7},
            {"temperature": 0.2, "stop_strings": ["x"]},
            SAMPLED | {"temperature": 0.2, "stop_strings": ["x"]},
        ),
        ({"penalty_repeat": 1.1}, {}, {}),
        ({"penalty_repeat": 1.1, "penalty_last_n": 256}, {}, {"repetition_penalty": 1.1}),
        ({"penalty_repeat": 1.1}, {"penalty_last_n": -1}, {"repetition_penalty": 1.1}),
        ({"penalty_repeat": 1.1, "penalty_last_n": 0}, {"presence_penalty": 1.5}, {}),
        ({}, {"presence_penalty": 1.5, "max_new_tokens": 9}, {"presence_penalty": 1.5, "max_new_tokens": 9}),
    ],
)
def test_sampling_defaults(settings, overrides, expected, oracle, export):
    exported = export(
        oracle(bpe(), **{f"general.sampling.{key}": x for key, x in settings.items()}), overrides=overrides
    )
    written = json.loads((exported.folder / "generation_config.json").read_text())
    assert {key: x for key, x in written.items() if not key.endswith(("token_id", "max_length"))} == expected
    loaded(exported).validate()


@pytest.mark.parametrize(
    ("config", "temperature", "added"),
    [
        ({}, None, SAMPLED),
        ({}, 0, {"do_sample": False}),
        ({"do_sample": False}, None, {"do_sample": False}),
        ({"do_sample": False, "top_k": 5}, 2, SAMPLED | {"temperature": 2, "top_k": 5}),
        ({"do_sample": True, "temperature": 0.6}, None, {"do_sample": True}),
    ],
)
def test_a_request_samples_as_llama_server_unless_the_folder_chooses(config, temperature, added):
    assert at_temperature(config, temperature) == added


def test_a_sampler_that_genai_lacks_gives_a_notice(oracle, export):
    notices = export(oracle(bpe(), **{"general.sampling.mirostat": 2, "general.sampling.penalty_repeat": 1.1})).notices
    assert "mirostat" in notices[0]
    assert notices[1].startswith("The repetition penalty of 1.1 is off")


def test_the_token_that_ends_a_turn_in_the_template_stops(oracle, export):
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}<mask>\n{% endfor %}assistant:"
    assert list(SPECIAL_TOKENS).index("<mask>") in loaded(export(oracle(bpe(), **{TEMPLATE: template}))).stop_token_ids


def test_an_ordinary_token_that_llama_cpp_only_guesses_to_be_eos_does_not_stop(oracle, export):
    tokens, types = list(bpe()["tokens"]), bpe()["token_type"].copy()
    tokens[11], types[11] = "word", NORMAL
    exported = export(oracle(bpe(), tokens=tokens, token_type=types, eos_token_id=None))
    assert 11 in exported.llama.call(token_roles).end_of_generation
    assert 11 not in {*loaded(exported).stop_token_ids, exported.genai.get_eos_token_id()}
    assert END_OF_TURN in loaded(exported).stop_token_ids


def test_an_ordinary_character_as_a_stop_token_gives_a_notice(oracle, export):
    (notice,) = export(oracle(bpe(), eos_token_id=bpe()["tokens"].index(","))).notices
    assert notice.startswith("The GGUF names the ordinary token ','")


def test_the_warnings_of_llama_cpp_about_quality_reach_the_user(tmp_path, monkeypatch):
    monkeypatch.setattr(gguf.GGUFWriter, "add_tokenizer_pre", lambda writer, _: writer.add_pad_token_id(10**6))
    source = write_tiny_model(tmp_path / "model.gguf")
    with pytest.warns(UserWarning, match="llama.cpp") as caught:
        gguf2ir.convert(source)
    results = [
        gguf2ir.inspect(source),
        gguf2ir.export(source, tmp_path / "whole", verify=False),
        gguf2ir.export(source, tmp_path / "part", tokenizer_only=True),
    ]
    for first, second in ([str(warning.message) for warning in caught], *(result.notices for result in results)):
        assert "tokenizer.ggml.pre" in first
        assert second.startswith("llama.cpp warns: bad special token: 'tokenizer.ggml.padding_token_id' = 1000000")


def test_a_model_without_an_end_token_is_refused_for_chat_and_otherwise_gets_a_limit(oracle, export):
    metadata = wordpiece()
    metadata = metadata | {"tokens": [f"[{i}]" if i < 7 else x for i, x in enumerate(metadata["tokens"])]}
    with pytest.raises(gguf2ir.SourceError, match="No answer would ever end"):
        export(oracle(metadata, **{TEMPLATE: "chatml"}))
    exported = export(oracle(metadata))
    assert "no end-of-generation token" in exported.notices[0]
    assert loaded(exported).max_length == 64


@pytest.mark.parametrize("backend", ["SDPA", "PA"])
def test_generate_without_arguments_ends_even_if_the_model_never_does(backend, tmp_path):
    babbler = {"output.weight": np.zeros((VOCABULARY, WIDTH), np.float32)}  # Always token 0.
    source = write_tiny_model(tmp_path / "model.gguf", tensors=babbler)
    folder = gguf2ir.export(source, tmp_path / "out", context_length=60, verify=False).output
    pipeline = openvino_genai.LLMPipeline(folder, "CPU", ATTENTION_BACKEND=backend)
    metrics = pipeline.generate(["Hi"]).perf_metrics
    assert metrics.get_num_input_tokens() + metrics.get_num_generated_tokens() == 60
    assert pipeline.generate(["Hi"], max_new_tokens=70).perf_metrics.get_num_generated_tokens() == 70
