"""Each mechanism gives llama.cpp's logits."""

import numpy as np
import pytest

from gguf2ir.graph import ops
from tests.lower.harness import MAX_ERROR, assert_agrees, errors, make_pair, tokens
from tests.support.tiny_architectures import ARCHITECTURES, EXPERTS, HIDDEN, WIDTH

GENERATING = [kind for kind in ARCHITECTURES if kind != "bert"]


@pytest.mark.parametrize("kind", GENERATING)
def test_a_padded_batch_has_llama_cpps_logits_in_the_prompt_and_after_it(pair, kind):
    assert_agrees(pair(kind), tokens(30), tokens(21))


@pytest.mark.parametrize("kind", ["llama", "qwen35", "granitehybrid"])
def test_states_follow_their_beams(pair, kind):
    rows = np.stack([tokens(9), tokens(9, seed=1)])
    positions, request = np.tile(np.arange(9), (2, 1)), pair(kind).compiled().create_infer_request()
    request.infer([rows[:, :8].copy(), np.ones((2, 8), np.int64), positions[:, :8].copy(), np.int32([0, 1])])
    swapped = request.infer(
        [rows[::-1, 8:].copy(), np.ones((2, 9), np.int64), positions[:, 8:].copy(), np.int32([1, 0])]
    )
    expected = np.stack(pair(kind).expected(*rows[::-1]))
    assert errors(expected[:, -1:], swapped[0]).max() < MAX_ERROR


def _in_each_layer(**tensors):
    return {f"blk.{layer}.{name.replace('__', '.')}": value for layer in (0, 1) for name, value in tensors.items()}


MIXTURES = {
    "one expert": {"settings": {"expert_used_count": 1}},
    "every expert": {"settings": {"expert_used_count": EXPERTS}},
    "a scale for each expert": {
        "tensors": _in_each_layer(**{f"ffn_{part}_exps__scale": (EXPERTS,) for part in ("gate", "up", "down")})
    },
}


@pytest.mark.parametrize("options", MIXTURES.values(), ids=MIXTURES)
def test_mixtures_become_one_node_and_agree(tmp_path, options):
    pair = make_pair(tmp_path, "qwen3moe", **options)
    assert (pair.count(ops.Experts), pair.count(ops.ExpertLinear)) == (2, 0)
    assert_agrees(pair, tokens(12), tokens(9))


def test_fused_gate_and_up_experts_are_split_by_rows(tmp_path):
    fused = {"blk.1.ffn_gate_up_exps.weight": (EXPERTS, 2 * HIDDEN, WIDTH)}
    dropped = dict.fromkeys(("blk.1.ffn_gate_exps.weight", "blk.1.ffn_up_exps.weight"))
    pair = make_pair(tmp_path, "deepseek2", tensors=fused | dropped)
    assert pair.count(ops.Experts) == 1
    assert_agrees(pair, tokens(12))


@pytest.mark.parametrize("groups", [1, 4])
def test_one_key_head_for_all_or_for_each(tmp_path, groups):
    shapes = _in_each_layer(attn_k__weight=(64 * groups, WIDTH), attn_v__weight=(64 * groups, WIDTH))
    pair = make_pair(tmp_path, "llama", settings={"attention.head_count_kv": groups}, tensors=shapes, tied=True)
    assert_agrees(pair, tokens(12), tokens(9))
