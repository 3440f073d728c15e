"""Exports in TextRerankPipeline, against llama.cpp."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from openvino_genai import TextRerankPipeline

import gguf2ir
from gguf2ir.lift import lifting
from tests.ecosystem.pooled import llama_scores
from tests.support.sample_encoders import REPOSITORIES, write_sample_encoder
from tests.support.tiny_architectures import WIDTH
from tests.support.tiny_encoders import BERT_RERANKER, RERANKERS, write_tiny_encoder

QUERY = "what is the capital of france?"
DOCUMENTS = ["cats purr.", "paris is the capital of france, and its largest city.", "berlin is in germany."]
IN_F32 = {"INFERENCE_PRECISION_HINT": "f32"}
# The example in the model card of cross-encoder/ms-marco-MiniLM-L6-v2, with the checkpoint's logits.
CARD_QUERY = "How many people live in Berlin?"
CARD_SCORES = {
    "Berlin had a population of 3,520,031 registered inhabitants in an area of 891.82 square kilometers.": 8.607138,
    "Berlin is well known for its museums.": -4.320078,
}


def rerank(folder, side):
    """The pipeline's score for each document, in their own order."""
    config = TextRerankPipeline.Config(top_n=len(DOCUMENTS), padding_side=side)
    pipeline = TextRerankPipeline(folder, "CPU", config, **IN_F32)
    return np.array([score for _, score in sorted(pipeline.rerank(QUERY, DOCUMENTS))])


def logit(probability):
    return np.log(probability / (1 - probability))


@pytest.fixture(scope="module")
def ms_marco(tmp_path_factory):
    return write_sample_encoder(tmp_path_factory.mktemp("ms-marco") / "model.gguf", "rerank")


def checkpoint_of(task):
    return Path(hf_hub_download(REPOSITORIES[task], "model.safetensors"))


def test_ms_marco_is_refused_without_its_pooler(ms_marco, tmp_path):
    with pytest.raises(gguf2ir.UnsupportedModelError, match=r"lacks the pooler.*--checkpoint"):
        gguf2ir.export(ms_marco, tmp_path / "out")


def test_ms_marco_with_its_pooler_gives_the_scores_of_the_checkpoint(ms_marco, tmp_path):
    result = gguf2ir.export(ms_marco, tmp_path / "out", checkpoint=checkpoint_of("rerank"))
    assert (result.task, result.pooling, result.notices) == ("rerank", None, [])
    for options in ({}, {"padding_side": "left"}):
        ranking = sorted(
            TextRerankPipeline(result.output, "CPU", **options, **IN_F32).rerank(CARD_QUERY, list(CARD_SCORES))
        )
        np.testing.assert_allclose(logit(np.array(ranking)[:, 1]), list(CARD_SCORES.values()), atol=5e-3)


def test_the_pooler_of_another_model_is_refused(ms_marco, tmp_path):
    """This one has the same shape."""
    with pytest.raises(gguf2ir.OptionError, match=r"classifier .* is not that of"):
        gguf2ir.export(ms_marco, tmp_path / "out", checkpoint=checkpoint_of("embedding"))


def test_the_check_fails_if_the_document_loses_its_token_type(tmp_path, monkeypatch):
    source = write_tiny_encoder(tmp_path / "model.gguf", BERT_RERANKER)
    gguf2ir.export(source, tmp_path / "right")
    monkeypatch.setattr(lifting, "_add_document_type", lambda graph, lifter: None)
    with pytest.raises(gguf2ir.VerificationError, match="differ from llama"):
        gguf2ir.export(source, tmp_path / "wrong")


@pytest.mark.parametrize("name", RERANKERS)
def test_each_kind_matches_llama_cpp_on_either_padding_side(name, tmp_path):
    source = write_tiny_encoder(tmp_path / "model.gguf", RERANKERS[name])
    template = RERANKERS[name].metadata.get("tokenizer.chat_template.rerank")
    result = gguf2ir.export(source, tmp_path / "out", verify=False)
    assert result.task == "rerank"
    expected = llama_scores(source, QUERY, DOCUMENTS, template)
    for side in ("left", "right"):
        np.testing.assert_allclose(
            logit(rerank(result.output, side)), logit(expected) if template else expected, atol=2e-3
        )


@pytest.mark.parametrize("labels", [["negative", "positive"], ["contradiction", "entailment", "neutral"]])
def test_a_classifier_is_refused(labels, tmp_path):
    head = {"cls.output.weight": (len(labels), WIDTH), "cls.output.bias": (len(labels),)}
    reranker = RERANKERS["xlm-roberta-reranker"]
    classifier = replace(reranker, settings={"classifier.output_labels": labels}, tensors=reranker.tensors | head)
    with pytest.raises(gguf2ir.UnsupportedModelError, match=f"{len(labels)} classes"):
        gguf2ir.export(write_tiny_encoder(tmp_path / "model.gguf", classifier), tmp_path / "out")
