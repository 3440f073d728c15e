"""Whether a run lies further from llama.cpp than rounding can explain."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gguf2ir.verification.measures import FORBIDDEN, Comparison
from gguf2ir.verification.oracle import Oracle
from gguf2ir.verification.passages import Passage
from gguf2ir.verification.setups import Setup

LEAST_LIMIT = 1e-5  # f32 arithmetic in another order comes to about 1e-11.
_DEVICE_NOISE = 0.05  # Devices compute in 16 bits by default, and round activations and the cache to 8.
_F16_CACHE_NOISE = 1e-3  # The NPU pipeline's, which shows once no rounding of weights covers it.
# The fewer numbers an error is averaged over, the more it varies between two roundings that are equally good.
_TIMES_THE_CONTROL = {"text-generation": 3, "embedding": 4, "rerank": 30}
_DEVIATIONS, _LEAST_SHORTFALL = 4, 0.05


@dataclass(frozen=True)
class Verdict:
    """On one passage."""

    comparison: Comparison
    error: float
    limit: float

    @property
    def excess(self) -> float:
        return self.error / self.limit


def typical_error(errors: np.ndarray, has_experts: bool) -> float:
    """A near tie between two experts may fall either way, so with experts the worst quarter does not count."""
    return float(np.sort(errors)[: len(errors) - has_experts * (len(errors) // 4)].mean())


def allowed_error(control_errors: np.ndarray, oracle: Oracle) -> float:
    return max(_TIMES_THE_CONTROL[oracle.export.task] * typical_error(control_errors, oracle.has_experts), LEAST_LIMIT)


def judge(comparisons: Sequence[Comparison], oracle: Oracle, setup: Setup) -> Verdict:
    """The passage that decides. The comparisons must be finite.

    A tie between experts early in a passage moves all that follows, whereas a fault shows in every passage. So with
    experts the best passage of each length speaks for the others.
    """
    verdicts = [_verdict(comparison, oracle, setup) for comparison in comparisons]
    if oracle.has_experts:
        kinds = (
            [each for each in verdicts if each.comparison.passage.is_past_window is kind] for kind in (False, True)
        )
        verdicts = [min(kind, key=lambda verdict: verdict.excess) for kind in kinds if kind]
    return max(verdicts, key=lambda verdict: verdict.excess)


def is_plausible(written: np.ndarray, logits: np.ndarray, limit: float, has_experts: bool) -> bool:
    """Whether each token of a greedy continuation is llama.cpp's first choice, or within the allowed error of it."""
    shortfalls = logits.max(1) - logits[np.arange(len(written)), written]
    spreads = logits.std(1, where=logits > FORBIDDEN)
    misses = shortfalls > spreads * max(_DEVIATIONS * limit**0.5, _LEAST_SHORTFALL)
    return bool(misses.mean() <= (0.25 if has_experts else 0))


def limit_for(passage: Passage, oracle: Oracle, setup: Setup, last: int = 0) -> float:
    """On the `last` of the passage's outputs, or on all."""
    limit = allowed_error(oracle.control(passage).errors[-last:], oracle)
    if not setup.is_precise:
        return limit + _DEVICE_NOISE
    return limit + _F16_CACHE_NOISE if oracle.is_twin and setup.backend == "npu" else limit


def _verdict(comparison: Comparison, oracle: Oracle, setup: Setup) -> Verdict:
    limit = limit_for(comparison.passage, oracle, setup, last=len(comparison.errors))
    return Verdict(comparison, typical_error(comparison.errors, oracle.has_experts), limit)
