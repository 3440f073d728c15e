"""Export noise in the shape of each popular download for each device, verify it, and compile it for the NPU:

python -m tools.families RESULTS.jsonl [FAMILY ...]
"""

import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import click

import gguf2ir
from benchmarks import published
from benchmarks.report import Row, markdown
from tools.architectures import PAGE
from tools.npu_compiler import compile_for_npu, why_absent
from tools.sweeps import add_row, read_rows

DEVICES = ("CPU", "GPU", "NPU")
_GENERATED = re.compile(r"(?<=<!-- families -->\n).*?(?=<!-- end -->)", re.S)
_TOKENS = 128
_METHOD = """\
These have the widths and tensor types of popular downloads, and random weights. Each export passes `gguf2ir verify` on
the CPU, rounding aside. Compile times are from Wine.

"""


# Deep noise cannot bear rounding as trained weights do. The export must still match llama.cpp on the rounded ones.
@mock.patch("gguf2ir.verification.report.is_ruined", mock.Mock(return_value=False))
def judge(source: Path, device: str) -> dict[str, object]:
    """`verdict` is "yes", "properties", "refused" or "FAILS". Calibration is left out, as the weights are noise."""
    try:
        result = gguf2ir.export(source, source.with_name(device), device=device, quality="fast")
    except gguf2ir.Gguf2irError as refusal:
        return {"verdict": "refused", "note": str(refusal)}
    if problems := gguf2ir.verify(source, result.output, tokens=_TOKENS).problems:
        return {"verdict": "FAILS", "note": " ".join(problems)}
    if device != "NPU":
        return {"verdict": "yes"}
    compiled = compile_for_npu(result.output)
    verdict = "FAILS" if compiled.error else "properties" if result.backends["npu"]["properties"] else "yes"
    return {"verdict": verdict, "note": compiled.error, "seconds": round(compiled.seconds)}


def _table(results: Path) -> Iterator[Row]:
    rows = {(row["family"], row["device"]): row for row in read_rows(results)}
    yield "Shaped like", "Layers", *DEVICES, "NPU compile, core-seconds"
    for name in published.MODELS:
        verdicts = (rows[name, device]["verdict"] for device in DEVICES)
        yield name, str(rows[name, "NPU"]["layers"]), *verdicts, str(rows[name, "NPU"].get("seconds", ""))


@click.command()
@click.argument("results", type=click.Path(dir_okay=False, path_type=Path))
@click.argument("names", nargs=-1, type=click.Choice(list(published.MODELS)), metavar="[FAMILY]...")
@click.option("--layers", type=click.IntRange(1), help="Fewer than the published ones, which take hours and 50 GB.")
def main(results: Path, names: tuple[str, ...], layers: int | None) -> None:
    """Add the lines that RESULTS lacks. Once it has all, rewrite the table in docs/models.md."""
    if reason := why_absent():
        raise click.ClickException(reason)
    for name in names or published.MODELS:
        done = {row["device"] for row in read_rows(results) if row["family"] == name}
        if missing := [device for device in DEVICES if device not in done]:
            with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
                source = published.write(name, Path(scratch, "model.gguf"), layers)
                depth = len(published.layer_kinds(published.MODELS[name], layers))
                for device in missing:
                    add_row(results, {"family": name, "device": device, "layers": depth} | judge(source, device))
                    shutil.rmtree(source.with_name(device), ignore_errors=True)
    if len(rows := read_rows(results)) == len(published.MODELS) * len(DEVICES):
        page = _GENERATED.sub(lambda _: _METHOD + markdown(_table(results)) + "\n", PAGE.read_text(encoding="utf-8"))
        PAGE.write_text(page, encoding="utf-8", newline="\n")
    if failed := [f"{row['family']} on the {row['device']}" for row in rows if row["verdict"] == "FAILS"]:
        raise click.ClickException(f"These fail: {'; '.join(failed)}.")


if __name__ == "__main__":
    main()
