"""Zeros, numbers beyond f16, and numbers that are none."""

import numpy as np
import pytest

from gguf2ir.errors import SourceError
from gguf2ir.weights import Role, profile_names
from tests.weights.files import (
    ggml_dequantize,
    ggml_quantize,
    noise,
    relative_error,
    sample,
    save_linear,
    store_of,
    weights_of,
)

SHAPE = (32, 256)


def exported(folder, values, type_name, profile, role=Role.feed_forward):
    """The weights as the CPU sees them, as ggml does, and the greatest error that the layout explains."""
    data = ggml_quantize(values, type_name)
    store = store_of(folder, type_name, values.shape, data, profile)
    actual = weights_of(save_linear(store, folder, role))
    (tensor,) = store.plan().tensors
    bound = 0.002 if tensor.exact else 0.2 if tensor.layout[1] == "4" else 0.012
    return actual, ggml_dequantize(data, type_name).reshape(values.shape), bound


@pytest.mark.parametrize("profile", profile_names())
@pytest.mark.parametrize("type_name", ["F16", "Q4_0", "Q4_K", "Q5_K", "Q6_K"])
def test_rows_and_groups_of_zeros_stay_zero(tmp_path, profile, type_name):
    values = noise(*SHAPE)
    values[3] = values[7, :128] = 0
    actual, expected, bound = exported(tmp_path, values, type_name, profile)
    assert not actual[3].any()
    assert not actual[7, :128].any()
    assert relative_error(actual, expected) < bound


@pytest.mark.parametrize("profile", ["cpu", "gpu", "npu"])
def test_a_matrix_of_zeros(tmp_path, profile):
    assert not exported(tmp_path, np.zeros(SHAPE), "Q4_K", profile)[0].any()


@pytest.mark.parametrize("role", [Role.feed_forward, Role.head])
@pytest.mark.parametrize("profile", ["cpu", "gpu"])
@pytest.mark.parametrize("type_name", ["Q4_1", "Q5_1", "Q4_K", "Q2_K"])
def test_groups_that_are_all_offset(tmp_path, type_name, profile, role):
    values = noise(*SHAPE)
    values[1], values[2, :32] = -0.25, -0.125
    values[4] = values[4] * 1e-5 - 0.25
    actual, expected, bound = exported(tmp_path, values, type_name, profile, role)
    assert all(relative_error(actual[row], expected[row]) < bound for row in range(6))


@pytest.mark.parametrize("profile", ["cpu", "cpu-fast", "gpu", "npu", "npu-fp16"])
@pytest.mark.parametrize(
    ("type_name", "factor"),
    [
        *[("F32", 1e-9), ("BF16", 1e-30), ("Q6_K", 5e-3), ("Q4_K", 1e-3), ("Q4_0", 1e-5), ("MXFP4", 1e-12)],
        *[("F32", 1e7), ("BF16", 1e30), ("Q6_K", 1e7), ("Q4_K", 3e6), ("Q8_0", 1e7), ("MXFP4", 1e12)],
    ],
)
def test_scales_beyond_f16_come_out_right(tmp_path, profile, type_name, factor):
    actual, expected, bound = exported(tmp_path, noise(*SHAPE) * factor, type_name, profile)
    assert relative_error(actual, expected) < bound


def test_widened_scales_are_reported(tmp_path):
    store = store_of(tmp_path, "F32", SHAPE, noise(*SHAPE) * 1e7, "npu")
    save_linear(store, tmp_path)
    assert store.plan().notices == ("w is stored as i4, groups of 128, f32 scales: f16 cannot hold its numbers.",)


@pytest.mark.parametrize("profile", ["cpu", "gpu", "npu"])
@pytest.mark.parametrize("type_name", ["F32", "F16", "BF16"])
@pytest.mark.parametrize("number", [np.nan, np.inf, -np.inf])
def test_a_float_that_is_not_finite_is_refused_by_name(tmp_path, profile, type_name, number):
    values = noise(*SHAPE)
    values[17, 5] = number
    with pytest.raises(SourceError, match="Tensor w holds NaN or infinite weights"):
        exported(tmp_path, values, type_name, profile)


@pytest.mark.parametrize("profile", ["cpu", "cpu-fast", "gpu", "npu"])
@pytest.mark.parametrize(
    ("type_name", "position", "damage"),
    [
        ("Q4_0", 0, b"\x00\x7e"),
        ("Q8_0", 0, b"\x00\xfc"),
        ("Q4_K", 2, b"\x00\x7c"),
        ("Q6_K", 208, b"\x00\x7e"),
        ("IQ2_XS", 0, b"\x00\x7c"),
        ("MXFP4", 0, b"\xff" + b"\x77" * 16),
        ("F8_E4M3", 0, b"\x7f"),
    ],
)
def test_a_block_that_is_not_finite_is_refused_by_name(tmp_path, profile, type_name, position, damage):
    data, values = sample(type_name)
    data = data.copy()
    data[position : position + len(damage)] = list(damage)
    with pytest.raises(SourceError, match="Tensor w holds NaN or infinite weights"):
        save_linear(store_of(tmp_path, type_name, values.shape, data, profile), tmp_path)
