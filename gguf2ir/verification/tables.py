"""A result as rows of text, for the terminal and the report alike. A table's first row is its heading."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from gguf2ir.verification.result import Verification
from gguf2ir.verification.wording import percent, small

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
    "limit": ("Limit", percent),
    "continuation": ("Greedy", "{0[same_tokens]}/{0[tokens]}".format),
    "passed": ("", lambda passed: "ok" if passed else "FAILED"),
}


def runs(result: Verification) -> list[list[str]]:
    rows: list[Mapping[str, Any]] = []
    for run in result.runs:
        rows.append(run)
        if run["same_weights"]:
            rows.append(run["same_weights"] | {"label": "  with the same weights"})
        if run["against_cpu"]:
            rows.append(run["against_cpu"] | {"label": "  against the CPU in f32"})
    if result.llama_cpp:
        rows.append(result.llama_cpp | {"label": "llama.cpp as it runs by default"})
    columns = {key: column for key, column in _COLUMNS.items() if any(row.get(key) is not None for row in rows)}
    cells = [
        [row["label"], *("" if row.get(key) is None else show(row[key]) for key, (_, show) in columns.items())]
        for row in rows
    ]
    return [["", *(heading for heading, _ in columns.values())], *cells]


def layers(result: Verification) -> list[list[str]]:
    rows = [["Input of", "Error", "Limit", ""]]
    for site in result.layers:
        error, limit = site["error"], site["limit"]
        mark = "differs" if error is None or error > limit else ""
        rows.append([site["node"], "not finite" if error is None else percent(error), percent(limit), mark])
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
    if continuation := result.runs[0]["continuation"]:
        yield "Continues", f"{continuation['prompt'][-40:]!r} with {continuation['text']!r}"
    broken = ", ".join(dict.fromkeys(rule["rule"] for rule in result.rules))
    yield "Rules", f"the {result.device}'s are {f'not all kept: {broken}' if broken else 'kept'}"
    for notice in result.notices:
        yield "Note", notice
