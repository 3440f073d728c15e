"""Exports for the CPU and the NPU, loaded the plain way on a machine with a GPU: they are right, or they raise."""

import numpy as np
import openvino as ov
import openvino_genai as genai
import pytest

import gguf2ir
from gguf2ir.npu.properties import for_vlm
from tests.devices.gpu_plugin import on_gpu, why_unavailable
from tests.graph.test_f16_range import LARGE_HIDDEN_LAYER, LIKE_GEMMA_3
from tests.lower.harness import NPU_ON_CPU
from tests.support.tiny_encoders import EMBEDDERS, write_tiny_encoder
from tests.support.tiny_models import write_tiny_model
from tests.vision.pairs import write_pair

FOR_THE_CPU = "exported for the CPU; export with --device GPU"


@pytest.fixture(autouse=True)
def _stand_in():
    if reason := why_unavailable():
        pytest.skip(f"OpenVINO's GPU plugin cannot run here: {reason}")


def outcomes(use, folder, *loads):
    """For each device with its properties, what `use` gives, or the error."""
    found = []
    for device, properties in loads:
        try:
            found.append(use(folder, device, properties))
        except RuntimeError as error:
            found.append(str(error))
    return found


def generated(folder, device, properties):
    pipeline = genai.LLMPipeline(folder, device, **properties)
    return pipeline.generate(ov.Tensor(np.arange(40, 60)[None]), max_new_tokens=8, ignore_eos=True).tokens


def embedded(folder, device, properties):
    return genai.TextEmbeddingPipeline(folder, device, **properties).embed_query("the cat is on the mat")


def described(folder, device, properties):
    image = ov.Tensor(np.random.default_rng(0).integers(256, size=(32, 32, 3), dtype=np.uint8))
    return genai.VLMPipeline(folder, device, **properties).generate("Hi", images=[image], max_new_tokens=4).texts


def compiled_for(path, device, properties):
    return ov.Core().compile_model(path, device, properties).get_property("EXECUTION_DEVICES")


@pytest.mark.parametrize("device", ["CPU", "NPU"])
def test_a_language_model_that_overflows_f16(tmp_path, device):
    source = write_tiny_model(tmp_path / "model.gguf", "gemma3", tensors=LIKE_GEMMA_3 | LARGE_HIDDEN_LAYER)
    folder = gguf2ir.export(source, tmp_path / "out", device=device, quality="fast", verify=False).output
    loads = [("CPU", {}), ("AUTO", {}), *(("GPU", {"ATTENTION_BACKEND": name}) for name in ("PA", "SDPA"))]
    expected, automatic, *errors = on_gpu(outcomes, generated, folder, *loads)
    assert automatic == expected
    assert [f"exported for the {device}; export with --device GPU" in error for error in errors] == [True, True]


def test_an_embedder(tmp_path):
    source = write_tiny_encoder(tmp_path / "model.gguf", EMBEDDERS["nomic-bert"])
    folder = gguf2ir.export(source, tmp_path / "out", verify=False).output
    expected, automatic, error = on_gpu(outcomes, embedded, folder, ("CPU", {}), ("AUTO", {}), ("GPU", {}))
    np.testing.assert_allclose(automatic, expected, atol=1e-2)
    assert FOR_THE_CPU in error


def test_each_model_of_a_folder_with_images(tmp_path):
    folder = write_pair(tmp_path, "qwen3-vl").export(verify=False).output
    models = list(folder.glob("*_model.xml"))
    assert len(models) == 5
    for errors in on_gpu(_compile_each, models):
        assert FOR_THE_CPU in errors[0]


def _compile_each(paths):
    return [outcomes(compiled_for, path, ("GPU", {})) for path in paths]


def test_an_export_for_the_npu_encodes_images_on_the_cpu_and_does_not_load_on_the_gpu(tmp_path):
    folder = write_pair(tmp_path, "llava").export(device="NPU", quality="fast", verify=False).output
    [[encoder], [language]] = on_gpu(
        _compile_each, [folder / f"openvino_{name}_model.xml" for name in ("vision_embeddings", "language")]
    )
    assert FOR_THE_CPU in encoder
    assert "exported for the NPU; export with --device GPU" in language
    on_npu = for_vlm("NPU", NPU_ON_CPU | {"MAX_PROMPT_LEN": 128})
    [texts] = on_gpu(outcomes, described, folder, ("NPU", on_npu))
    assert texts == described(folder, "NPU", on_npu)
