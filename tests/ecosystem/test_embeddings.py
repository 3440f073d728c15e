"""Exports in TextEmbeddingPipeline, against llama.cpp."""

from dataclasses import replace

import numpy as np
import pytest
from openvino_genai import TextEmbeddingPipeline

import gguf2ir
from tests.ecosystem.pooled import llama_embeddings
from tests.support.sample_encoders import write_sample_encoder
from tests.support.tiny_encoders import CLS, EMBEDDERS, LAST, MEAN, Encoder, write_tiny_encoder

POOLINGS = {MEAN: "MEAN", CLS: "CLS", LAST: "LAST_TOKEN"}
TEXTS = ["the cat is on the mat, and the rat is in the hat.", "a", "what is the capital of france?"]
REAL_TEXTS = [*TEXTS, "", "Ünïcode, 東京 and 🙂: 3.14!", "A longer passage about nothing in particular. " * 50]
IN_F32 = {"INFERENCE_PRECISION_HINT": "f32"}


def embed(folder, texts, pooling, properties=IN_F32, **options):
    pooling_type = getattr(TextEmbeddingPipeline.PoolingType, POOLINGS[pooling])
    config = TextEmbeddingPipeline.Config(pooling_type=pooling_type, normalize=False, **options)
    return np.array(TextEmbeddingPipeline(folder, "CPU", config, **properties).embed_documents(texts))


def relative_error(actual, expected):
    return (np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1)).max()


def least_cosine(a, b):
    return ((a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)).min()


@pytest.fixture(scope="module")
def minilm(tmp_path_factory):
    folder = tmp_path_factory.mktemp("minilm")
    source = write_sample_encoder(folder / "model.gguf", "embedding")
    return gguf2ir.export(source, folder / "out"), llama_embeddings(source, REAL_TEXTS, MEAN)


def test_minilm_is_an_embedder_with_mean_pooling(minilm):
    result, _ = minilm
    assert (result.task, result.pooling, result.context_length, result.notices) == ("embedding", "MEAN", 512, [])


def test_minilm_matches_llama_cpp_when_it_is_loaded_the_plain_way(minilm):
    result, expected = minilm
    actual = np.array(TextEmbeddingPipeline(result.output, "CPU").embed_documents(REAL_TEXTS))
    assert least_cosine(actual, expected) >= 0.9999


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("pooling", POOLINGS)
def test_minilm_gives_that_vector_with_any_pooling_type(minilm, pooling, side):
    result, expected = minilm
    assert relative_error(embed(result.output, TEXTS, pooling, padding_side=side), expected[: len(TEXTS)]) < 2e-3


def test_minilm_for_the_npu_has_8_bits(minilm, tmp_path):
    """Its context is shorter than the pipeline's default length, which the NPU could not stop at as it runs."""
    result, expected = minilm
    folder = gguf2ir.export(result.output.with_name("model.gguf"), tmp_path / "out", device="NPU", verify=False).output
    with pytest.raises(RuntimeError, match="limited to 512 tokens"):
        TextEmbeddingPipeline(folder, "NPU", NPUW_DEVICES="CPU")
    pipeline = TextEmbeddingPipeline(folder, "NPU", NPUW_DEVICES="CPU", MAX_PROMPT_LEN=512)
    assert least_cosine(np.array([pipeline.embed_query(text) for text in REAL_TEXTS]), expected) >= 0.995


def test_minilm_matches_llama_cpp_with_static_shapes(minilm):
    result, expected = minilm
    actual = embed(result.output, TEXTS[:1], MEAN, batch_size=1, max_length=64, pad_to_max_length=True)
    assert least_cosine(actual, expected[:1]) >= 0.9999


def test_a_text_beyond_the_context_is_cut(minilm):
    result, _ = minilm
    too_long, fitting = embed(result.output, ["word " * 510 + "other " * 300, "word " * 510], MEAN)
    np.testing.assert_allclose(too_long, fitting, atol=1e-5)


@pytest.mark.parametrize("name", EMBEDDERS)
def test_each_kind_matches_llama_cpp_on_either_padding_side(name, tmp_path):
    encoder = EMBEDDERS[name]
    source = write_tiny_encoder(tmp_path / "model.gguf", encoder)
    result = gguf2ir.export(source, tmp_path / "out", verify=False)
    assert (result.task, result.pooling) == ("embedding", POOLINGS[encoder.pooling])
    expected = llama_embeddings(source, TEXTS, encoder.pooling)
    for pooling, side in ((CLS, "left"), (MEAN, "right")):
        # ggml looks GELU up in a table of 16-bit floats.
        assert relative_error(embed(result.output, TEXTS, pooling, padding_side=side), expected) < 1e-3


@pytest.mark.parametrize("name", ["modern-bert", "qwen3"])
def test_the_npu_pipeline_loaded_the_plain_way_is_right_or_raises(name, tmp_path):
    """It takes one text at a time, of up to 1,024 tokens, and cuts none that the model could read."""
    encoder = replace(EMBEDDERS[name], settings={"context_length": 2048})
    source = write_tiny_encoder(tmp_path / "model.gguf", encoder)
    (profile := tmp_path / "exact.toml").write_text('version = 1\nextends = "cpu"\ndevice = "NPU"\n')
    folder = gguf2ir.export(source, tmp_path / "out", profile=profile, verify=False).output
    pipeline = TextEmbeddingPipeline(folder, "NPU", NPUW_DEVICES="CPU")
    texts = ["a", "x" * 520 + "the end counts too " * 20]
    actual = np.array([pipeline.embed_query(text) for text in texts])
    assert least_cosine(actual, llama_embeddings(source, texts, encoder.pooling)) >= 0.9999
    with pytest.raises(RuntimeError, match="longer than"):
        pipeline.embed_query("x" * 1100)
    with pytest.raises(RuntimeError, match="batch size 1"):
        pipeline.embed_documents(TEXTS)


def test_a_convolution_that_looks_ahead_is_refused(tmp_path):
    source = write_tiny_encoder(tmp_path / "model.gguf", Encoder("lfm2", CLS, {"attention.causal": False}))
    with pytest.raises(gguf2ir.UnsupportedModelError, match="SSM_CONV"):
        gguf2ir.export(source, tmp_path / "out")
