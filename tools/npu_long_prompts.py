"""Run a prompt of two chunks through the NPU pipeline, on the CPU, with a limit of 4,096 and no properties:

python -m tools.npu_long_prompts RESULTS.jsonl [NAME ...]
"""

import tempfile
from pathlib import Path
from typing import Any

import click
import numpy as np

import gguf2ir
from gguf2ir.npu.properties import ON_THE_CPU, pipeline
from gguf2ir.runtime.export import Export
from gguf2ir.system import worker
from gguf2ir.verification import npu
from gguf2ir.verification.backends import Backend
from gguf2ir.verification.passages import Passage
from tools.sweeps import Models, Row, add_row, read_rows, sweep_command

_LIMIT, _PROMPT = 4096, 1100
_PIPELINE = pipeline(_LIMIT) | ON_THE_CPU | npu.EXACT_PRODUCTS


def judge(source: Path) -> Row:
    """`npu` is "ok", "no" (not for the NPU, or not at this limit) or "FAILS"."""
    options: dict[str, Any] = {"profile": "npu", "quality": "fast", "context_length": 2 * _LIMIT}
    try:
        export = Export.open(gguf2ir.export(source, source.with_name("out"), **options).output)
    except gguf2ir.Gguf2irError as refusal:
        return {"npu": "no", "note": str(refusal)}
    if export.longest_npu_prompt < _LIMIT:
        return {"npu": "no", "note": f"It takes {export.longest_npu_prompt} tokens."}
    passage = Passage((np.random.default_rng(0).integers(0, 256, _PROMPT + npu.STEPS),))
    [expected] = worker.run(npu.last_logits, export, passage, "CPU", [Backend("sdpa").properties])
    try:
        error = npu.worst_error(export, passage, expected, [_PIPELINE])
    except worker.RunError as failure:
        return {"npu": "FAILS", "note": str(failure)}
    return {"npu": "ok" if error <= npu.TOLERANCE else "FAILS", "error": error}


@sweep_command
def main(results: Path, names: tuple[str, ...]) -> None:
    """Add a line to RESULTS for each model that it lacks. Fails if the pipeline's logits are not the plain IR's."""
    models, done = Models(names), {row["model"] for row in read_rows(results)}
    for name in models.names:
        if name not in done:
            with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
                add_row(results, {"model": name} | judge(models.write(name, scratch)))
    if failed := [row["model"] for row in read_rows(results) if row["npu"] == "FAILS"]:
        raise click.ClickException(f"These fail or are wrong: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
