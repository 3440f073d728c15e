"""Exports in TextRerankPipeline, against llama.cpp."""

from dataclasses import replace

import numpy as np
import pytest
from openvino_genai import TextRerankPipeline

import gguf2ir
from tests.ecosystem.pooled import llama_scores
from tests.support.sample_encoders import write_sample_encoder
from tests.support.tiny_architectures import WIDTH
from tests.support.tiny_encoders import RERANKERS, write_tiny_encoder

QUERY = "what is the capital of france?"
DOCUMENTS = ["cats purr.", "paris is the capital of france, and its largest city.", "berlin is in germany."]


def rerank(folder, side):
    """The pipeline's score for each document, in their own order."""
    config = TextRerankPipeline.Config(top_n=len(DOCUMENTS), padding_side=side)
    pipeline = TextRerankPipeline(folder, "CPU", config, INFERENCE_PRECISION_HINT="f32")
    return np.array([score for _, score in sorted(pipeline.rerank(QUERY, DOCUMENTS))])


def logit(probability):
    return np.log(probability / (1 - probability))


def test_ms_marco_gives_the_scores_of_llama_cpp(tmp_path):
    source = write_sample_encoder(tmp_path / "model.gguf", "rerank")
    result = gguf2ir.export(source, tmp_path / "out")
    assert (result.task, result.pooling) == ("rerank", None)
    assert any("original checkpoint" in notice for notice in result.notices)
    expected = llama_scores(source, QUERY, DOCUMENTS)
    for side in ("left", "right"):
        np.testing.assert_allclose(logit(rerank(result.output, side)), expected, atol=1e-3)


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
