"""Models whose activations pass the range of f16, exported for the devices that compute in it."""

import json

import numpy as np
import openvino as ov
import pytest

import gguf2ir
from gguf2ir.graph.passes.f16_range import F16_MAX
from tests.lower.harness import EXACT, MAX_ERROR, Pair, errors, tokens
from tests.support.tiny_architectures import EXPERTS, HIDDEN, WIDTH
from tests.support.tiny_encoders import EMBEDDERS, RERANKERS, write_tiny_encoder
from tests.support.tiny_models import write_tiny_model


def noise(size, *shape):
    return (size * np.random.default_rng(shape).normal(size=shape)).astype(np.float32)


# Its norms after attention and feed-forward have weights so large that the stream reaches many times 65,504.
LIKE_GEMMA_3 = {
    "blk.0.post_ffw_norm.weight": noise(4e4, WIDTH),
    "blk.1.post_attention_norm.weight": noise(2e4, WIDTH),
    "blk.1.post_ffw_norm.weight": noise(6e4, WIDTH)[::-1].copy(),
}
LARGE_HIDDEN_LAYER = {"blk.0.ffn_up.weight": noise(2e3, HIDDEN, WIDTH)}
CASES = {
    "the weights of norms": ("gemma3", {"tensors": LIKE_GEMMA_3}),
    "a product before a norm": ("gemma3", {"tensors": {"blk.1.ffn_down.weight": noise(5e3, WIDTH, HIDDEN)}}),
    "a hidden layer": ("llama", {"tensors": LARGE_HIDDEN_LAYER}),
    "layer norms and biases": ("gpt2", {"tensors": {"blk.0.attn_output.weight": noise(5e3, WIDTH, WIDTH)}}),
    "the embedding's scale": ("granite", {"settings": {"embedding_scale": 1e6}}),
    "beside experts": ("qwen3moe", {"tensors": {"blk.0.attn_output.weight": noise(5e3, WIDTH, WIDTH)}}),
}


@pytest.fixture
def unrounded(tmp_path):
    """A profile for the GPU that keeps the weights. It names the factor that the GPU plugin ignores."""
    path = tmp_path / "unrounded.toml"
    path.write_text('version = 1\ndevice = "GPU"\n[runtime_options]\nACTIVATIONS_SCALE_FACTOR = 8.0\n', "utf-8")
    return path


def peak_of(model, row):
    """The largest result of a product or sum. Norms are left out: the plugins fuse them, and sum in f32."""
    model = model.clone()
    kinds = ("MatMul", "Add", "Multiply")
    model.add_outputs([node.output(0) for node in model.get_ordered_ops() if _is_activation(node, kinds)])
    inputs = {"input_ids": row[None], "attention_mask": np.ones_like(row)[None], "beam_idx": np.int32([0])}
    inputs["position_ids"] = np.arange(len(row))[None]
    return max(np.abs(values).max() for values in ov.Core().compile_model(model, "CPU", EXACT)(inputs).values())


def _is_activation(node, kinds):
    if node.get_type_name() not in kinds or not node.get_output_element_type(0).is_real():
        return False
    return node.input_value(0).get_node().get_type_name() != "ReduceMean"


@pytest.mark.parametrize(("kind", "options"), CASES.values(), ids=CASES)
def test_the_graph_stays_in_range_and_gives_the_same_logits(tmp_path, unrounded, kind, options):
    source, row = write_tiny_model(tmp_path / "model.gguf", kind, **options), tokens(24)
    scaled = gguf2ir.convert(source, profile=unrounded)
    assert peak_of(scaled, row) < F16_MAX / 2 < F16_MAX < peak_of(gguf2ir.convert(source), row)
    ov.save_model(scaled, tmp_path / "openvino_model.xml", compress_to_fp16=False)
    pair = Pair(source, tmp_path, None, [])
    assert errors(*pair.expected(row), *pair.logits(row)).max() < MAX_ERROR


@pytest.mark.parametrize("encoders", [EMBEDDERS, RERANKERS], ids=["embedding", "rerank"])
def test_encoders_are_measured_too(tmp_path, monkeypatch, unrounded, encoders):
    measured = []
    monkeypatch.setattr("gguf2ir.calibrate.peaks.keep_within_f16", lambda graph, peaks: measured.append(peaks) or {})
    gguf2ir.convert(write_tiny_encoder(tmp_path / "model.gguf", next(iter(encoders.values()))), profile=unrounded)
    assert measured[0]["the product with blk.0.ffn_down.weight"] > 0


def test_only_a_model_that_needs_it_is_scaled_and_the_manifest_says_where(tmp_path, tiny_gguf):
    def divisors(source, name):
        folder = gguf2ir.export(source, tmp_path / name, device="GPU", verify=False).output
        return json.loads((folder / "gguf2ir.json").read_text("utf-8"))["activation_divisors"]

    assert divisors(tiny_gguf, "plain") == {}
    found = divisors(write_tiny_model(tmp_path / "large.gguf", tensors=LARGE_HIDDEN_LAYER), "large")
    assert found["the input of blk.0.ffn_down.weight"] == found["l_out-0"] > 1


@pytest.mark.parametrize(
    ("kind", "tensor", "shape"),
    [("llama", "blk.1.ffn_gate", (HIDDEN, WIDTH)), ("qwen3moe", "blk.1.ffn_up_exps", (EXPERTS, HIDDEN, WIDTH))],
)
def test_what_cannot_be_scaled_is_refused(tmp_path, kind, tensor, shape):
    source = write_tiny_model(tmp_path / "model.gguf", kind, tensors={f"{tensor}.weight": noise(5e3, *shape)})
    with pytest.raises(gguf2ir.UnsupportedModelError, match=r"cannot be scaled .* export with --device CPU"):
        gguf2ir.convert(source, device="GPU")
