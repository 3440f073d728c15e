"""What the benchmarks share: each takes a `Setup` and yields a table's rows, the heading first."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

FILE_TYPES = ("Q4_K_M", "Q4_0", "Q8_0")
Row = tuple[str, ...]


@dataclass(frozen=True)
class Setup:
    scratch: Path  # an empty folder on the disk that holds the models
    optimum_cli: Path | None


def markdown(rows: Iterable[Row]) -> str:
    heading, *body = ("| " + " | ".join(row) + " |" for row in rows)
    return "\n".join([heading, "|" + "---|" * (heading.count("|") - 1), *body])
