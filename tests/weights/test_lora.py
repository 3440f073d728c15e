"""Merged adapters against llama.cpp with the same adapters applied."""

import pickle

import numpy as np
import pytest

import gguf2ir
from gguf2ir.errors import OptionError
from gguf2ir.llama.process import LlamaProcess
from gguf2ir.progress import Reporter
from gguf2ir.source import open_gguf
from gguf2ir.weights import Adapter, merge_adapters, parse_adapter
from tests.support.tiny_models import write_tiny_model
from tests.weights.files import ggml_quantize, noise, relative_error, write_gguf
from tests.weights.logits import llama_logits, openvino_logits

RANK = 4
QUERY = "blk.0.attn_q.weight"


def pairs(model_path, chosen=lambda name: True, seed=0, type_name="F32"):
    """A pair of tensors for each chosen matrix, laid out as convert_lora_to_gguf.py does."""
    tensors = {}
    for number, (name, tensor) in enumerate(open_gguf(model_path).tensors.items()):
        if len(tensor.shape) > 1 and name.endswith(".weight") and chosen(name):
            *stack, rows, columns = tensor.shape
            shapes = (*stack, RANK, columns), (*stack, rows, RANK)
            for half, shape in zip("ab", ((rows, RANK), (columns, RANK)) if "embd" in name else shapes, strict=True):
                values = noise(*shape, seed=[seed, number, ord(half)])
                tensors[f"{name}.lora_{half}"] = (type_name, shape, ggml_quantize(values, type_name))
    return tensors


def write_adapter(path, tensors, architecture="llama", alpha=8.0, **more):
    metadata = {"general.type": "adapter", "general.architecture": architecture, "adapter.type": "lora"}
    return write_gguf(path, tensors, metadata | {"adapter.lora.alpha": alpha} | more)


def assert_merged(model, adapters, tolerance=1e-3, **options):
    merged = gguf2ir.convert(model, lora=[f"{path}:{scale}" for path, scale in adapters], **options)
    expected = llama_logits(model, adapters)
    assert relative_error(llama_logits(model), expected) > 5 * tolerance
    assert relative_error(openvino_logits(merged), expected) < tolerance


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("base") / "model.gguf")


# llama has its Q and K rows reordered, phi3 its fused matrices split, and gpt-oss two stacks interleaved.
@pytest.mark.filterwarnings("ignore:This export is built for")
@pytest.mark.parametrize("kind", ["llama", "phi3", "qwen3moe", "gpt-oss"])
def test_an_adapter_on_every_matrix(tmp_path, kind):
    model = write_tiny_model(tmp_path / "model.gguf", kind)
    assert_merged(model, [(write_adapter(tmp_path / "a.gguf", pairs(model), kind), 1)])


def test_matrices_that_llama_cpp_does_not_adapt_are_not_merged(tmp_path):
    model = write_tiny_model(tmp_path / "model.gguf", "deepseek2")
    with pytest.warns(UserWarning, match="llama.cpp applies no adapter to 11 of the 24 adapted matrices"):
        assert_merged(model, [(write_adapter(tmp_path / "a.gguf", pairs(model), "deepseek2"), 1)])


def test_several_adapters_each_with_its_scale(tmp_path, model):
    first = write_adapter(tmp_path / "a.gguf", pairs(model, lambda name: "attn" in name))
    second = write_adapter(tmp_path / "b.gguf", pairs(model, lambda name: "blk" in name, seed=1), alpha=0.0)
    assert_merged(model, [(first, 0.5), (second, -1.5)])


def test_a_matrix_with_a_scale_of_its_own(tmp_path):
    model = write_tiny_model(tmp_path / "model.gguf", tensors={"blk.0.attn_v.scale": np.array([0.25], np.float32)})
    assert_merged(model, [(write_adapter(tmp_path / "a.gguf", pairs(model, lambda name: "attn_v" in name)), 1)])


@pytest.mark.filterwarnings("ignore:Matrices with a merged adapter")
@pytest.mark.parametrize(("profile", "tolerance"), [("cpu", 0.002), ("gpu-int8", 0.03)])
def test_a_quantized_model_is_merged_before_it_is_rounded(tmp_path, profile, tolerance):
    model = write_tiny_model(tmp_path / "model.gguf", file_type="Q4_K_M")
    adapter = write_adapter(tmp_path / "a.gguf", pairs(model, type_name="F16"))
    assert_merged(model, [(adapter, 1)], tolerance, profile=profile)


def test_deltas_can_go_to_another_process(tmp_path, model):
    adapter = Adapter(write_adapter(tmp_path / "a.gguf", pairs(model)))
    with LlamaProcess([model]) as llama:
        (delta,) = merge_adapters(open_gguf(model), llama, [adapter], Reporter())[QUERY]
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(delta)).rows(np.arange(3)), delta.rows(np.arange(3)))


def pair(name, rows=256, columns=256):
    shapes = {"a": (RANK, columns), "b": (rows, RANK)}
    return {f"{name}.lora_{half}": ("F32", shape, noise(*shape)) for half, shape in shapes.items()}


@pytest.mark.parametrize(
    ("tensors", "settings", "message"),
    [
        (pair(QUERY), {"architecture": "qwen3"}, "adapter for a qwen3 model, and this model is a llama"),
        (pair(QUERY, 512), {}, "do not fit blk.0.attn_q.weight.*made for another model"),
        (pair("blk.9.attn_q.weight"), {}, "which this model does not have"),
        (dict(list(pair(QUERY).items())[:1]), {}, "half of its pair"),
        (pair(QUERY), {"general.type": "model"}, "not a LoRA adapter"),
        (pair(QUERY), {"alpha": float("nan")}, "alpha is not a number"),
        ({}, {}, "holds no LoRA tensors"),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused(tmp_path, model, tensors, settings, message):
    with pytest.raises(OptionError, match=message):
        gguf2ir.convert(model, lora=[write_adapter(tmp_path / "a.gguf", tensors, **settings)])


def test_an_adapter_on_a_tied_embedding_is_refused(tmp_path):
    model = write_tiny_model(tmp_path / "model.gguf", tied=True)
    with pytest.raises(OptionError, match="also uses as its head"):
        gguf2ir.convert(model, lora=[write_adapter(tmp_path / "a.gguf", pairs(model))])


def test_file_and_scale(tmp_path):
    (path := tmp_path / "my adapter.gguf").touch()
    assert parse_adapter(path) == Adapter(path, 1.0)
    assert parse_adapter(f"{path}:-0.5") == Adapter(path, -0.5)
    with pytest.raises(OptionError, match="must be a number"):
        parse_adapter(f"{path}:half")
    with pytest.raises(OptionError, match="no LoRA adapter at"):
        parse_adapter(tmp_path / "missing.gguf")
