"""The NPU check of a large model runs on a part of it."""

import openvino.opset13 as opset
import pytest

import gguf2ir
from gguf2ir.lower.tensors import ints
from gguf2ir.runtime.export import Export
from gguf2ir.verification import abridged
from tests.support.tiny_architectures import VOCABULARY
from tests.support.tiny_models import write_tiny_model
from tests.verify.conftest import in_process  # noqa: F401 (The limits below do not reach a worker.)

pytestmark = pytest.mark.usefixtures("in_process")


@pytest.fixture(autouse=True)
def every_model_is_large(monkeypatch):
    monkeypatch.setattr(abridged, "_LAYER_BYTES", 0)
    monkeypatch.setattr(abridged, "_LARGE_VOCABULARY", VOCABULARY)
    monkeypatch.setattr(abridged, "_ROWS", 272)


@pytest.mark.parametrize("kind", ["gemma3", "qwen35"])
def test_a_deep_model_passes_with_just_the_tensors_that_its_memory_is_estimated_by(tmp_path, kind):
    source = write_tiny_model(tmp_path / "model.gguf", kind, repeat=8 if kind == "qwen35" else 4)
    result = gguf2ir.export(source, tmp_path / "out", profile="npu-int8", quality="fast")
    assert result.backends["npu"]["properties"] == {}
    export = Export.open(result.output)
    model, kept = abridged.read_model(export), {each["name"] for each in abridged.tensors_kept(export.tensors)}
    every = {each["name"] for each in export.tensors}
    assert kept == every & {node.get_friendly_name() for node in model.get_ops()} != every
    assert model.output(0).partial_shape[-1] == 272


def test_a_fault_of_the_npu_pipeline_is_still_found(tmp_path, monkeypatch):
    in_slots = property(lambda inputs: opset.add(inputs.slots, ints([[1]])))
    monkeypatch.setattr("gguf2ir.lower.inputs.Inputs.tokens_so_far", in_slots)
    source = write_tiny_model(tmp_path / "model.gguf", "gemma3", repeat=4)
    with pytest.raises(gguf2ir.UnsupportedModelError, match="NPU pipeline changes its logits"):
        gguf2ir.export(source, tmp_path / "out", profile="npu-int8", quality="fast")
