"""The table and the plot of `benchmarks.quality`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from benchmarks.report import Row

OPTIMUM = "optimum-intel"
_MARKERS = {"fast": "o", "good": "s", "best": "*", "no data": "o"}


@dataclass(frozen=True)
class Case:
    model: str
    source: str
    profile: str
    quality: str = "fast"
    max_size: str = ""
    recall: bool = False  # It takes longer than the KL divergence.

    @property
    def name(self) -> str:
        return f"{self.model} {self.source} {self.profile} {self.quality} {self.max_size}".strip()


@dataclass(frozen=True)
class Outcome:
    case: Case
    size_bytes: int  # of the folder
    seconds: float
    divergence: float  # from F16
    later_divergence: float  # after the first token
    top_1: float  # agreement with F16
    recall: float | None


def table(outcomes: Sequence[Outcome]) -> Iterator[Row]:
    yield (
        "Model",
        "Source",
        "Profile",
        "Level",
        "MB",
        "KL from F16",
        "After token 1",
        "Top-1",
        "Recall",
        "Processor time",
    )
    for each in outcomes:
        case, recall = each.case, "" if each.recall is None else f"{each.recall:.0%}"
        profile = case.profile + f", `--max-size {case.max_size}`" * bool(case.max_size)
        losses = f"{each.divergence:.4f}", f"{each.later_divergence:.4f}"
        figures = f"{each.size_bytes / 1e6:.0f}", *losses, f"{each.top_1:.1%}", recall
        yield case.model, case.source, profile, case.quality, *figures, f"{each.seconds:.0f} s"


def plot(outcomes: Sequence[Outcome], path: Path) -> None:
    """A panel for each model, and a colour for each source and profile."""
    figure = Figure(figsize=(12, 4.5), layout="constrained")
    models = list(dict.fromkeys(each.case.model for each in outcomes))
    panels = dict(zip(models, figure.subplots(1, len(models), sharey=True, squeeze=False)[0], strict=True))
    colors: dict[str, str] = {}
    for each in outcomes:
        case, marker = each.case, _MARKERS.get(each.case.quality, "D")
        label = f"{case.profile}{' --max-size' * bool(case.max_size)}, from {case.source}"
        style = {"color": colors.setdefault(label, f"C{len(colors)}"), "markersize": 13 if marker == "*" else 7}
        panels[case.model].plot(each.size_bytes / 1e6, each.divergence, marker, markeredgecolor="black", **style)
    for model, axes in panels.items():
        axes.set(title=model, xlabel="Size of the folder, MB", yscale="log")
        axes.grid(alpha=0.3, which="both")
    figure.supylabel("KL divergence from F16", fontsize="medium")
    levels = {"fast, or no data": "o", "good": "s", "best": "*", "AWQ": "D"}
    handles = [Line2D([], [], color="black", marker=m, linestyle="", label=level) for level, m in levels.items()]
    handles += [Line2D([], [], color=color, linewidth=4, label=name) for name, color in colors.items()]
    figure.legend(handles=handles, loc="outside right center", frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "gguf2ir"}):
        figure.savefig(path, metadata={"Date": None})
