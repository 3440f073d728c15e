"""What a whole export of each popular download costs, with its checks:

python -m benchmarks.real_size [NAME ...] [--device NPU] [--layers N] [--quality fast]
"""

import math
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import click

from benchmarks import published
from benchmarks.processes import CommandError, run
from benchmarks.report import Row, lines

_CALIBRATED_UP_TO = 5e9  # weights, at full depth
_SECONDS_BETWEEN_LOOKS = 0.1


def costs(names: Sequence[str], devices: Sequence[str], layers: int | None, quality: str | None) -> Iterator[Row]:
    yield "Shaped like", "Layers", "File", "Device", "Quality", "Peak memory", "Processor time", "Checks"
    for name in names:
        model = published.MODELS[name]
        is_large = sum(map(math.prod, published.tensors(model, model["layers"]).values())) > _CALIBRATED_UP_TO
        level, depth = quality or ("fast" if is_large else None), len(published.layer_kinds(model, layers))
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            source = published.write(name, Path(scratch, "model.gguf"), layers)
            for device in devices:
                heading = name, f"{depth} of {len(model['layers'])}", f"{source.stat().st_size / 1e9:.1f} GB", device
                yield *heading, level or "default", *_export(source, device, level)


def _export(source: Path, device: str, quality: str | None) -> Row:
    command = [
        sys.executable,
        "-m",
        "gguf2ir",
        "export",
        "--device",
        device,
        *(["--quality", quality] if quality else []),
    ]
    try:
        cost = run(lambda folder: [*command, source, folder / "out"], source.parent, True, _SECONDS_BETWEEN_LOOKS)
    except CommandError as failure:
        return "", "", str(failure).strip().splitlines()[-1]
    return f"{cost.peak_bytes / 1e9:.1f} GB", f"{cost.processor_seconds / 60:.1f} min", "pass"


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(list(published.MODELS)))
@click.option("--device", "devices", multiple=True, default=("NPU", "GPU"), help="Repeatable. Default: NPU and GPU.")
@click.option("--layers", type=click.IntRange(1), help="Default: all, which takes hours and 45 GB in TMPDIR.")
@click.option("--quality", help="Default: the export's own, or fast above 5B weights.")
def main(names: tuple[str, ...], devices: tuple[str, ...], layers: int | None, quality: str | None) -> None:
    """Export noise in the shape of the named downloads, or of all. Memory is that of all processes, without files."""
    for line in lines(costs(names or list(published.MODELS), devices, layers, quality)):
        click.echo(line)


if __name__ == "__main__":
    main()
