"""The fast conversions agree with NumPy's."""

import numpy as np

from gguf2ir.weights.bits import HALF_MAX, from_half, pack_nibbles, to_half

HALVES = np.arange(0x7C00, dtype=np.uint16).view(np.float16)


def test_every_half_widens_as_in_numpy():
    halves = np.concatenate([HALVES, -HALVES])
    np.testing.assert_array_equal(from_half(halves), halves.astype(np.float32))


def test_narrowing_rounds_as_numpy_does_at_and_beside_every_tie():
    exact = HALVES.astype(np.float32)
    ties = (exact[1:] + exact[:-1]) / 2
    values = np.concatenate([exact, ties, np.nextafter(ties, 0), np.nextafter(ties, HALF_MAX), [np.float32(1e-40)]])
    values = np.concatenate([values, -values])
    np.testing.assert_array_equal(to_half(values).view(np.uint16), values.astype(np.float16).view(np.uint16))


def test_nibbles_are_packed_low_half_first():
    assert pack_nibbles(np.array([1, -1, -8, 7, 3], np.int8)).tolist() == [0xF1, 0x78, 0x03]
