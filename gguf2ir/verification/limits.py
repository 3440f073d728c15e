"""Whether a run lies further from llama.cpp than rounding can explain."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gguf2ir.reference.rounding import EXACT, Arithmetic
from gguf2ir.verification.measures import FORBIDDEN, Comparison
from gguf2ir.verification.oracle import Oracle
from gguf2ir.verification.passages import SINGLE_STEPS, Passage

LEAST_LIMIT = 1e-5  # f32 arithmetic in another order comes to about 1e-11.
# The fewer numbers an error is averaged over, the more it varies between two roundings that are equally good.
_TIMES_THE_CONTROL = {"text-generation": 3, "embedding": 4, "rerank": 30}
_MORE_FOR_DEVICES = 3  # Their kernels also round weights and partial sums, which the control does not.
_DEVIATIONS, _LEAST_SHORTFALL = 4, 0.05


@dataclass(frozen=True)
class Verdict:
    """On one passage."""

    comparison: Comparison
    error: float
    limit: float
    is_of_steps: bool = False

    @property
    def excess(self) -> float:
        return self.error / self.limit


def typical_error(errors: np.ndarray, has_experts: bool) -> float:
    """A near tie between two experts may fall either way, so with experts the worst quarter does not count."""
    return float(np.sort(errors)[: len(errors) - has_experts * (len(errors) // 4)].mean())


def allowed_error(control_errors: np.ndarray, oracle: Oracle) -> float:
    return max(_TIMES_THE_CONTROL[oracle.export.task] * typical_error(control_errors, oracle.has_experts), LEAST_LIMIT)


def judge(comparisons: Sequence[Comparison], oracle: Oracle, arithmetic: Arithmetic = EXACT) -> Verdict:
    """The passage that decides. The comparisons must be finite.

    A tie between experts early in a passage moves all that follows, whereas a fault shows in every passage. So with
    experts the best passage of each length speaks for the others, as it always does for the few single steps.
    """
    whole, steps = [], []
    for comparison in comparisons:
        passage, errors = comparison.passage, comparison.errors
        limit = limit_for(passage, oracle, arithmetic, last=len(errors))
        whole.append(Verdict(comparison, typical_error(errors, oracle.has_experts), limit))
        if oracle.export.generates:
            limit = max(limit, limit_for(passage, oracle, arithmetic, last=SINGLE_STEPS))
            steps.append(Verdict(comparison, error_of_steps(errors), limit, is_of_steps=True))
    verdict = max(_best_of_each_length(whole) if oracle.has_experts else whole, key=_excess)
    return next((each for each in (verdict, *_best_of_each_length(steps)) if each.excess > 1), verdict)


def error_of_steps(errors: np.ndarray) -> float:
    """The last tokens are fed one by one, as in generation. A fault there would be lost among all the others."""
    return float(errors[-SINGLE_STEPS:].min())


def is_plausible(written: np.ndarray, logits: np.ndarray, limit: float, has_experts: bool) -> bool:
    """Whether each token of a greedy continuation is llama.cpp's first choice, or within the allowed error of it."""
    shortfalls = logits.max(1) - logits[np.arange(len(written)), written]
    spreads = logits.std(1, where=logits > FORBIDDEN)
    misses = shortfalls > spreads * max(_DEVIATIONS * limit**0.5, _LEAST_SHORTFALL)
    return bool(misses.mean() <= (0.25 if has_experts else 0))


def limit_for(passage: Passage, oracle: Oracle, arithmetic: Arithmetic, last: int = 0) -> float:
    """On the `last` of the passage's outputs, or on all."""
    limit = allowed_error(oracle.control(passage).errors[-last:], oracle)
    if arithmetic == EXACT:
        return limit
    noise = typical_error(oracle.noise(passage, arithmetic).errors[-last:], oracle.has_experts)
    return limit + _TIMES_THE_CONTROL[oracle.export.task] * _MORE_FOR_DEVICES * noise


def _best_of_each_length(verdicts: Sequence[Verdict]) -> list[Verdict]:
    kinds = ([each for each in verdicts if each.comparison.passage.is_past_window is kind] for kind in (False, True))
    return [min(kind, key=_excess) for kind in kinds if kind]


def _excess(verdict: Verdict) -> float:
    return verdict.excess
