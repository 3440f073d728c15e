"""Figures and verdicts in plain words."""

from bisect import bisect
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gguf2ir.verification.limits import Verdict

_GRADES = ("none", "negligible", "slight", "noticeable", "heavy", "ruinous")
_BOUNDS = {  # between the grades
    "kl_divergence": (1e-4, 0.01, 0.1, 0.5, 1.5),
    "cosine_distance": (1e-5, 0.001, 0.01, 0.05, 0.2),
    "largest_score_difference": (0.01, 0.1, 0.5, 1.5, 4),
}
RUINED = (
    "This profile ruins the model: expect nonsense from it. "
    "Use --quality best, or a profile with smaller groups or more bits."
)
NO_TWIN = (
    "llama.cpp could not be run with this export's weights, so a fault smaller than their rounding would go unseen."
)
NOT_FINITE = "its outputs are not finite"


def grade(figures: Mapping[str, Any]) -> str:
    measures = {"cosine_distance": 1 - figures["mean_cosine"]} if "mean_cosine" in figures else figures
    return next(_GRADES[bisect(bounds, measures[name])] for name, bounds in _BOUNDS.items() if name in measures)


def is_ruined(figures: Mapping[str, Any]) -> bool:
    return grade(figures) == _GRADES[-1]


def is_worth_calibrating(figures: Mapping[str, Any]) -> bool:
    """A ruinous loss has advice of its own."""
    return grade(figures) in ("noticeable", "heavy")


def describe_loss(figures: Mapping[str, Any]) -> str:
    if "mean_cosine" in figures:
        detail = f"the embeddings of {figures['texts']} texts have cosine {figures['mean_cosine']:.5f} to llama.cpp's"
    elif "texts" in figures:
        detail = (
            f"{figures['texts']} scores differ from llama.cpp's by {small(figures['largest_score_difference'])} at most"
        )
    else:
        detail = (
            f"it picks llama.cpp's next token {figures['top1_agreement']:.0%} of the time "
            f"(KL divergence {small(figures['kl_divergence'])}, on {figures['tokens']} tokens)"
        )
    return f"{grade(figures)}: {detail}"


def describe_mismatch(verdict: "Verdict", with_same_weights: bool) -> str:
    place = (
        " past the attention window" * verdict.comparison.passage.is_past_window
        + " for single tokens" * verdict.is_of_steps
    )
    return (
        f"{'with the same weights, ' * with_same_weights}"
        f"its outputs{place} are {percent(verdict.error**0.5)} off llama.cpp's, "
        f"where rounding explains up to {percent(verdict.limit**0.5)}"
    )


def describe_strange(tensors: list[str]) -> str:
    others = f" and {len(tensors) - 1} more" * (len(tensors) > 1)
    return f"its weights for {tensors[0]}{others} are not the source's"


def cannot_run(error: Exception) -> str:
    return f"OpenVINO cannot run it ({error})"


def by_cause(causes: dict[str, str]) -> list[str]:
    """A sentence for each different cause, with the first run that has it."""
    first_runs = {cause: run for run, cause in reversed(causes.items())}
    return [f"The export fails ({run}): {cause}." for cause, run in reversed(first_runs.items())]


def percent(fraction: float) -> str:
    value = 100 * fraction
    return f"{value:.0f}%" if value >= 10 else f"{value:.2g}%" if value >= 0.001 else "<0.001%"


def small(number: float) -> str:
    return f"{number:.3g}" if number >= 1e-4 else "<0.0001"
