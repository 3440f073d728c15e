"""What the CPU plugin makes of an export, read from its compiled graph."""

import openvino as ov
import pytest
from openvino._offline_transformations import paged_attention_transformation

from gguf2ir.graph import ops
from tests.lower.harness import layer_types, make_pair

COMPRESSED = {ov.Type.i4, ov.Type.u4, ov.Type.i8, ov.Type.u8}


@pytest.mark.parametrize("kind", ["llama", "qwen3", "phi3", "gemma3", "gpt-oss", "deepseek2", "qwen35"])
def test_attention_rope_and_norms_fuse(pair, kind):
    model = pair(kind)
    found = layer_types(model.compiled({}))
    assert found["ScaledDotProductAttention"] == model.count(ops.Attention) > 0
    assert found["RoPE"] == model.count(ops.Rope) > 0
    assert found["RMS"] == model.count(ops.Normalize) > 0


def test_the_cache_is_part_of_the_fused_attention(pair):
    for node in pair("llama").compiled({}).get_runtime_model().get_ops():
        if _kind(node) == "MemoryInput":
            readers = {_kind(reader.get_node()) for reader in node.output(0).get_target_inputs()}
            assert readers - {"ShapeOf"} == {"ScaledDotProductAttention"}
    assert layer_types(pair("llama").compiled({}))["MemoryInput"] == 4


@pytest.mark.parametrize("kind", ["llama", "phi3", "gemma3"])
def test_a_block_of_floats_is_not_fused_into_the_kernel_that_needs_two_cores(pair, kind):
    """Only a processor with AMX has that kernel, so the op that stands in its way is counted too."""
    found = layer_types(ov.Core().compile_model(pair(kind).folder / "openvino_model.xml", "CPU"))
    assert found["LLMMLP"] == 0
    kinds = [node.get_type_name() for node in pair(kind).part.lowered.model.get_ops()]
    assert kinds.count("PRelu") == kinds.count("Swish") + kinds.count("Gelu") > 0


def test_the_delta_net_fuses(pair):
    found = layer_types(pair("qwen35").compiled({}))
    assert (found["GatedDeltaNet"], found["TensorIterator"]) == (1, 0)


@pytest.mark.parametrize("file_type", ["Q4_0", "Q4_K_M", "Q8_0"])
def test_weights_stay_compressed(pair, file_type):
    model = pair("llama", file_type)
    products = {
        node.get_friendly_name(): node.input_value(1).get_element_type()
        for node in model.compiled({}).get_runtime_model().get_ops()
        if _kind(node) == "FullyConnected" and node.input_value(1).get_partial_shape()[-1].get_length() >= 256
    }
    assert len(products) == model.count(ops.Linear)
    assert set(products.values()) <= COMPRESSED


@pytest.mark.parametrize(
    ("kind", "file_type", "products"),
    [("qwen3moe", "Q4_K_M", 3), ("deepseek2", "Q4_0", 3), ("llama4", "Q8_0", 3), ("gpt-oss", "MXFP4_MOE", 2)],
)
def test_only_the_chosen_experts_run_and_stay_compressed(pair, kind, file_type, products):
    model = pair(kind, file_type)
    nodes = [node for node in model.compiled({}).get_runtime_model().get_ops() if _kind(node) == "GatherMatmul"]
    assert len(nodes) == products * model.count(ops.Experts) > 0
    assert {node.input_value(1).get_element_type() for node in nodes} <= COMPRESSED


@pytest.mark.parametrize("kind", ["llama", "granite", "gemma2"])
def test_the_graph_ends_as_genai_needs_to_compute_one_row_of_logits(pair, kind):
    """Granite scales its logits and Gemma 2 caps them."""
    node, ending = pair(kind).part.lowered.model.get_result().input_value(0).get_node(), []
    while node.get_type_name() != "MatMul":
        ending.insert(0, node.get_type_name())
        node = node.input_value(0).get_node()
    assert ending in ([], ["Divide", "Tanh", "Multiply"])
    assert len(node.input_value(0).get_partial_shape()) == 3


def test_paged_attention_replaces_every_state(tmp_path):
    model = ov.Core().read_model(make_pair(tmp_path, "qwen35", paged_attention=True).folder / "openvino_model.xml")
    paged_attention_transformation(model)
    assert not {"ReadValue", "Loop"} & {node.get_type_name() for node in model.get_ops()}


def _kind(node):
    return node.get_rt_info()["layerType"].astype(str)
