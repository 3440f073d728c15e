"""`python -m benchmarks.quality` prints the table of loss against size in docs/quantization.md, and draws its plot."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TextIO

import click

import gguf2ir
from benchmarks.divergence import Judge
from benchmarks.quality_report import OPTIMUM, Outcome, plot, table
from benchmarks.report import markdown
from examples.sample_model import REPOSITORY, sample_gguf

# Each profile, from a source that it has to round. `cpu` is exact, and shows what the source itself has lost.
CASES = {
    "Q8_0": ("cpu", "npu", "npu-cw", "cpu-fast"),
    "Q4_0": ("cpu", "npu"),
    "Q4_K_M": ("cpu", "gpu", "gpu-int8", "npu-fp16"),
}
_OPTIMUM_PLAIN = "--task text-generation-with-past --weight-format int4 --sym --group-size 64 --ratio 1.0"
_OPTIMUM_LEVELS = {"no data": "", "AWQ, scale estimation": "--awq --scale-estimation --dataset auto"}

Export = tuple[str, str, str, Sequence[str | Path]]  # source, profile, quality, and a command that lacks its folder


@click.command()
@click.argument("profiles", nargs=-1, type=click.Choice(sorted({name for names in CASES.values() for name in names})))
@click.option("--optimum-cli", type=click.Path(exists=True, path_type=Path), help="From an environment with PyTorch.")
@click.option("--text", type=click.File(encoding="utf-8-sig"), default=Path(__file__).with_name("held_out.txt"))
@click.option("--plot", "picture", type=Path, default=Path(__file__).parents[1] / "docs" / "quality.svg")
@click.option("--keep", type=Path, help="A folder for the exports and their figures, from which a later run goes on.")
def main(profiles: tuple[str, ...], optimum_cli: Path | None, text: TextIO, picture: Path, keep: Path | None) -> None:
    """Export SmolLM2-135M with the named profiles, or all, at each level, and compare it with llama.cpp."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        folder = keep or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        judge = Judge(text.read(), folder)
        outcomes = [_outcome(export, judge, folder) for export in _exports(profiles, optimum_cli)]
    click.echo(markdown(table(outcomes)))
    plot(outcomes, picture)


def _exports(profiles: Sequence[str], optimum_cli: Path | None) -> Iterator[Export]:
    for source, names in CASES.items():
        for profile in (name for name in names if name in profiles or not profiles):
            path = sample_gguf(source)
            is_exact = all(tensor["exact"] for tensor in gguf2ir.inspect(path, profile=profile).tensors)
            for quality in ("fast",) if is_exact else ("fast", "good", "best"):
                options = ["--profile", profile, "--quality", quality, "--no-verify", "--overwrite"]
                yield source, profile, quality, (sys.executable, "-m", "gguf2ir", "export", *options, path)
    if optimum_cli:
        for level, flags in _OPTIMUM_LEVELS.items():
            options = [*_OPTIMUM_PLAIN.split(), *flags.split()]
            yield "F16", OPTIMUM, level, (optimum_cli, "export", "openvino", "-m", REPOSITORY, *options)


def _outcome(export: Export, judge: Judge, scratch: Path) -> Outcome:
    source, profile, quality, command = export
    folder = scratch / f"{source} {profile} {quality}"
    record = folder / "outcome.json"
    if not record.exists():
        before = _seconds_in_children()
        subprocess.run([*command, folder], check=True, stdout=sys.stderr)
        seconds, size = _seconds_in_children() - before, (folder / "openvino_model.bin").stat().st_size
        record.write_text(json.dumps([size, seconds, *judge.compare(folder, source)]))
    return Outcome(source, profile, quality, *json.loads(record.read_text()))


def _seconds_in_children() -> float:
    """Processor time, which other work on the machine disturbs less than the clock's. Windows does not count it."""
    times = os.times()
    return times.children_user + times.children_system


if __name__ == "__main__":
    main()
