"""How far one set of outputs lies from another."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from gguf2ir.errors import VerificationError
from gguf2ir.results import Figures
from gguf2ir.verification.passages import SINGLE_STEPS, Passage

FORBIDDEN = -1e4  # A logit below this stands for a token that the model may never write.


@dataclass(frozen=True)
class Comparison:
    """Each array has an entry for each token, or for each text of a batch."""

    passage: Passage
    errors: np.ndarray  # the normalized squared error, which decides the verdict; NaN if not finite
    details: dict[str, np.ndarray] = field(default_factory=dict)

    @property
    def is_finite(self) -> bool:
        return bool(np.isfinite(self.errors).all())


def compare(task: str, passage: Passage, expected: np.ndarray, found: np.ndarray) -> Comparison:
    """`found` may cover only the last of the tokens."""
    expected = expected[-len(found) :]
    if expected.shape != found.shape:
        raise VerificationError(
            f"The export has {found.shape[-1]} outputs and llama.cpp {expected.shape[-1]}, so they are two models; "
            "give the file that the folder was exported from."
        )
    with np.errstate(all="ignore"):
        if task == "embedding":
            lengths = np.linalg.norm(expected, axis=1) * np.linalg.norm(found, axis=1)
            cosines = (expected.astype(float) * found).sum(1) / lengths
            return Comparison(passage, relative_errors(expected, found), {"cosine": np.minimum(cosines, 1)})
        if task == "rerank":  # A score near zero is no more exact than any other.
            gaps = np.abs(found - expected)[:, 0]
            details = {"score_gap": gaps, "same_top": np.array([expected.argmax() == found.argmax()])}
            return Comparison(passage, gaps**2 / (1 + np.mean(expected**2)), details)
        following = [*passage.rows[0][1:], None][-len(found) :]
        errors, divergences, same_top, *surprises = np.array(list(map(_next_token, expected, found, following))).T
        details = {"surprise": surprises[0][:-1], "surprise_found": surprises[1][:-1]}
        return Comparison(passage, errors, details | {"kl": divergences, "same_top": same_top})


def relative_errors(expected: np.ndarray, found: np.ndarray) -> np.ndarray:
    squared_sizes = np.square(expected, dtype=float).sum(-1)
    return np.square(found - expected, dtype=float).sum(-1) / np.maximum(squared_sizes, np.finfo(np.float32).tiny)


def _next_token(expected: np.ndarray, found: np.ndarray, token: int | None) -> tuple[float, ...]:
    right, ours = compared = expected, found
    if expected.min() < FORBIDDEN:  # Where only one side forbids a token, the difference is large and yet finite.
        right, ours = np.maximum(expected, FORBIDDEN), np.maximum(found, FORBIDDEN)
        allowed = (right > FORBIDDEN) | (ours != FORBIDDEN)
        compared = right[allowed], ours[allowed]
    error = relative_errors(*(logits - logits.mean() for logits in compared))
    log_p, log_q = _log_softmax(right), _log_softmax(ours)
    surprises = (0, 0) if token is None else (-log_p[token], -log_q[token])
    return float(error), max(np.exp(log_p) @ (log_p - log_q), 0), right.argmax() == ours.argmax(), *surprises


def _log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits.astype(float) - logits.max()
    return shifted - np.log(np.exp(shifted).sum())


def counted_errors(errors: np.ndarray, has_experts: bool) -> np.ndarray:
    """A near tie between two experts may fall either way, so with experts the worst quarter does not count."""
    return np.sort(errors)[: len(errors) - has_experts * (len(errors) // 4)]


def mean_error(errors: np.ndarray, has_experts: bool) -> float:
    return float(counted_errors(errors, has_experts).mean())


def step_error(errors: np.ndarray) -> float:
    """Of the last tokens, which are fed one by one as in generation. The mean over all would hide a fault there."""
    return float(errors[-SINGLE_STEPS:].min())


def figures(task: str, comparisons: Sequence[Comparison]) -> Figures:
    """Over all these passages, whose outputs must be finite."""

    def joined(name: str) -> np.ndarray:
        return np.concatenate([comparison.details[name] for comparison in comparisons])

    count = sum(len(comparison.errors) for comparison in comparisons)
    if task == "embedding":
        cosines = joined("cosine")
        return Figures(texts=count, mean_cosine=cosines.mean().item(), least_cosine=cosines.min().item())
    agreement = joined("same_top").mean().item()
    if task == "rerank":
        return Figures(texts=count, largest_score_difference=joined("score_gap").max().item(), top1_agreement=agreement)
    return Figures(
        tokens=count,
        kl_divergence=joined("kl").mean().item(),
        top1_agreement=agreement,
        perplexity=_perplexity(joined("surprise_found")),
        source_perplexity=_perplexity(joined("surprise")),
    )


def _perplexity(surprises: np.ndarray) -> float:
    return float(np.exp(min(surprises.sum() / max(len(surprises), 1), 700)))  # Above that a float overflows.
