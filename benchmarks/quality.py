"""`python -m benchmarks.quality` prints the table of loss against size in docs/quantization.md, and draws its plot."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TextIO

import click

from benchmarks.divergence import Scorer
from benchmarks.gpt2 import gpt2_gguf
from benchmarks.quality_report import OPTIMUM, Case, Outcome, plot, table
from benchmarks.report import markdown
from examples.sample_model import REPOSITORY, SIZES, sample_gguf

# How to get each model's files, and the length of the documents in which facts are planted.
MODELS = {f"SmolLM2-{size}": (partial(sample_gguf, size=size), 3000) for size in SIZES} | {
    "GPT-2": (partial(gpt2_gguf), 800)
}
_SMALL, _MIDDLE, _LARGE = (f"SmolLM2-{size}" for size in SIZES)
# `cpu` is exact, and shows what the source itself has lost.
CASES = (
    Case(_LARGE, "Q8_0", "cpu", recall=True),
    Case(_LARGE, "Q4_K_M", "cpu"),
    Case(_LARGE, "Q8_0", "npu", "good", recall=True),
    Case(_LARGE, "Q4_K_M", "npu", "good"),
    Case(_MIDDLE, "Q4_K_M", "cpu"),
    *(Case(_MIDDLE, source, "npu", "good") for source in ("Q8_0", "Q4_K_M")),
    Case(_SMALL, "Q8_0", "cpu", recall=True),
    Case(_SMALL, "Q4_K_M", "cpu"),
    Case(_SMALL, "Q8_0", "npu"),
    Case(_SMALL, "Q8_0", "npu", "good", recall=True),
    Case(_SMALL, "Q8_0", "npu", "best"),
    Case(_SMALL, "Q8_0", "npu", "best", "104MB"),
    Case(_SMALL, "Q8_0", "npu-int8", recall=True),
    Case(_SMALL, "Q8_0", "npu-cw", "good"),
    Case("GPT-2", "Q8_0", "cpu"),
    Case("GPT-2", "Q8_0", "npu", "good"),
)
_OPTIMUM_PLAIN = "--task text-generation-with-past --weight-format int4 --sym --group-size 64 --ratio 1.0"
_OPTIMUM_LEVELS = {"no data": "", "AWQ, scale estimation": "--awq --scale-estimation --dataset auto"}


@click.command()
@click.argument("patterns", nargs=-1)
@click.option("--optimum-cli", type=click.Path(exists=True, path_type=Path), help="From an environment with PyTorch.")
@click.option("--text", type=click.File(encoding="utf-8-sig"), default=Path(__file__).with_name("held_out.txt"))
@click.option("--plot", "picture", type=Path, default=Path(__file__).parents[1] / "docs" / "quality.svg")
@click.option("--keep", type=Path, help="A folder for the exports and their figures, from which a later run goes on.")
def main(patterns: tuple[str, ...], optimum_cli: Path | None, text: TextIO, picture: Path, keep: Path | None) -> None:
    """Export each case, or those whose names hold one of PATTERNS such as "Q8_0 npu good", and measure it."""
    peers: dict[Case, list[str | Path]] = {}
    for level, flags in _OPTIMUM_LEVELS.items() if optimum_cli else ():
        options = ["-m", REPOSITORY, *_OPTIMUM_PLAIN.split(), *flags.split()]
        peers[Case(_SMALL, "F16", OPTIMUM, level, recall=True)] = [
            str(optimum_cli),
            "export",
            "openvino",
            *options,
        ]
    cases = [case for case in (*CASES, *peers) if not patterns or any(pattern in case.name for pattern in patterns)]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        folder, content = keep or Path(scratch), text.read()
        folder.mkdir(parents=True, exist_ok=True)
        needed = {case.model: MODELS[case.model] for case in cases}
        scorers = {name: Scorer(file("F16"), content, tokens, folder) for name, (file, tokens) in needed.items()}
        outcomes = [_outcome(case, peers.get(case) or _gguf2ir(case), scorers[case.model], folder) for case in cases]
    click.echo(markdown(table(outcomes)))
    plot(outcomes, picture)


def _gguf2ir(case: Case) -> list[str | Path]:
    options = ["--profile", case.profile, "--quality", case.quality, "--no-verify", "--overwrite"]
    options += ["--max-size", case.max_size] if case.max_size else []
    return [sys.executable, "-m", "gguf2ir", "export", *options, MODELS[case.model][0](case.source)]


def _outcome(case: Case, command: Sequence[str | Path], scorer: Scorer, scratch: Path) -> Outcome:
    folder, record = scratch / case.name, scratch / f"{case.name}.json"
    if not record.exists():
        before = _seconds_in_children()
        subprocess.run([*command, folder], check=True, stdout=sys.stderr)
        seconds, size = _seconds_in_children() - before, sum(path.stat().st_size for path in folder.iterdir())
        recall = scorer.recall(folder) if case.recall else None
        outcome = Outcome(case, size, seconds, *scorer.divergence(folder), recall)
        record.write_text(json.dumps(asdict(outcome)))
    return Outcome(**json.loads(record.read_text()) | {"case": case})


def _seconds_in_children() -> float:
    """Processor time, which other work on the machine disturbs less than the clock's. Windows does not count it."""
    times = os.times()
    return times.children_user + times.children_system


if __name__ == "__main__":
    main()
