"""Compare each conformance model with llama.cpp on OpenVINO's GPU plugin, by way of tests/devices/gpu-run:

python -m benchmarks.gpu_sweep RESULTS.jsonl [NAME ...]
"""

import json
import runpy
import tempfile
from pathlib import Path
from typing import Any

import click

from gguf2ir.errors import Gguf2irError
from tests.devices import gpu_runs
from tests.devices.gpu_plugin import GpuError, on_gpu, why_unavailable
from tests.devices.gpu_trial import Trial

_ZOO = Path(__file__).parents[2] / "shared" / "conformance" / "zoo.py"


def judge(source: Path) -> dict[str, Any]:
    """`nmse` is that of the worst token, on the stateful backend and on PagedAttention if the export suits it."""
    try:
        trial = Trial.prepare(source)
    except Gguf2irError as refusal:
        return {"gpu": "refused", "nmse": None, "note": str(refusal)}
    errors, failures, remarks = dict[str, float](), [], []
    for run in (gpu_runs.stateful, gpu_runs.paged) if trial.pages else (gpu_runs.stateful,):
        try:
            answers = on_gpu(run, trial.model, trial.rows)
        except GpuError as failure:
            failures.append(f"{run.__name__}: {failure}")
            continue
        errors |= trial.errors(answers)
        remarks.append(run.__name__ + "".join(f", with an unfused {op}" for op in trial.unfused(answers)))
    wrong = [f"{request}: {error:.1e}" for request, error in errors.items() if error > trial.limit]
    remarks += [f"limit {trial.limit:.1e}"]
    verdict = "WRONG" if wrong else "fails" if failures else "ok"
    worst = float(f"{min(max(errors.values()), 1e30):.1e}") if errors else None
    return {"gpu": verdict, "nmse": worst, "note": "; ".join(wrong + failures) or "; ".join(remarks)}


@click.command()
@click.argument("results", type=click.Path(dir_okay=False, path_type=Path))
@click.argument("names", nargs=-1)
@click.option("--zoo", "zoo_path", type=click.Path(exists=True, dir_okay=False), default=str(_ZOO))
def main(results: Path, names: tuple[str, ...], zoo_path: str) -> None:
    """Add a line to RESULTS for each named model, or for all, that it lacks. Fails if any is wrong."""
    if reason := why_unavailable():
        raise click.ClickException(reason)
    zoo = runpy.run_path(zoo_path)
    skeletons = zoo["load_skeletons"]()
    if unknown := set(names) - set(skeletons):
        raise click.UsageError(f"There is no model {min(unknown)}.")
    lines = results.read_text(encoding="utf-8").splitlines() if results.exists() else []
    verdicts = {row["model"]: row["gpu"] for row in map(json.loads, lines)}
    for name in names or [name for name, skeleton in skeletons.items() if skeleton["group"] != "refuse"]:
        if name not in verdicts:
            with tempfile.TemporaryDirectory() as scratch:
                row = {"model": name} | judge(zoo["build"](skeletons[name], Path(scratch, "model.gguf")))
            verdicts[name] = row["gpu"]
            click.echo(json.dumps(row))
            with results.open("a", encoding="utf-8") as file:
                print(json.dumps(row), file=file)
    if wrong := [name for name, verdict in verdicts.items() if verdict == "WRONG"]:
        raise click.ClickException(f"Wrong on the GPU: {', '.join(wrong)}.")


if __name__ == "__main__":
    main()
