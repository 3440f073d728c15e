"""The table and the plot of `benchmarks.quality`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from benchmarks.report import Row

OPTIMUM = "optimum-intel"
_MARKERS = {"fast": "o", "good": "s", "best": "*"}


@dataclass(frozen=True)
class Outcome:
    source: str
    profile: str
    quality: str
    size_bytes: int
    seconds: float
    from_source: float  # KL divergence
    from_f16: float
    top_1: float  # agreement with F16


def table(outcomes: Sequence[Outcome]) -> Iterator[Row]:
    yield (
        "Source",
        "Profile",
        "Level",
        "MB",
        "KL from source",
        "Against the first level",
        "KL from F16",
        "Top-1",
        "Time",
    )
    for levels in _series(outcomes):
        for each in levels:
            ratio = "" if each is levels[0] else f"{each.from_source / levels[0].from_source:.2f}×"
            figures = f"{each.size_bytes / 1e6:.0f}", f"{each.from_source:.4f}", ratio, f"{each.from_f16:.4f}"
            yield each.source, each.profile, each.quality, *figures, f"{each.top_1:.1%}", f"{each.seconds:.0f} s"


def plot(outcomes: Sequence[Outcome], path: Path) -> None:
    figure = Figure(figsize=(9, 5.5), layout="constrained")
    axes = figure.subplots()
    handles = [Line2D([], [], color="black", marker=m, linestyle="", label=level) for level, m in _MARKERS.items()]
    for levels, color in zip(_series(outcomes), matplotlib.color_sequences["Paired"][::-1], strict=False):
        sizes, losses = [each.size_bytes / 1e6 for each in levels], [each.from_f16 for each in levels]
        handles += axes.plot(sizes, losses, color=color, label=f"{levels[0].profile}, from {levels[0].source}")
        for each, size, loss in zip(levels, sizes, losses, strict=True):
            marker = _MARKERS.get(each.quality, "D")
            axes.plot(size, loss, marker, color=color, markeredgecolor="black", markersize=12 if marker == "*" else 7)
    axes.set(xlabel="Weights, MB", ylabel="KL divergence from F16", yscale="log", title="SmolLM2-135M-Instruct")
    axes.grid(alpha=0.3)
    figure.legend(handles=handles, loc="outside right center", frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "gguf2ir"}):
        figure.savefig(path, metadata={"Date": None})


def _series(outcomes: Sequence[Outcome]) -> list[list[Outcome]]:
    return [list(levels) for _, levels in groupby(outcomes, lambda each: (each.source, each.profile))]
