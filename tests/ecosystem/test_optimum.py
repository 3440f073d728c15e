"""Exports in Optimum, which needs PyTorch: set GGUF2IR_OPTIMUM_PYTHON to an interpreter that has optimum-intel."""

import json
import os
import subprocess
from pathlib import Path

import openvino_genai as genai
import pytest

import gguf2ir
from tests.support.tiny_architectures import ARCHITECTURES
from tests.support.tiny_models import write_tiny_model

PYTHON = os.environ.get("GGUF2IR_OPTIMUM_PYTHON")
pytestmark = pytest.mark.skipif(not PYTHON, reason="GGUF2IR_OPTIMUM_PYTHON is not set")

PROMPTS = ["What is the capital of France?", "Hello"]
NEW_TOKENS = 16
IN_F32 = {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": "0"}
KINDS = [kind for kind in ARCHITECTURES if kind != "bert"]


@pytest.fixture(scope="module")
def folders(exported, tmp_path_factory):
    root = tmp_path_factory.mktemp("optimum")
    models = {kind: write_tiny_model(root / f"{kind}.gguf", kind) for kind in KINDS}
    tiny = {kind: gguf2ir.export(path, root / kind, verify=False).output for kind, path in models.items()}
    return tiny | {"smollm2": exported()}


@pytest.fixture(scope="module")
def outcomes(folders):
    """All jobs share one process, as importing Optimum takes longer than any of them."""
    job = {"prompts": PROMPTS, "new_tokens": NEW_TOKENS, "properties": IN_F32}
    jobs = {name: job | {"folder": str(folder)} for name, folder in folders.items()}
    command = [PYTHON, "-P", Path(__file__).with_name("in_optimum.py")]
    printed = subprocess.run(command, input=json.dumps(jobs), stdout=subprocess.PIPE, text=True, check=True).stdout
    return json.loads(printed.splitlines()[-1])


def pipeline_texts(folder):
    pipeline = genai.LLMPipeline(folder, "CPU", ATTENTION_BACKEND="SDPA", **IN_F32)
    return [str(pipeline.generate(prompt, max_new_tokens=NEW_TOKENS, do_sample=False)) for prompt in PROMPTS]


@pytest.mark.parametrize("name", ["smollm2", *KINDS])
def test_a_padded_batch_gives_the_text_of_llm_pipeline(name, folders, outcomes):
    assert outcomes[name] == pipeline_texts(folders[name])
