"""What the sweeps over the conformance models share: the models, and a results file that a later run continues."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click

from tests.conformance import zoo

Row = dict[str, Any]


def sweep_command(function: Callable[..., None]) -> click.Command:
    """Gives it the arguments `results` and `names`."""
    for parameter in (
        click.argument("names", nargs=-1),
        click.argument("results", type=click.Path(dir_okay=False, path_type=Path)),
    ):
        function = parameter(function)
    return click.command()(function)


class Models:
    """`names` are the chosen ones, or else all that should export."""

    def __init__(self, chosen: Sequence[str]) -> None:
        self._skeletons = zoo.load_skeletons()
        if unknown := set(chosen) - set(self._skeletons):
            raise click.UsageError(f"There is no model {min(unknown)}.")
        self.names = list(chosen) or [name for name, each in self._skeletons.items() if each["group"] != "refuse"]

    def write(self, name: str, folder: str, depth: int = 1) -> Path:
        return zoo.build(zoo.deepen(self._skeletons[name], depth), Path(folder, "model.gguf"))


def read_rows(results: Path) -> list[Row]:
    return list(map(json.loads, results.read_text(encoding="utf-8").splitlines())) if results.exists() else []


def add_row(results: Path, row: Row) -> None:
    click.echo(line := json.dumps(row))
    with results.open("a", encoding="utf-8") as file:
        print(line, file=file)
