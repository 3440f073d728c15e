"""Folders for VLMPipeline on OpenVINO's GPU plugin, and in Intel's NPU compiler."""

import openvino_genai as genai
import pytest

from tests.devices.gpu_plugin import on_gpu, why_unavailable
from tests.vision.pairs import TWO_IMAGES, answers, write_pair
from tools.npu_compiler import compile_for_npu, why_absent

IN_F16 = 0.05  # in log probability


def answers_on_gpu(folder, pair):
    return list(answers(genai.VLMPipeline(folder, "GPU"), pair, "Only some text", TWO_IMAGES))


@pytest.mark.thorough
def test_the_pipeline_on_the_gpu(tmp_path):
    if reason := why_unavailable():
        pytest.skip(f"OpenVINO's GPU plugin cannot run here: {reason}")
    (profile := tmp_path / "exact.toml").write_text('version = 1\nextends = "cpu"\ndevice = "GPU"\n')
    pair = write_pair(tmp_path, "qwen3-vl")
    folder = pair.export(profile=profile, verify=False).output
    pair.assert_as_libmtmd(*on_gpu(answers_on_gpu, folder, pair), tolerance=IN_F16)


@pytest.mark.skipif(bool(why_absent()), reason=str(why_absent()))
def test_the_language_model_compiles_for_the_npu(tmp_path):
    folder = write_pair(tmp_path, "gemma3").export(device="NPU", verify=False).output
    assert compile_for_npu(folder, "5010").error == ""
