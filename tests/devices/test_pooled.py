"""Embedders and rerankers, loaded the plain way on OpenVINO's GPU plugin, and in Intel's NPU compiler."""

from dataclasses import replace

import numpy as np
import openvino_genai as genai
import pytest

import gguf2ir
from tests.devices.gpu_plugin import on_gpu, why_unavailable
from tests.support.tiny_encoders import BERT_RERANKER, EMBEDDERS, write_tiny_encoder
from tools.npu_compiler import why_absent, windows_python

TEXTS = ["the cat is on the mat.", "a", "what is that?"]
# TextEmbeddingPipeline compiles with these properties, and then asks for a request, which needs a real NPU.
_COMPILE = """
import sys, openvino as ov
from gguf2ir.npu.properties import for_absent_npu, pipeline
properties = pipeline(64, 64) | {"NPUW_LLM_SHARED_HEAD": "NO", "NPUW_TEXT_EMBED": "YES"} | for_absent_npu("4000")
ov.Core().compile_model(ov.Core().read_model(sys.argv[1] + "/openvino_model.xml"), "NPU", properties)
"""


def vectors_and_logits(embedder, reranker, device):
    scores = np.array(sorted(genai.TextRerankPipeline(reranker, device).rerank("where is the cat?", TEXTS)))[:, 1]
    return np.array(genai.TextEmbeddingPipeline(embedder, device).embed_documents(TEXTS)), np.log(scores / (1 - scores))


def export(folder, encoder, device):
    source = write_tiny_encoder(folder.with_suffix(".gguf"), encoder)
    return gguf2ir.export(source, folder, device=device, verify=False).output


def test_on_the_gpu_with_scores_whose_sigmoid_f16_rounds_to_one(tmp_path):
    if reason := why_unavailable():
        pytest.skip(f"OpenVINO's GPU plugin cannot run here: {reason}")
    sure = replace(BERT_RERANKER, tensors=BERT_RERANKER.tensors | {"cls.output.bias": np.float32([10])})
    folders = export(tmp_path / "embedder", EMBEDDERS["bert"], "GPU"), export(tmp_path / "reranker", sure, "GPU")
    (vectors, logits), expected = on_gpu(vectors_and_logits, *folders, "GPU"), vectors_and_logits(*folders, "CPU")
    assert (vectors * expected[0]).sum(1).min() > 0.999
    np.testing.assert_allclose(logits, expected[1], atol=0.05)


@pytest.mark.skipif(bool(why_absent()), reason=str(why_absent()))
def test_an_embedder_compiles_for_the_npu(tmp_path):
    done = windows_python("-c", _COMPILE, export(tmp_path / "out", EMBEDDERS["modern-bert"], "NPU"))
    assert done.returncode == 0, done.stderr
