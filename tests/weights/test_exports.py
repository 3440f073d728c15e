"""Quantized dense, mixture and hybrid models, exported for each device and run."""

import functools

import numpy as np
import openvino as ov
import openvino_genai as genai
import pytest

import gguf2ir
from tests.support.tiny_models import write_tiny_model
from tests.weights.files import relative_error
from tests.weights.logits import PROMPT, llama_logits, openvino_logits

NPU_ON_THE_CPU = {"NPUW_DEVICES": "CPU", "MAX_PROMPT_LEN": 64, "MIN_RESPONSE_LEN": 64}
# Random weights take rounding far worse than trained ones. Unrelated logits would lie 1.4 apart.
TOLERANCES = {"CPU": 0.003, "GPU": 0.35, "NPU": 0.6}


@pytest.fixture(scope="module")
def quantized(tmp_path_factory):
    @functools.cache
    def model(kind):
        path = write_tiny_model(tmp_path_factory.mktemp(kind) / "model.gguf", kind, "Q4_K_M")
        return path, llama_logits(path)

    return model


@pytest.mark.parametrize("device", TOLERANCES)
@pytest.mark.parametrize("kind", ["llama", "qwen3moe", "qwen35"])
def test_each_device_profile_exports_and_runs(tmp_path, quantized, kind, device):
    path, expected = quantized(kind)
    folder = gguf2ir.export(path, tmp_path / "out", device=device, quality="fast", verify=False).output
    logits = openvino_logits(folder / "openvino_model.xml")
    assert relative_error(logits, expected) < TOLERANCES[device]

    pipeline = (
        genai.LLMPipeline(folder, "NPU", **NPU_ON_THE_CPU) if device == "NPU" else genai.LLMPipeline(folder, "CPU")
    )
    (tokens,) = pipeline.generate(ov.Tensor(np.array([PROMPT])), max_new_tokens=3, ignore_eos=True).tokens
    assert len(tokens) == 3
    assert logits[-1, tokens[0]] > logits[-1].max() - 0.1


@pytest.mark.parametrize("profile", ["cpu", "npu"])
def test_two_exports_are_the_same_bytes(tmp_path, quantized, profile):
    path, _ = quantized("qwen35")
    first, second = (
        gguf2ir.export(path, tmp_path / name, profile=profile, quality="fast", verify=False).output for name in "ab"
    )
    assert {file.name: file.read_bytes() for file in first.iterdir()} == {
        file.name: file.read_bytes() for file in second.iterdir()
    }
