"""Windows and RoPE scalings, past the window and past the original context."""

import numpy as np
import pytest

from gguf2ir.graph import ops
from tests.lower.harness import EXACT, MAX_ERROR, assert_agrees, errors, make_pair, tokens

YARN = {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0, "rope.scaling.original_context_length": 128}
SCALINGS = {
    "linear": ("llama", {"settings": {"rope.scaling.type": "linear", "rope.scaling.factor": 4.0}}),
    "yarn": ("qwen3", {"settings": YARN}),
    "yarn with latent attention": ("deepseek2", {"settings": YARN | {"rope.scaling.yarn_log_multiplier": 0.1}}),
    "llama 3": ("llama", {"tensors": {"rope_freqs.weight": (32,)}}),
}


@pytest.mark.parametrize(("kind", "options"), SCALINGS.values(), ids=SCALINGS)
def test_rope_scalings_past_the_original_context(tmp_path, kind, options):
    assert_agrees(make_pair(tmp_path, kind, **options), tokens(300))


def test_longrope_is_built_for_the_original_context_and_says_so(pair):
    assert pair("phi3").part.facts()["context_length"] == 256
    assert "--context-length" in pair("phi3").notices[0]


def test_longrope_takes_its_long_factors_for_a_longer_context(tmp_path, pair):
    longer, row = make_pair(tmp_path, "phi3", context_length=1024), tokens(300)
    assert_agrees(longer, row, context=1024)
    assert errors(*longer.logits(row[:40]), *pair("phi3").logits(row[:40])).max() > 100 * MAX_ERROR


@pytest.mark.parametrize("window", [1, 2, 13, 700])
def test_a_window_of_any_length_is_found_and_kept(tmp_path, window):
    model = make_pair(tmp_path, "gemma3", settings={"attention.sliding_window": window})
    masks = [node.op.mask for node in model.part.graph.nodes() if isinstance(node.op, ops.Attention)]
    assert masks == [ops.Mask(window=window), ops.Mask()]
    assert_agrees(model, tokens(window + 40))
    assert model.regrets(model.pipeline("pa"), tokens(window + 40)).max() < 0.01


def test_chunks_and_temperature_change_at_their_boundary(tmp_path):
    """Llama 4's chunks and its temperature steps are 8192 tokens long."""
    row, model = tokens(8200), make_pair(tmp_path, "llama4", context_length=8200)
    [expected], [actual] = model.expected(row), model.logits(row)
    # So far out llama.cpp's angles have drifted, and now and then tip the choice of an expert.
    assert np.median(errors(expected, actual)[8192:]) < MAX_ERROR


def test_far_positions_survive_16_bit_arithmetic(pair):
    """RoPE is relative, so a prompt that starts at position 100,000 has the logits that it has at 0."""
    row, model = tokens(16), pair("llama")
    inputs = [row[None], np.ones((1, 16), np.int64), 100_000 + np.arange(16)[None], np.int32([0])]
    [expected] = model.expected(row)
    assert errors(expected, model.compiled()(inputs)[0][0]).max() < MAX_ERROR
    assert errors(expected, model.compiled(EXACT | {"INFERENCE_PRECISION_HINT": "bf16"})(inputs)[0][0]).max() < 1e-3
