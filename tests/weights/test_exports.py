"""Quantized dense, mixture and hybrid models, exported for each device and run."""

import functools

import gguf
import numpy as np
import openvino as ov
import openvino_genai as genai
import pytest

import gguf2ir
from gguf2ir.folder.manifest import read_manifest
from tests.support.tiny_models import write_tiny_model
from tests.weights.files import relative_error
from tests.weights.logits import PROMPT, llama_logits, openvino_logits, take_rounded_weights

NPU_ON_THE_CPU = {"NPUW_DEVICES": "CPU", "MAX_PROMPT_LEN": 64, "MIN_RESPONSE_LEN": 64}
TOLERANCE = 0.003  # against llama.cpp with the export's own weights. test_profiles.py limits their rounding.


@pytest.fixture(scope="module")
def quantized(tmp_path_factory):
    @functools.cache
    def model(kind):
        return write_tiny_model(tmp_path_factory.mktemp(kind) / "model.gguf", kind, "Q4_K_M")

    return model


def with_the_exports_weights(source, kind, folder):
    tensors = gguf.GGUFReader(source).tensors
    values = {tensor.name: gguf.dequantize(tensor.data, tensor.tensor_type) for tensor in tensors}
    floats = write_tiny_model(folder.with_name("floats.gguf"), kind, tensors=values)
    take_rounded_weights(floats, folder / "openvino_model.xml", read_manifest(folder)["tensors"])
    return floats


@pytest.mark.parametrize("device", ["CPU", "GPU", "NPU"])
@pytest.mark.parametrize("kind", ["llama", "qwen3moe", "qwen35"])
def test_each_device_profile_exports_and_runs(tmp_path, quantized, kind, device):
    path = quantized(kind)
    folder = gguf2ir.export(path, tmp_path / "out", device=device, quality="fast", verify=False).output
    logits = openvino_logits(folder / "openvino_model.xml")
    assert relative_error(logits, llama_logits(with_the_exports_weights(path, kind, folder))) < TOLERANCE

    pipeline = (
        genai.LLMPipeline(folder, "NPU", **NPU_ON_THE_CPU) if device == "NPU" else genai.LLMPipeline(folder, "CPU")
    )
    (tokens,) = pipeline.generate(ov.Tensor(np.array([PROMPT])), max_new_tokens=3, ignore_eos=True).tokens
    assert len(tokens) == 3
    assert logits[-1, tokens[0]] > logits[-1].max() - 0.1


@pytest.mark.parametrize("profile", ["cpu", "npu"])
def test_two_exports_are_the_same_bytes(tmp_path, quantized, profile):
    path = quantized("qwen35")
    first, second = (
        gguf2ir.export(path, tmp_path / name, profile=profile, quality="fast", verify=False).output for name in "ab"
    )
    assert {file.name: file.read_bytes() for file in first.iterdir()} == {
        file.name: file.read_bytes() for file in second.iterdir()
    }
