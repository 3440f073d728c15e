"""The NPU pipeline runs only the chosen experts. With NPUW_DEVICES alone, it acts as with an older driver."""

import numpy as np
import openvino as ov
import openvino.opset13 as opset
import pytest

import gguf2ir
from gguf2ir.lower.npu.routing import LEAST_WEIGHT, through_known_router
from gguf2ir.lower.tensors import floats, ints
from gguf2ir.npu.properties import COMPRESSED_WEIGHTS, ON_THE_CPU, pipeline
from gguf2ir.verification.runners import step
from tests.conformance import zoo
from tests.lower.harness import EXACT, Pair, errors, tokens
from tests.support.tiny_architectures import EXPERTS
from tests.support.tiny_models import write_tiny_model

LAYERS = 6


def logits(model, device, properties, text):
    """After a prompt, and after each of three more tokens."""
    request, start = ov.Core().compile_model(model, device, properties).create_infer_request(), len(text) - 3
    spans = [(0, start), *((place, place + 1) for place in range(start, len(text)))]
    return np.array([step(request, text[first:end], first)[0][0, -1] for first, end in spans])


def with_nan_in_first_experts(model):
    for node in model.get_ops():
        if node.get_friendly_name().endswith("down_exps.weight/scales"):
            scales = node.data.copy()
            scales[0] = np.nan
            node.output(0).replace(opset.constant(scales).output(0))
    return model


@pytest.mark.parametrize(("profile", "driver"), [("npu", {}), ("npu-int8", COMPRESSED_WEIGHTS)])
def test_an_unchosen_expert_is_skipped_although_a_chosen_one_has_almost_no_weight(tmp_path, profile, driver):
    """The routers' biases rule out the first expert, and give the second all but 1e-13 of the weight."""
    bias = np.array([-100, 30, *[0] * (EXPERTS - 2)], np.float32)
    biases = {f"blk.{layer}.ffn_gate_inp.bias": bias for layer in range(LAYERS)}
    source = write_tiny_model(tmp_path / "model.gguf", "gpt-oss", repeat=LAYERS // 2, tensors=biases)
    folder = gguf2ir.export(source, tmp_path / "out", profile=profile, quality="fast", verify=False).output
    path, text = folder / "openvino_model.xml", tokens(24)
    expected = logits(path, "CPU", EXACT, text)
    settings = pipeline(64, 64) | ON_THE_CPU | {"DYNAMIC_QUANTIZATION_GROUP_SIZE": 0} | driver
    found = logits(with_nan_in_first_experts(ov.Core().read_model(path)), "NPU", settings, text)
    assert errors(expected, found).max() < 1e-3
    if profile == "npu-int8":
        pair = Pair(source, folder, None, [])
        assert errors(pair.expected(text)[0][-4:], expected).max() < 1e-2
        assert pair.regrets(pair.pipeline("pa"), text).max() < 0.2  # of int8; a wrong token has about 3
    # On the CPU too, they stay sparse and compressed.
    nodes = ov.Core().compile_model(path, "CPU", EXACT).get_runtime_model().get_ops()
    products = [node for node in nodes if node.get_rt_info()["layerType"].astype(str) == "GatherMatmul"]
    assert len(products) == 2 * LAYERS
    assert all(node.get_input_element_type(1).is_integral() for node in products)


def test_the_known_router_keeps_weights_of_any_size_and_sign_and_always_chooses_as_many():
    ids = np.array([[5, 1, 2], [0, 3, 4], [2, 2, 0], [1, 4, 3], [0, 1, 2]])
    weights = np.array([[0.5, 0.3, 0.2], [40, -7, 1e-9], [0.2, 0.3, 0.5], [3e-4, 2e-5, 1e-6], [0, 0, 0]])
    zeros = floats(np.zeros((len(ids), 6)))
    spread = opset.scatter_elements_update(zeros, ints(ids), floats(weights), ints(1), reduction="sum")
    outputs = [spread, *through_known_router("block", spread, ints(ids), zeros, 6, 3)]
    model = ov.Model([each.output(0) for each in outputs], [])
    expected, routed, factor = ov.Core().compile_model(model, "CPU", EXACT)([]).to_tuple()
    assert ((np.abs(routed) > LEAST_WEIGHT / 2).sum(axis=1) == 3).all()
    assert (np.abs(routed * factor - expected) <= 1.01 * LEAST_WEIGHT * factor).all()


def test_the_exports_check_tells_when_the_pipeline_runs_all_experts_after_all(tmp_path, monkeypatch):
    """With four blocks, it does."""
    monkeypatch.setattr("gguf2ir.lower.npu.routing._LEAST_BLOCKS", 1)
    source = write_tiny_model(tmp_path / "model.gguf", "qwen3moe", repeat=2)
    result = gguf2ir.export(source, tmp_path / "out", device="NPU", quality="fast")
    assert any("runs all of this model's experts" in notice for notice in result.notices)


def test_a_model_that_fails_to_load_with_routed_experts_is_exported_without(tmp_path, monkeypatch):
    """One layer of its six has no RoPE, so a part ends in that layer's keys."""
    monkeypatch.setattr("gguf2ir.lower.rules.attention.unlike_queries", lambda keys: keys)
    source = zoo.build(zoo.deepen(zoo.load_skeletons()["smallthinker-moe"], 3), tmp_path / "model.gguf")
    result = gguf2ir.export(source, tmp_path / "out", device="NPU", quality="fast")
    assert any("runs all of this model's experts" in notice for notice in result.notices)
    assert ".router" not in (result.output / "openvino_model.xml").read_text("utf-8")


def test_blocks_that_differ_are_not_routed_and_the_export_says_so(tmp_path):
    """The pipeline takes only one kind."""
    (profile := tmp_path / "mixed.toml").write_text(
        'version = 1\nextends = "npu"\n[[rule]]\nnames = ["blk.0.*"]\nformat = "int8"\ngroup_size = "row"\n', "utf-8"
    )
    source = write_tiny_model(tmp_path / "model.gguf", "qwen3moe", repeat=4)
    result = gguf2ir.export(source, tmp_path / "out", profile=profile, quality="fast", verify=False)
    assert any("all of them will run" in notice for notice in result.notices)
    assert ".router" not in (result.output / "openvino_model.xml").read_text("utf-8")
