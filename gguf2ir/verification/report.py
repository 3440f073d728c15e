"""Results in words, as tables for the terminal, and as a web page."""

import math
from bisect import bisect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jinja2

from gguf2ir.errors import OutputError
from gguf2ir.results import Figures, Verification

_GRADES = ("none", "negligible", "slight", "noticeable", "heavy", "ruinous")
_BOUNDS = {  # between the grades
    "kl_divergence": (1e-4, 0.01, 0.1, 0.5, 1.5),
    "cosine_distance": (1e-5, 0.001, 0.01, 0.05, 0.2),
    "largest_score_difference": (0.01, 0.1, 0.5, 1.5, 4),
}
NO_SAME_WEIGHTS = (
    "llama.cpp could not be run with this export's weights, so a fault smaller than their rounding would go unseen."
)
NOT_FINITE = "its outputs are not finite"
_WIDTH, _HEIGHT, _LEFT, _MARGIN = 900, 260, 56, 14  # of a plot
_SMALLEST = 1e-12


def percent(fraction: float) -> str:
    value = 100 * fraction
    return f"{value:.0f}%" if value >= 10 else f"{value:.2g}%" if value >= 0.001 else "<0.001%"


def small(number: float) -> str:
    return f"{number:.3g}" if number >= 1e-4 else "<0.0001"


_COLUMNS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "tokens": ("Tokens", str),
    "texts": ("Texts", str),
    "kl_divergence": ("KL", small),
    "mean_cosine": ("Cosine", "{:.6f}".format),
    "least_cosine": ("Least", "{:.6f}".format),
    "largest_score_difference": ("Score gap", small),
    "top1_agreement": ("Top-1", "{:.1%}".format),
    "perplexity": ("Perplexity", "{:.5g}".format),
    "source_perplexity": ("Source's", "{:.5g}".format),
    "error": ("Error", percent),
    "limit": ("Tolerance", percent),
    "continuation": ("Greedy", "{0[same_tokens]}/{0[tokens]}".format),
    "passed": ("", lambda passed: "ok" if passed else "FAILED"),
}


def grade(figures: Figures) -> str:
    measures: Mapping[str, Any] = (
        {"cosine_distance": 1 - figures["mean_cosine"]} if "mean_cosine" in figures else figures
    )
    return next(_GRADES[bisect(bounds, measures[name])] for name, bounds in _BOUNDS.items() if name in measures)


def is_ruined(figures: Figures) -> bool:
    return grade(figures) == _GRADES[-1]


def is_worth_calibrating(figures: Figures) -> bool:
    return grade(figures) in ("noticeable", "heavy")


def describe_loss(figures: Figures) -> str:
    return f"{grade(figures)}: {loss_in_figures(figures)}"


def loss_in_figures(figures: Figures) -> str:
    if "mean_cosine" in figures:
        detail = f"the embeddings of {figures['texts']} texts have cosine {figures['mean_cosine']:.5f} to llama.cpp's"
    elif "texts" in figures:
        gap = small(figures["largest_score_difference"])
        detail = f"{figures['texts']} scores differ from llama.cpp's by {gap} at most"
    else:
        detail = (
            f"it picks llama.cpp's next token {figures['top1_agreement']:.0%} of the time "
            f"(KL divergence {small(figures['kl_divergence'])}, on {figures['tokens']} tokens)"
        )
    return detail


def describe_tensors(tensors: list[str]) -> str:
    others = f" and {len(tensors) - 1} more" * (len(tensors) > 1)
    return f"its weights for {tensors[0]}{others} are not the source's"


def as_clause(sentence: str) -> str:
    return sentence[0].lower() + sentence[1:].removesuffix(".")


def run_table(result: Verification) -> list[list[str]]:
    """The first row of a table is its heading."""
    rows: list[Mapping[str, Any]] = []
    for run in result.runs:
        rows.append(run)
        details = {"  with the same weights": run["same_weights"], "  against the CPU in f32": run["against_cpu"]}
        rows += [{**detail, "label": label} for label, detail in details.items() if detail]
    if result.llama_cpp:
        rows.append({**result.llama_cpp, "label": "llama.cpp as it runs by default"})
    columns = {key: column for key, column in _COLUMNS.items() if any(row.get(key) is not None for row in rows)}
    cells = [
        [row["label"], *("" if row.get(key) is None else show(row[key]) for key, (_, show) in columns.items())]
        for row in rows
    ]
    return [["", *(heading for heading, _ in columns.values())], *cells]


