"""Compare each conformance model with llama.cpp on OpenVINO's GPU plugin, by way of tests/devices/gpu-run:

python -m tools.gpu_sweep RESULTS.jsonl [NAME ...] [--int4]
"""

import tempfile
from pathlib import Path
from typing import Any

import click

from gguf2ir.errors import Gguf2irError
from tests.devices import gpu_runs
from tests.devices.gpu_plugin import GpuError, on_gpu, why_unavailable
from tests.devices.gpu_trial import Trial
from tools.sweeps import Models, add_row, read_rows, sweep_command


def judge(source: Path, int4: bool) -> dict[str, Any]:
    """`nmse` is that of the worst token, on the stateful backend and on PagedAttention if the export suits it."""
    try:
        trial = Trial.prepare(source, int4=int4)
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


def read_verdicts(results: Path) -> dict[str, str]:
    return {row["model"]: row["gpu"] for row in read_rows(results)}


@sweep_command
@click.option("--int4", is_flag=True, help="Store the weights as the gpu profile stores Q4_K, and not as int8.")
def main(results: Path, names: tuple[str, ...], int4: bool) -> None:
    """Add a line to RESULTS for each named model, or for all, that it lacks. Fails if any is wrong."""
    if reason := why_unavailable():
        raise click.ClickException(reason)
    models = Models(names)
    for name in models.names:
        if name not in read_verdicts(results):
            with tempfile.TemporaryDirectory() as scratch:
                add_row(results, {"model": name} | judge(models.write(name, scratch), int4))
    if wrong := [name for name, verdict in read_verdicts(results).items() if verdict == "WRONG"]:
        raise click.ClickException(f"Wrong on the GPU: {', '.join(wrong)}.")


if __name__ == "__main__":
    main()
