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
        "Processor time",
    )
    for levels in _series(outcomes):
        for each in levels:
            ratio = "" if each is levels[0] else f"{each.from_source / levels[0].from_source:.2f}×"
            figures = f"{each.size_bytes / 1e6:.0f}", f"{each.from_source:.4f}", ratio, f"{each.from_f16:.4f}"
            yield each.source, each.profile, each.quality, *figures, f"{each.top_1:.1%}", f"{each.seconds:.0f} s"


def plot(outcomes: Sequence[Outcome], path: Path) -> None:
    """A panel for each source, as one profile gives the same size from all of them."""
    figure = Figure(figsize=(10, 4.5), layout="constrained")
    sources = list(dict.fromkeys(each.source for each in outcomes))
    panels = dict(
        zip(sources, figure.subplots(1, len(sources), sharex=True, sharey=True, squeeze=False)[0], strict=True)
    )
    colors = {name: f"C{number}" for number, name in enumerate(dict.fromkeys(each.profile for each in outcomes))}
    for levels in _series(outcomes):
        axes, color = panels[levels[0].source], colors[levels[0].profile]
        sizes, losses = [each.size_bytes / 1e6 for each in levels], [each.from_f16 for each in levels]
        axes.plot(sizes, losses, color=color)
        for each, size, loss in zip(levels, sizes, losses, strict=True):
            marker = _MARKERS.get(each.quality, "D")
            axes.plot(size, loss, marker, color=color, markeredgecolor="black", markersize=11 if marker == "*" else 6)
    for source, axes in panels.items():
        axes.set(title=f"From {source}", xlabel="Weights, MB", yscale="log")
        axes.grid(alpha=0.3, which="both")
    figure.supylabel("KL divergence from F16", fontsize="medium")
    handles = [Line2D([], [], color="black", marker=m, linestyle="", label=level) for level, m in _MARKERS.items()]
    handles += [Line2D([], [], color=color, linewidth=4, label=name) for name, color in colors.items()]
    figure.legend(handles=handles, loc="outside right center", frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "gguf2ir"}):
        figure.savefig(path, metadata={"Date": None})


def _series(outcomes: Sequence[Outcome]) -> list[list[Outcome]]:
    return [list(levels) for _, levels in groupby(outcomes, lambda each: (each.source, each.profile))]
