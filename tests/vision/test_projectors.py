"""What is learnt, and refused, from the headers of a projector and its model."""

import numpy as np
import pytest

from gguf2ir.errors import SourceError, UnsupportedModelError
from gguf2ir.source import open_gguf
from gguf2ir.vision.projector import describe_projector
from tests.support.gguf_bytes import gguf_bytes
from tests.support.tiny_architectures import WIDTH
from tests.support.tiny_projectors import write_tiny_projector

AUDIO = {"clip.has_audio_encoder": True}


@pytest.fixture
def describe(tmp_path):
    def describe(kind, architecture, model=None, tokens=("<img>", "</img>", "<fake_token_around_image>"), **options):
        settings = {
            f"{architecture}.{key}": value for key, value in ({"embedding_length": WIDTH} | (model or {})).items()
        }
        metadata = {"general.architecture": architecture, "tokenizer.ggml.tokens": list(tokens), **settings}
        (tmp_path / "model.gguf").write_bytes(gguf_bytes(metadata))
        path = write_tiny_projector(tmp_path / "mmproj.gguf", kind, **options)
        with open_gguf(path) as file, open_gguf(tmp_path / "model.gguf") as language:
            return describe_projector(file, language)

    return describe


@pytest.mark.parametrize(
    ("kind", "architecture", "model_type"),
    [
        ("gemma3", "gemma3", "gemma3"),
        ("internvl", "qwen3", "internvl_chat"),
        ("mlp", "llama", "llava"),
        ("idefics3", "llama", "llava"),
        ("qwen2vl_merger", "qwen2vl", "qwen2_vl"),
        ("qwen2.5vl_merger", "qwen2vl", "qwen2_5_vl"),
        ("qwen3vl_merger", "qwen3vlmoe", "qwen3_vl"),
        ("qwen3vl_merger", "qwen35", "qwen3_5"),
        ("qwen3vl_merger", "qwen35moe", "qwen3_5_moe"),
        ("gemma4v", "gemma4", "gemma4"),
        ("gemma4uv", "gemma4", "gemma4_unified"),
    ],
)
def test_genai_s_model_type(describe, kind, architecture, model_type):
    assert describe(kind, architecture).model_type == model_type


def test_the_description(describe):
    facts = describe("gemma3", "gemma3").describe()
    assert [facts[key] for key in ("type", "layers", "patch_size", "image_size", "tokens")] == [
        "gemma3",
        2,
        4,
        32,
        [16, 16],
    ]
    limits = {"image_min_pixels": 640, "image_max_pixels": 6400}
    assert describe("qwen3vl_merger", "qwen35", settings=limits).describe()["tokens"] == [10, 100]


def test_a_photograph_gets_no_more_tokens_than_fit_in_memory(describe):
    projector = describe("qwen3vl_merger", "qwen35", settings={"image_max_pixels": 16384 * 8**2})
    assert projector.token_range == (8, 4096)
    assert ["allows 16384" in notice for notice in projector.notices] == [True]


@pytest.mark.parametrize(("width", "is_two_way"), [(1536, False), (2560, False), (2816, True)])
def test_the_small_gemma_4_models_read_an_image_causally(describe, width, is_two_way):
    assert describe("gemma4v", "gemma4", {"embedding_length": width}, width=width).contract.token_types is is_two_way


def test_sound_is_left_out_with_a_notice(describe):
    """Such a file has a type for each sense."""
    types = {"clip.projector_type": "", "projector_type": "gemma4v", "clip.audio.projector_type": "gemma4a"}
    projector = describe("gemma4v", "gemma4", settings=AUDIO | types, tensors={"a.conv1d.weight": np.ones(9, "f4")})
    assert ["sound is left out" in notice for notice in projector.notices] == [True]
    assert projector.describe()["parameters"] == describe("gemma4v", "gemma4").describe()["parameters"]


@pytest.mark.parametrize(
    ("kind", "architecture", "options", "reason"),
    [
        ("mlp", "llama", {"settings": {"clip.projector_type": "pixtral"}}, "of type 'pixtral'"),
        ("mlp", "llama", {"settings": {"image_grid_pinpoints": [16, 32]}}, "LLaVA-NeXT"),
        ("mlp", "llama", {"settings": AUDIO | {"clip.has_vision_encoder": False}}, "is for sound"),
        ("mlp", "llama", {"settings": {"clip.has_vision_encoder": False}}, "not in llama.cpp's format"),
        ("gemma3", "gemma3", {"width": 128}, "another model .* 128 values, and the model's 256"),
        ("gemma3", "llama", {}, "another model .* does not go with 'llama'"),
        ("mlp", "qwen2vl", {}, "another model .* does not go with 'qwen2vl'"),
        ("qwen3vl_merger", "qwen35", {"deepstack": 2}, "another model .* 2 deepstack layers"),
        ("internvl", "qwen2", {"tokens": ["a"]}, "another model .* no token <img>"),
    ],
)
def test_refusals_name_the_cause_and_the_way_out(describe, kind, architecture, options, reason):
    with pytest.raises(UnsupportedModelError, match=f"{reason}.*text model still exports"):
        describe(kind, architecture, **options)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("patch_size", 0),
        ("image_size", "big"),
        ("image_size", 2**31),
        ("image_std", [0.0, 1.0, 1.0]),
        ("image_mean", [0.5]),
    ],
)
def test_a_damaged_header(describe, key, value):
    with pytest.raises(SourceError, match=rf"no valid clip\.vision\.{key}"):
        describe("gemma3", "gemma3", settings={key: value})


def test_a_model_in_place_of_the_projector(tiny_gguf):
    with open_gguf(tiny_gguf) as model, pytest.raises(SourceError, match="is no projector"):
        describe_projector(model, model)
