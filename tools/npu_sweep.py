"""Export each conformance model for the NPU, which runs it in the NPU pipeline, and compile it with Intel's compiler:

python -m tools.npu_sweep RESULTS.jsonl [NAME ...]
"""

import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import click

import gguf2ir
from examples.sample_model import quantize
from gguf2ir.runtime.export import Export
from tools.npu_compiler import compile_for_npu, why_absent
from tools.sweeps import Models, add_row, read_rows, sweep_command

KINDS = {
    "dense": "llama-dense",
    "windowed": "gemma3-dense",
    "experts": "qwen3moe-moe",
    "delta net": "qwen35-dense",
    "Mamba 2": "granitehybrid-dense",
    "convolution": "lfm2-dense",
}
# Each is tried on one model of each kind.
VARIATIONS: dict[str, dict[str, Any]] = {
    "`npu-cw`": {"profile": "npu-cw"},
    "`npu-fp16`": {"profile": "npu-fp16"},
    "256 tokens": {"prompt": 256},
    "4,096 tokens": {"prompt": 4096},
    "Platform 3720": {"platform": "3720"},
    "Platform 5010": {"platform": "5010"},
    "Older driver": {"old_driver": True},
    "Prefix cache": {"reuse": True},
    "Six times as deep": {"depth": 6},
}


@dataclass(frozen=True)
class Case:
    model: str
    profile: str = "npu"
    prompt: int = 1024
    platform: str = "4000"
    old_driver: bool = False
    depth: int = 1
    reuse: bool = False


def judge(models: Models, case: Case) -> dict[str, Any]:
    """`npu` is "ok", "no" (exported, and says that it is not for the NPU), "refused" or "FAILS"."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        source = models.write(case.model, scratch, case.depth)
        if case.profile == "npu-fp16":  # It differs from `npu` only for Q6_K tensors.
            quantize(source, Path(scratch, "quantized.gguf"), "Q4_K_M")
            source = Path(scratch, "quantized.gguf")
        try:
            result = gguf2ir.export(source, Path(scratch, "out"), profile=case.profile, quality="fast")
        except gguf2ir.Gguf2irError as refusal:
            return {"npu": "refused", "note": str(refusal)}
        if not (backend := result.backends["npu"])["supported"]:
            return {"npu": "no", "note": backend["note"]}
        most = backend["most_tokens"]  # Beyond these, the graph refuses to load.
        prompt = min(case.prompt, Export.open(result.output).longest_npu_prompt) if most else case.prompt
        compiled = compile_for_npu(result.output, case.platform, prompt, case.old_driver, 300, case.reuse)
    verdict = {"npu": "FAILS", "note": compiled.error} if compiled.error else {"npu": "ok"}
    return verdict | {"seconds": round(compiled.seconds, 1), "properties": backend["properties"]}


def cases(names: list[str], reuse: bool) -> Iterator[Case]:
    yield from (Case(name, reuse=reuse) for name in names)
    if reuse:
        return
    for change in VARIATIONS.values():
        yield from (replace(Case(name), **change) for name in KINDS.values() if name in names)


def read_results(path: Path) -> dict[Case, dict[str, Any]]:
    return {Case(**row["case"]): row for row in read_rows(path)}


@sweep_command
@click.option("--jobs", type=click.IntRange(1), default=1, help="Cases at a time.")
@click.option("--reuse", is_flag=True, help="Compile each model as gguf2ir.load does, and no variations.")
def main(results: Path, names: tuple[str, ...], jobs: int, reuse: bool) -> None:
    """Add a line to RESULTS for each case that it lacks. Fails if an export lists the NPU and does not compile."""
    if reason := why_absent():
        raise click.ClickException(reason)
    models, done = Models(names), read_results(results)
    missing = [case for case in cases(models.names, reuse) if case not in done]
    with ThreadPoolExecutor(jobs) as pool:
        for case, verdict in zip(missing, pool.map(partial(judge, models), missing), strict=True):
            add_row(results, {"case": asdict(case)} | verdict)
    if failed := [case.model for case, row in read_results(results).items() if row["npu"] == "FAILS"]:
        raise click.ClickException(f"These list the NPU and do not compile: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
