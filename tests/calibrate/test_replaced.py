"""The rounded weights that calibration hands to ggml must be read there as the export will hold them."""

import ctypes

import numpy as np
import pytest

from gguf2ir.ggml.abi import Tensor
from gguf2ir.ggml.compute import memory_of
from gguf2ir.ggml.replaced import ReplacedWeight
from gguf2ir.weights.blocks import dequantizer


def read(tensor):
    return dequantizer(tensor.type)(memory_of(ctypes.addressof(tensor))).reshape(tensor.ne[1], -1)


@pytest.mark.parametrize(("columns", "group", "tolerance"), [(512, 128, 0.02), (512, 512, 0.005), (192, 64, None)])
def test_ggml_reads_the_codes_back(columns, group, tolerance):
    noise, original = np.random.default_rng(0), Tensor(ne=(columns, 6, 1, 1))
    codes = noise.integers(-8, 8, (6, columns), np.int8)
    scales = noise.uniform(0.01, 0.04, (6, columns // group)) * noise.choice([-1, 1], (6, columns // group))
    scales = scales.astype(np.float16).astype(np.float32)
    scales[2] = 0
    weight, expected = ReplacedWeight(ctypes.addressof(original), nibbles=True), codes * scales.repeat(group, 1)
    weight.write_codes(np.arange(6)[::-1], codes, scales)
    np.testing.assert_array_equal(read(weight.tensor)[::-1], expected)
    if tolerance:
        np.testing.assert_allclose(read(weight.quick)[::-1], expected, rtol=tolerance)
        weight.write(np.array([0]), expected[:1])
    assert weight.quick is None
