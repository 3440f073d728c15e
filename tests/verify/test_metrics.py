"""The figures, against values worked out by hand, and the verdicts that rest on them."""

import math
from types import SimpleNamespace

import numpy as np
import pytest

from gguf2ir.verification.metrics import Comparison, compare, figures
from gguf2ir.verification.passages import Passage
from gguf2ir.verification.reference import Reference

TASK = "text-generation"
PASSAGE = Passage((np.array([0, 1]),), scored=2)


def compared(expected, found):
    return compare(TASK, PASSAGE, np.array(expected, np.float32), np.array(found, np.float32))


def test_divergence_agreement_and_perplexity():
    comparison = compared(np.log([[0.75, 0.25], [0.9, 0.1]]), np.log([[0.4, 0.6], [0.9, 0.1]]) + 5)
    divergence = (0.75 * math.log(0.75 / 0.4) + 0.25 * math.log(0.25 / 0.6)) / 2
    expected = {"tokens": 2, "kl_divergence": divergence, "top1_agreement": 0.5}
    assert figures(TASK, [comparison]) == pytest.approx(expected | {"perplexity": 1 / 0.6, "source_perplexity": 4})


def test_a_forbidden_token_must_be_forbidden_on_both_sides():
    forbidding = [[1, 2, -np.inf]] * 2
    assert compared(forbidding, forbidding).errors.tolist() == [0, 0]
    assert compared(forbidding, [[1, 2, -65504]] * 2).errors.tolist() == [0, 0]
    assert compared(forbidding, [[1, 2, 0]] * 2).errors.min() > 0.5
    assert not compared(forbidding, [[1, 2, np.nan]] * 2).is_finite
    assert not compared([[1, 2, 0]] * 2, forbidding).is_finite


@pytest.mark.parametrize(
    ("has_experts", "passages", "passes"),
    [
        (False, [[0, 0, 0, 0], [0, 0, 0, 1]], False),
        (True, [[0, 0, 0, 1]], True),  # a late tie
        (True, [[1, 1, 1, 1], [0, 0, 0, 0]], True),  # an early one
        (True, [[0, 0, 1, 1], [0, 0, 1, 1]], False),
        (True, [[0] * 10 + [1, 1], [0] * 12], True),
        (True, [[0] * 10 + [1, 1]] * 2, False),  # Only the single steps are wrong, but always.
    ],
)
def test_only_a_tie_between_experts_is_forgiven(has_experts, passages, passes, monkeypatch):
    model = SimpleNamespace(architecture="llama", metadata={}, tensors={}, integer=lambda key: None)
    export = SimpleNamespace(task=TASK, generates=True, has_experts=has_experts, context_length=64, roundings={})
    monkeypatch.setattr("gguf2ir.verification.reference.model_sizes", lambda model: {})
    monkeypatch.setattr(Reference, "_control", lambda self, passage: np.full(12, 1e-4))
    comparisons = [Comparison(PASSAGE, np.array(errors, float)) for errors in passages]
    assert (Reference(model, None, export).judge(comparisons).problem is None) == passes
