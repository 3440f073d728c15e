"""What the benchmarks share: each takes a `Setup` and yields a table's rows, the heading first."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

FILE_TYPES = ("Q4_K_M", "Q4_0", "Q8_0")
Row = tuple[str, ...]


@dataclass(frozen=True)
class Setup:
    scratch: Path  # an empty folder on the disk that holds the models
    optimum_cli: Path | None


def markdown(rows: Iterable[Row]) -> str:
    return "\n".join(lines(rows))


def lines(rows: Iterable[Row]) -> Iterator[str]:
    for number, row in enumerate(rows):
        yield "| " + " | ".join(row) + " |"
        if not number:
            yield "|" + "---|" * len(row)
