"""The scale search and error feedback, on arrays."""

import numpy as np
import pytest

from gguf2ir.calibrate.feedback import Feedback, LowRankFeedback
from gguf2ir.calibrate.importance import MIN_TOKENS, trusted
from gguf2ir.calibrate.rounding import round_nearest
from gguf2ir.weights import Layout, quantize
from gguf2ir.weights.layout import Shift

COLUMNS = 256
INT4 = Layout("i4", 64)
LAYOUTS = [
    INT4,
    Layout("i4", COLUMNS),
    Layout("u4", 32, Shift.zero_point),
    Layout("i8", COLUMNS),
    Layout("u8", 32, Shift.zero_point),
]


def noise(rows, columns=COLUMNS, seed=0):
    return np.random.default_rng(seed).standard_normal((rows, columns), np.float32)


def activations(tokens, seed):
    """Correlated, with some loud columns."""
    shared = noise(tokens, 16, [seed, 1]) @ noise(16, seed=99) / 2
    return (noise(tokens, seed=[seed, 2]) + shared) * np.where(np.arange(COLUMNS) % 32, 1, 8).astype(np.float32)


def importance_of(x):
    return trusted(np.mean(x**2, 0), len(x))


def searched(values, x, layout):
    return round_nearest(values, importance_of(x), layout)


def feedback_for(x, span=COLUMNS):
    return Feedback(np.array_split(x, 3), len(x), importance_of(x), span)


def fed_back(values, x, layout):
    return feedback_for(x).round(values, layout)


def low_rank(values, x, layout):
    return LowRankFeedback(x, importance_of(x)).round(values, layout)


def loss(values, quantized):
    return np.mean((activations(2048, seed=7) @ (values - quantized.values()).T) ** 2)


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_each_method_loses_less_than_the_one_before_on_fresh_activations(layout):
    values, x = noise(300), activations(4096, seed=1)
    plain, good, best = quantize(values, layout), searched(values, x, layout), fed_back(values, x, layout)
    assert loss(values, good) < 0.8 * loss(values, plain)
    assert loss(values, best) < 0.6 * loss(values, good)
    quick = low_rank(values, x, layout)
    assert loss(values, quick) < 0.7 * loss(values, good)
    for quantized in (good, quick, best):
        assert (quantized.codes.dtype, quantized.scales.shape) == (plain.codes.dtype, plain.scales.shape)
        assert layout.code_range[0] <= quantized.codes.min() < quantized.codes.max() <= layout.code_range[1]
        assert np.array_equal(quantized.scales, quantized.scales.astype(np.float16))


@pytest.mark.parametrize("method", [searched, low_rank, fed_back])
@pytest.mark.parametrize("tokens", [MIN_TOKENS, 100])
@pytest.mark.parametrize("active", [1, 0.05])
def test_few_tokens_do_no_harm_where_there_is_nothing_to_learn(method, tokens, active):
    values = noise(128)
    x = noise(tokens, seed=1) * (np.random.default_rng(2).random((tokens, COLUMNS)) < active)
    ours, plain = (np.mean((values - q.values()) ** 2) for q in (method(values, x, INT4), quantize(values, INT4)))
    assert ours < 1.05 * plain


@pytest.mark.parametrize(("square", "tokens"), [(1, MIN_TOKENS - 1), (0, 1000), (np.inf, 1000), (np.nan, 1000)])
def test_too_few_or_useless_activations_are_not_trusted(square, tokens):
    assert trusted(np.full(COLUMNS, square, np.float32), tokens) is None


def test_a_shorter_span_keeps_part_of_the_gain_and_thoroughness_adds_to_it():
    values, x = noise(300), activations(4096, seed=1)
    parted, whole = (loss(values, feedback_for(x, span).round(values, INT4)) for span in (100, COLUMNS))
    assert whole < 0.98 * loss(values, low_rank(values, x, INT4))
    assert whole < parted < 0.8 * loss(values, searched(values, x, INT4))


def test_a_matrix_wider_than_the_rank_and_than_a_panel_gains_too():
    columns = 1088
    mixing = noise(48, columns, seed=5) / 3
    x, fresh = (noise(2048, columns, seed) + noise(2048, 48, seed + 2) @ mixing for seed in (1, 2))
    values = noise(64, columns)
    results = searched(values, x, INT4), low_rank(values, x, INT4), feedback_for(x, columns).round(values, INT4)
    plain, quick, full = (np.mean((fresh @ (values - each.values()).T) ** 2) for each in results)
    assert full < 0.25 * plain
    assert quick < 0.3 * plain


def test_weights_that_lie_on_the_grid_stay_there():
    codes = np.random.default_rng(0).integers(-8, 8, (16, COLUMNS))
    codes[:, ::64] = -8
    values = (codes * 0.125).astype(np.float32)
    for method in (searched, low_rank, fed_back):
        assert np.array_equal(method(values, activations(512, seed=1), INT4).values(), values)


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@pytest.mark.parametrize("method", [searched, low_rank, fed_back])
@pytest.mark.filterwarnings("error")
def test_zero_constant_and_huge_rows(layout, method):
    values = noise(4) * np.array([[0], [0], [1e25], [1]], np.float32)
    values[1] = 0.5
    found = method(values, activations(512, seed=1), layout).values().astype(np.float64)
    errors, sizes = (np.linalg.norm(each, axis=1) for each in (found - values, values.astype(np.float64)))
    assert (errors <= 0.2 * sizes).all()


def test_the_correction_makes_up_for_most_of_a_change_in_the_activations():
    values, x = noise(64), activations(8192, seed=1)
    wanted = (x + x @ noise(COLUMNS, seed=3) / 100) @ values.T
    missing = wanted - x @ values.T
    corrected = values + feedback_for(x).correction(missing.T @ x / len(x))
    assert np.mean((wanted - x @ corrected.T) ** 2) < 0.02 * np.mean(missing**2)


def test_low_rank_feedback_makes_up_for_a_shortfall_too():
    values, x = noise(64), activations(4096, seed=1)
    wanted = (x + x @ noise(COLUMNS, seed=3) / 50) @ values.T
    feedback, missing = LowRankFeedback(x, importance_of(x)), wanted - x @ values.T
    corrected = feedback.round(values, INT4, feedback.summary(missing)).values()
    assert np.mean((wanted - x @ corrected.T) ** 2) < 0.15 * np.mean(missing**2)
