"""Rewrite the table in docs/models.md from the results of the three sweeps:

python -m tools.architectures CONFORMANCE.txt GPU.jsonl NPU.jsonl
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from benchmarks.report import Row, markdown
from tools.npu_sweep import KINDS, VARIATIONS, Case, read_results

PAGE = Path(__file__).parents[1] / "docs" / "models.md"
_GENERATED = re.compile(r"(?<=<!-- generated -->\n).*?(?=<!-- end -->)", re.S)
_COLUMNS = ("CPU", "GPU", "NPU", "PagedAttention by default")
# The names that people know, and the values of general.architecture that llama.cpp's converter gives them.
_FAMILIES = {
    "Llama 2, Llama 3, Mistral 7B, Mixtral, SmolLM2": ("llama",),
    "Llama 4": ("llama4",),
    "Qwen 2, Qwen 2.5": ("qwen2", "qwen2moe"),
    "Qwen 3": ("qwen3", "qwen3moe"),
    "Qwen 3.5": ("qwen35", "qwen35moe"),
    "Gemma 2": ("gemma2",),
    "Gemma 3, Gemma 4": ("gemma3", "gemma4"),
    "Phi-3, Phi-4": ("phi3",),
    "Ministral 3, Mistral Small 4": ("mistral3", "mistral4"),
    "DeepSeek V2, V3, R1, V3.2": ("deepseek2", "deepseek32"),
    "GLM-5": ("glm-dsa",),
    "gpt-oss": ("gpt-oss",),
    "Granite 3": ("granite", "granitemoe"),
    "Granite 4 hybrids": ("granitehybrid",),
    "LFM2": ("lfm2",),
    "Kimi Linear": ("kimi-linear",),
}
Cells = tuple[str, ...]
NpuResults = dict[Case, dict[str, Any]]


def render(report: list[str], gpu: dict[str, str], npu: NpuResults) -> str:
    _, *rows, _ = (line.split() for line in report if line.strip())
    exported: dict[str, Cells] = {}
    refused = []
    for name, export, *verdicts in rows:
        if export == "refused":
            refused.append(name)
            continue
        logits, stateful, paged = verdicts[:3]
        cpu = stateful if logits == "ok" else logits
        exported[name] = (_cell(cpu), _cell(gpu[name]), _npu_cell(npu[Case(name)]), _cell(paged))
    on_cpu, on_gpu, on_npu, paged_count = (
        sum(cell in ("yes", "properties") for cell in column) for column in zip(*exported.values(), strict=True)
    )
    totals = (
        f"Of {len(rows)} test models, {on_cpu} pass on the CPU, {on_gpu} on the GPU and {on_npu} on the NPU, "
        f"and {paged_count} use PagedAttention.\nThese {len(refused)} are refused: {_architectures(refused)}."
    )
    return "\n\n".join([markdown(_table(exported)), totals, _variations(npu)]) + "\n"


def _table(exported: dict[str, Cells]) -> Iterator[Row]:
    """Within a family, and among the other models, those with the same results share a row."""
    family_of = {architecture: family for family, members in _FAMILIES.items() for architecture in members}
    groups: dict[str, dict[Cells, list[str]]] = {family: defaultdict(list) for family in (*_FAMILIES, "Others")}
    for name, cells in exported.items():
        groups[family_of.get(_architecture(name), "Others")][cells].append(name)
    yield "Model", *_COLUMNS, "`general.architecture`"
    for family, by_result in groups.items():
        for cells, names in sorted(by_result.items(), key=lambda group: -len(group[1])):
            yield family, *cells, _architectures(names)


def _architecture(model: str) -> str:
    """A test model is named after its architecture, with -dense or -moe."""
    return model.rpartition("-")[0]


def _architectures(models: Iterable[str]) -> str:
    return ", ".join(dict.fromkeys(map(_architecture, models)))


def _cell(verdict: str) -> str:
    return {"ok": "yes", "no": "no"}.get(verdict, f"**{verdict}**")


def _npu_cell(result: dict[str, Any]) -> str:
    return "properties" if result["npu"] == "ok" and result["properties"] else _cell(result["npu"])


def _variations(npu: NpuResults) -> str:
    results = {
        f"{name} with {title}": npu[replace(Case(name), **change)]
        for title, change in VARIATIONS.items()
        for name in KINDS.values()
    }
    seconds = [result["seconds"] for result in results.values() if result["npu"] == "ok"]
    failed = [case for case, result in results.items() if result["npu"] != "ok"]
    return (
        f"One model of each kind ({_architectures(KINDS.values())})\n"
        "is also compiled with other NPU profiles, prompt limits, "
        f"platforms, depths and an older driver's settings.\nOf those {len(results)} cases, {len(seconds)} compile, "
        f"in {min(seconds):.0f} to {max(seconds):.0f} core-seconds under Wine."
    ) + (f" **These fail: {'; '.join(failed)}.**" if failed else "")


@click.command()
@click.argument("results", nargs=3, type=click.Path(exists=True, dir_okay=False, path_type=Path))
def main(results: tuple[Path, Path, Path]) -> None:
    """RESULTS are the output of the conformance suite's check.py, and the files of gpu_sweep and npu_sweep."""
    report, gpu = (path.read_text(encoding="utf-8").splitlines() for path in results[:2])
    tables = render(report, {row["model"]: row["gpu"] for row in map(json.loads, gpu)}, read_results(results[2]))
    PAGE.write_text(_GENERATED.sub(lambda _: tables, PAGE.read_text(encoding="utf-8")), encoding="utf-8", newline="\n")


if __name__ == "__main__":
    main()