def layer_table(result: Verification) -> list[list[str]]:
    rows = [["Input of", "Error", "Tolerance", ""]]
    for layer in result.layers:
        error, limit = layer["error"], layer["limit"]
        mark = "differs" if error is None or error > limit else ""
        rows.append([layer["node"], "not finite" if error is None else percent(error), percent(limit), mark])
    return rows


def findings(result: Verification) -> Iterator[tuple[str, str]]:
    """Labels and texts."""
    tokenizer = result.tokenizer
    yield "Loss", result.summary
    if tokenizer["texts"]:
        verdict = "differ from llama.cpp's" if tokenizer["differences"] else "the same as llama.cpp's"
        yield "Token ids", f"{verdict} ({tokenizer['texts']} texts)"
    if tokenizer["conversations"]:
        verdict = "differ from the source's" if tokenizer["chat_differences"] else "the same as the source's"
        yield "Chat", f"prompts {verdict} ({tokenizer['conversations']} conversations)"
    if (embeddings := result.image_embeddings) and embeddings["error"] is not None:
        yield "Images", f"embeddings differ from llama.cpp's by {percent(embeddings['error'])}, with the same weights"
    if continuation := result.runs[0]["continuation"]:
        yield "Continues", f"{continuation['prompt'][-40:]!r} with {continuation['text']!r}"
    broken = ", ".join(dict.fromkeys(rule["rule"] for rule in result.rules))
    yield "Rules", f"broken for the {result.device}: {broken}" if broken else f"all met for the {result.device}"
    for notice in result.notices:
        yield "Note", notice


@dataclass(frozen=True)
class TokenPoint:
    text: str
    value: float
    is_first: bool  # of its passage


def write_report(path: Path, result: Verification, source_name: str, points: Sequence[TokenPoint]) -> None:
    """One page, with no script and nothing to fetch."""
    # Names, tokens and templates come from the model's file, so everything is escaped.
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
    template = environment.from_string(Path(__file__).with_suffix(".html.jinja").read_text("utf-8"))
    errors = [value for layer in result.layers for value in (layer["error"], layer["limit"]) if value is not None]
    page = template.render(
        # Reports get shared, so local files are named without their folders.
        result=replace(result, source=source_name, output=Path(result.output.name)),
        findings=findings(result),
        run_table=run_table(result),
        layer_table=layer_table(result),
        points=points,
        layer_plot=_Plot(len(result.layers), errors),
        token_plot=_Plot(len(points), [point.value for point in points]),
    )
    try:
        path.write_bytes(page.encode(errors="replace"))
    except OSError as error:
        raise OutputError(f"Cannot write the report {path}: {error.strerror}.") from error


class _Plot:
    """Places `count` points from left to right, on a logarithmic axis that holds all `values`."""

    width, height, left = _WIDTH, _HEIGHT, _LEFT

    def __init__(self, count: int, values: Sequence[float]) -> None:
        exponents = [math.log10(max(value, _SMALLEST)) for value in values] or [0]
        self._count = count
        self._low = math.floor(min(exponents))
        self._high = max(math.ceil(max(exponents)), self._low + 1)

    def x(self, number: float) -> float:
        return round(_LEFT + (_WIDTH - _LEFT - _MARGIN) * (number + 0.5) / self._count, 1)

    def y(self, value: float | None) -> float:
        """None, for a value that is not finite, lies at the top."""
        exponent = self._high if value is None else math.log10(max(value, _SMALLEST))
        return round(_MARGIN + (_HEIGHT - 2 * _MARGIN) * (self._high - exponent) / (self._high - self._low), 1)

    def line(self, values: Sequence[float | None]) -> str:
        return " ".join(f"{self.x(number)},{self.y(value)}" for number, value in enumerate(values))

    def decades(self) -> list[float]:
        return [10.0**exponent for exponent in range(self._low, self._high + 1)]
