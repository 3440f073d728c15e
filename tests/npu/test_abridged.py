"""The NPU check of a large model runs on a part of it."""

import math

import numpy as np
import openvino as ov
import openvino.opset13 as opset
import pytest

import gguf2ir
from gguf2ir.lower.tensors import ints
from gguf2ir.runtime.export import Export
from gguf2ir.verification import abridged
from tests.support.tiny_architectures import EXPERTS, VOCABULARY, WIDTH
from tests.support.tiny_models import write_tiny_model
from tests.verify.conftest import in_process  # noqa: F401 (The limits below do not reach a worker.)

pytestmark = pytest.mark.usefixtures("in_process")


@pytest.fixture(autouse=True)
def every_model_is_large(monkeypatch):
    monkeypatch.setattr(abridged, "_LAYER_WEIGHTS", 0)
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


@pytest.mark.parametrize(
    ("kind", "profile"),
    [("qwen3moe", "npu"), ("gpt-oss", "npu"), ("phi3", "npu-cw"), ("gpt2", "npu-cw"), ("llama4", "npu-cw")],
)
def test_every_feed_forward_block_is_narrowed_as_estimated_and_every_node_stays(tmp_path, kind, profile):
    source = write_tiny_model(tmp_path / "model.gguf", kind)
    export = Export.open(gguf2ir.export(source, tmp_path / "out", profile=profile, quality="fast", verify=False).output)
    model, whole = abridged.read_model(export), {each["name"]: each for each in export.tensors}
    sizes = {
        node.get_friendly_name(): math.prod(node.shape)
        for node in model.get_ops()
        if node.get_type_name() == "Constant"
    }
    for each in abridged.tensors_kept(export.tensors):
        assert sizes[each["name"]] == math.prod(each["shape"])
        if {"feed_forward", "expert"} & {*each["roles"]}:
            assert each["bytes"] < whole[each["name"]]["bytes"]
    assert computing(model) == computing(ov.Core().read_model(export.model_path))


def computing(model):
    return {node.get_friendly_name() for node in model.get_ops() if node.get_type_name() != "Constant"}


def test_a_block_in_groups_keeps_several(tmp_path):
    shapes = {"gate": (1024, WIDTH), "up": (1024, WIDTH), "down": (WIDTH, 1024)}
    tensors = {f"blk.{layer}.ffn_{name}.weight": shape for name, shape in shapes.items() for layer in (0, 1)}
    source = write_tiny_model(tmp_path / "model.gguf", settings={"feed_forward_length": 1024}, tensors=tensors)
    export = Export.open(gguf2ir.export(source, tmp_path / "out", device="NPU", quality="fast", verify=False).output)
    nodes = {node.get_friendly_name(): node for node in abridged.read_model(export).get_ops()}
    assert list(nodes["blk.1.ffn_down.weight"].shape) == [WIDTH, 3, 128]  # Two groups would be as wide as the model.


def test_a_pipeline_that_takes_the_wrong_experts_is_still_found(tmp_path, monkeypatch):
    compile_model = ov.Core.compile_model

    def with_experts_reversed(core, model, device, *arguments):
        for node in model.get_ops() if device == "NPU" else ():
            if node.get_friendly_name() == "blk.1.ffn_down_exps.weight":
                codes = ov.Tensor(node.get_element_type(), node.shape)
                codes.data[:] = np.flip(node.data.reshape(EXPERTS, -1), 0).ravel()
                node.output(0).replace(ov.op.Constant(codes).output(0))
        return compile_model(core, model, device, *arguments)

    source = write_tiny_model(tmp_path / "model.gguf", "qwen3moe")
    gguf2ir.export(source, tmp_path / "right", device="NPU", quality="fast")
    monkeypatch.setattr(ov.Core, "compile_model", with_experts_reversed)
    with pytest.raises(gguf2ir.UnsupportedModelError, match="NPU pipeline changes its logits"):
        gguf2ir.export(source, tmp_path / "out", device="NPU", quality="fast")
