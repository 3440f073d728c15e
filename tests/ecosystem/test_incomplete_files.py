"""Embedders and rerankers whose GGUF lacks their pooling or their head."""

import numpy as np
import pytest
from openvino_genai import TextEmbeddingPipeline
from safetensors.numpy import save

import gguf2ir
from tests.ecosystem.pooled import llama_embeddings
from tests.support.tiny_architectures import WIDTH
from tests.support.tiny_encoders import CLS, LAST, MEAN, RANK, RERANKERS, Encoder, write_tiny_encoder

TEXTS = ["the cat is on the mat.", "a"]
SCORE = {"cls.output.weight": (1, WIDTH), "cls.output.bias": (1,)}


def decoder(pooling=None, **general):
    return Encoder("qwen3", pooling, metadata={f"general.{key}": value for key, value in general.items()})


@pytest.mark.parametrize(
    ("encoder", "message"),
    [
        (Encoder("bert", None), "is an encoder.*--pooling mean, cls or last"),
        (decoder(tags=["transformers", "sentence-similarity"]), "as an embedder.*--pooling mean"),
        (decoder(name="Qwen3-Embedding-0.6B"), "as an embedder.*--pooling mean"),
        (decoder(tags=["sentence-transformers", "text-ranking"]), "as a reranker.*lacks the scoring head"),
        (decoder(name="Qwen3 Reranker 0.6B"), "as a reranker.*lacks the scoring head"),
        (decoder(RANK), "is a reranker.*lacks the scoring head"),
        (Encoder("bert", None, tensors=SCORE), "lacks the pooler.*--checkpoint"),
        (
            Encoder("jina-bert-v2", None, tensors={"cls.weight": (1, WIDTH), "cls.bias": (1,)}),
            "lacks the pooler.*no place",
        ),
    ],
)
def test_it_is_refused_with_what_it_lacks(tmp_path, encoder, message):
    with pytest.raises(gguf2ir.UnsupportedModelError, match=message):
        gguf2ir.export(write_tiny_encoder(tmp_path / "model.gguf", encoder), tmp_path / "out")


@pytest.mark.parametrize(
    ("encoder", "pooling"),
    [
        (decoder(name="openPangu-Embedded-1B"), None),
        (decoder(tags=["feature-extraction", "text-generation"]), None),
        (decoder(name="Embedding tutor", tags=["sentence-similarity"]), "none"),
    ],
)
def test_a_chat_model_stays_one(tmp_path, encoder, pooling):
    source = write_tiny_encoder(tmp_path / "model.gguf", encoder)
    assert gguf2ir.export(source, tmp_path / "out", pooling=pooling, verify=False).task == "text-generation"


@pytest.mark.parametrize(
    ("encoder", "option", "pooling"),
    [(Encoder("bert", None), "mean", MEAN), (Encoder("bert", MEAN), "cls", CLS), (decoder(), "last", LAST)],
    ids=["unstated", "misstated", "decoder"],
)
def test_the_option_gives_the_pooling(tmp_path, encoder, option, pooling):
    source = write_tiny_encoder(tmp_path / "model.gguf", encoder)
    folder = gguf2ir.export(source, tmp_path / "out", pooling=option).output
    pipeline = TextEmbeddingPipeline(folder, "CPU", normalize=False, INFERENCE_PRECISION_HINT="f32")
    np.testing.assert_allclose(pipeline.embed_documents(TEXTS), llama_embeddings(source, TEXTS, pooling), atol=2e-3)


def test_a_reranker_takes_no_pooling(tmp_path):
    source = write_tiny_encoder(tmp_path / "model.gguf", RERANKERS["qwen3-reranker"])
    with pytest.raises(gguf2ir.OptionError, match="leave out --pooling"):
        gguf2ir.export(source, tmp_path / "out", pooling="last")


@pytest.mark.parametrize(
    ("tensors", "content", "message"),
    [
        (SCORE, b"version https://git-lfs", "not a whole safetensors file"),
        (SCORE, save({"bert.pooler.dense.weight": np.zeros((2, 2), "f4")}), "has no pooler.dense.weight of the shape"),
        (SCORE, save({"pooler.dense.weight": np.zeros((WIDTH, WIDTH), "i1")}), "has the type I8"),
        ({}, save({}), "leave out --checkpoint"),
    ],
    ids=["pointer", "shape", "type", "embedder"],
)
def test_a_checkpoint_that_does_not_fit_is_refused(tmp_path, tensors, content, message):
    source = write_tiny_encoder(tmp_path / "model.gguf", Encoder("bert", MEAN, tensors=tensors))
    (checkpoint := tmp_path / "model.safetensors").write_bytes(content)
    with pytest.raises(gguf2ir.OptionError, match=message):
        gguf2ir.export(source, tmp_path / "out", checkpoint=checkpoint)
