"""Rewrite the table in docs/models.md from the conformance suite's report:

python ../shared/conformance/check.py | python -m benchmarks.architectures
"""

import re
import sys
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

PAGE = Path(__file__).parents[1] / "docs" / "models.md"
_GENERATED = re.compile(r"(?<=<!-- generated -->\n).*(?=<!-- end -->)", re.S)
_CELLS = {"ok": "yes", "no": "no"}


def render(report: Iterable[str]) -> str:
    """Models that fare alike share a row."""
    _, *rows, totals = (line.split() for line in report if line.strip())
    exported, refused = defaultdict(list), defaultdict(list)
    for name, export, *rest in rows:
        if export == "refused":
            refused[" ".join(rest).removeprefix("Error: ").partition(":")[0]].append(name)
        else:
            exported[tuple(_CELLS.get(cell, f"**{cell}**") for cell in rest[:4])].append(name)
    return "\n".join(
        [
            f"{' '.join(totals)}.\n",
            "| Logits agree | Stateful | PagedAttention | NPU pipeline | Models |\n|---|---|---|---|---|",
            *(f"| {' | '.join(cells)} | {', '.join(exported[cells])} |" for cells in sorted(exported, reverse=True)),
            "\n| Refusal | Models |\n|---|---|",
            *(f"| {reason} | {', '.join(names)} |" for reason, names in refused.items()),
            "",
        ]
    )


if __name__ == "__main__":
    table = render(sys.stdin)
    PAGE.write_text(_GENERATED.sub(lambda _: table, PAGE.read_text(encoding="utf-8")), encoding="utf-8", newline="\n")
