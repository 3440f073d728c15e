"""Rewrite the tables in docs/models.md from the results of the three sweeps:

python -m benchmarks.architectures CONFORMANCE.txt GPU.jsonl NPU.jsonl
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from benchmarks.npu_sweep import KINDS, VARIATIONS, Case, read_results
from benchmarks.report import Row, markdown

PAGE = Path(__file__).parents[1] / "docs" / "models.md"
_GENERATED = re.compile(r"(?<=<!-- generated -->\n).*(?=<!-- end -->)", re.S)
_CELLS = {"ok": "yes", "no": "no", "refused": "refused", "fails": "fails"}
_COLUMNS = ("Logits agree", "Stateful", "PagedAttention", "GPU plugin", "NPU pipeline", "Compiles for the NPU")
NpuResults = dict[Case, dict[str, Any]]


def render(report: list[str], gpu: dict[str, str], npu: NpuResults) -> str:
    """Models that fare alike share a row."""
    _, *rows, _ = (line.split() for line in report if line.strip())
    exported, refused = defaultdict(list), defaultdict(list)
    for name, export, *rest in rows:
        if export == "refused":
            refused[" ".join(rest).removeprefix("Error: ").partition(":")[0]].append(name)
        else:
            exported[*map(_cell, (*rest[:3], gpu[name])), *_npu_cells(npu[Case(name)])].append(name)
    totals = [
        str(sum(len(names) for cells, names in exported.items() if cells[column].startswith("yes")))
        for column in range(len(_COLUMNS))
    ]
    groups = [(*cells, ", ".join(exported[cells])) for cells in sorted(exported, key=lambda x: -len(exported[x]))]
    tables: tuple[Iterable[Row], ...] = (
        [(*_COLUMNS, "Models"), *groups, (*totals, f"In all, of {len(rows)}")],
        [("Refusal", "Models"), *((reason, ", ".join(names)) for reason, names in refused.items())],
        _variations(npu),
    )
    return "\n\n".join(map(markdown, tables)) + "\n"


def _cell(verdict: str) -> str:
    return _CELLS.get(verdict, f"**{verdict}**")


def _npu_cells(result: dict[str, Any]) -> tuple[str, str]:
    if result["npu"] in ("no", "refused"):
        return _cell(result["npu"]), "no"
    return "yes, with properties" if result["properties"] else "yes", _cell(result["npu"])


def _variations(npu: NpuResults) -> Iterator[Row]:
    yield "Seconds to compile for the NPU", *KINDS
    for title, change in [("As above", dict[str, Any]()), *VARIATIONS.items()]:
        results = (npu[replace(Case(name), **change)] for name in KINDS.values())
        yield title, *(f"{each['seconds']:.0f}" if each["npu"] == "ok" else _cell(each["npu"]) for each in results)


@click.command()
@click.argument("results", nargs=3, type=click.Path(exists=True, dir_okay=False, path_type=Path))
def main(results: tuple[Path, Path, Path]) -> None:
    """RESULTS are the output of the conformance suite's check.py, and the files of gpu_sweep and npu_sweep."""
    report, gpu = (path.read_text(encoding="utf-8").splitlines() for path in results[:2])
    tables = render(report, {row["model"]: row["gpu"] for row in map(json.loads, gpu)}, read_results(results[2]))
    PAGE.write_text(_GENERATED.sub(lambda _: tables, PAGE.read_text(encoding="utf-8")), encoding="utf-8", newline="\n")


if __name__ == "__main__":
    main()
