"""The cpu profile gives ggml's own values for every type, however the matrix is used."""

import numpy as np
import pytest

from gguf2ir.errors import UnsupportedModelError
from gguf2ir.weights import Role
from gguf2ir.weights.blocks import FORMATS
from gguf2ir.weights.profile import TYPE_NAMES
from tests.weights.files import (
    IN_F32,
    WEIGHT_TYPES,
    core,
    ggml_dequantize,
    looked_up,
    random_blocks,
    sample,
    save_linear,
    stacked,
    store_of,
    weights_of,
)

SHAPE = (32, 512)
# These store an f16 scale for each group, or powers of two; the others store products, which f16 has to round.
UNROUNDED = {"F32", "F16", "BF16", "F8_E4M3", "Q4_0", "Q5_0", "Q8_0", "IQ4_NL", "TQ1_0", "TQ2_0", "Q1_0", "Q2_0"}
UNROUNDED |= {"MXFP4", "NVFP4"}


def assert_exact(actual, expected):
    """One f16 rounding each for the scale and the offset, and as many for a decompression that is done in f16."""
    block_peaks = np.abs(expected).reshape(-1, 256).max(1).repeat(256).reshape(expected.shape)
    assert (np.abs(actual - expected) <= 4 * 2.0**-11 * block_peaks).all()


def test_profiles_know_every_type_that_ggml_can_load():
    assert sorted(TYPE_NAMES) == sorted(WEIGHT_TYPES)


@pytest.mark.parametrize("type_name", WEIGHT_TYPES)
def test_a_projection_has_ggmls_values(tmp_path, type_name):
    data, expected = sample(type_name)
    store = store_of(tmp_path, type_name, SHAPE, data)
    actual = weights_of(save_linear(store, tmp_path))
    assert store.plan().exact
    if type_name in UNROUNDED:
        np.testing.assert_array_equal(actual, expected)
    assert_exact(actual, expected)


@pytest.mark.parametrize("type_name", FORMATS)
@pytest.mark.parametrize("role", [Role.feed_forward, Role.head])
def test_any_bytes_are_read_as_ggml_reads_them(tmp_path, type_name, role):
    data = random_blocks(type_name, 32 * 512, 0.01, 200)
    actual = weights_of(save_linear(store_of(tmp_path, type_name, SHAPE, data), tmp_path, role))
    assert_exact(actual, ggml_dequantize(data, type_name).reshape(SHAPE))


@pytest.mark.parametrize("type_name", WEIGHT_TYPES)
def test_an_embedding_has_ggmls_values(tmp_path, type_name):
    data, expected = sample(type_name)
    assert_exact(looked_up(store_of(tmp_path, type_name, SHAPE, data), tmp_path), expected)


@pytest.mark.parametrize("type_name", WEIGHT_TYPES)
def test_experts_have_ggmls_values(tmp_path, type_name):
    data, expected = sample(type_name, (2, *SHAPE))
    assert_exact(stacked(store_of(tmp_path, type_name, (2, *SHAPE), data), tmp_path), expected)


def test_every_fp8_number_is_kept(tmp_path):
    finite = np.array([byte for byte in range(256) if byte & 0x7F != 0x7F], np.uint8)
    data = np.resize(finite, 32 * 512)
    actual = weights_of(save_linear(store_of(tmp_path, "F8_E4M3", SHAPE, data), tmp_path))
    np.testing.assert_array_equal(actual.reshape(-1), ggml_dequantize(data, "F8_E4M3"))


@pytest.mark.parametrize("type_name", FORMATS)
def test_the_cpu_keeps_the_matrix_compressed(tmp_path, type_name):
    path = save_linear(store_of(tmp_path, type_name, SHAPE, sample(type_name)[0]), tmp_path)
    runtime = core().compile_model(path, "CPU", IN_F32).get_runtime_model()
    products = [node for node in runtime.get_ops() if node.get_rt_info()["layerType"].astype(str) == "FullyConnected"]
    (weights,) = (node.input(1) for node in products if np.prod(node.input(1).get_shape()) == 32 * 512)
    assert weights.get_element_type().bitwidth <= 8


def test_a_type_that_is_no_weight_is_refused_by_name(tmp_path):
    store = store_of(tmp_path, "Q8_K", SHAPE, np.zeros(64 * 292, np.uint8))
    with pytest.raises(UnsupportedModelError, match="Tensor w has type Q8_K"):
        save_linear(store, tmp_path)
