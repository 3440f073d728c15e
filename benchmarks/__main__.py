"""`python -m benchmarks` prints the figures for docs/performance.md."""

import tempfile
from pathlib import Path

import click
import openvino as ov
import psutil

from benchmarks import drafts, exporting, inference, matmul, models, npu, serving, trained_drafts, vision
from benchmarks.report import Setup, markdown
from gguf2ir.system.installation import library_versions

BENCHMARKS = {
    "export": ("Export time and memory", exporting.export_speed),
    "npu": ("Export for the NPU", exporting.npu_export),
    "npu-work": ("Work on the NPU", npu.estimates),
    "npu-turns": ("A chat's turns in the NPU pipeline", npu.turns),
    "large": ("Large models", exporting.large_models),
    "calibration": ("Calibration at 8B", exporting.calibration),
    "cores": ("Calibration on one core and on two", exporting.scaling),
    "dense": ("Decode and prefill", inference.dense_speed),
    "types": ("Other file types", inference.other_types),
    "vocabulary": ("Decode and memory with a large vocabulary", inference.large_vocabulary),
    "sizes": ("Size against the file", inference.sizes),
    "matmul": ("One MatMul", matmul.single_products),
    "mixture": ("Mixture of experts", inference.mixture_speed),
    "sparsity": ("Experts in use", inference.sparsity),
    "drafts": ("Drafts, with the plot in benchmarks/drafts.svg", drafts.draft_speed),
    "trained-drafts": ("Drafts and prompt lookup on trained weights", trained_drafts.speed),
    "serving": ("Serving", serving.speed),
    "serving-memory": ("Memory while serving", serving.memory),
    "vision": ("Image encoder", vision.encoder_speed),
}


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(list(BENCHMARKS)))
@click.option("--optimum-cli", type=click.Path(exists=True, path_type=Path), help="From an environment with PyTorch.")
def main(names: tuple[str, ...], optimum_cli: Path | None) -> None:
    """Run the named benchmarks, or all. It takes a quiet machine and 20 GB of free disk."""
    processor = ov.Core().get_property("CPU", "FULL_DEVICE_NAME").strip()
    versions = ", ".join(f"{name} {version}" for name, version in library_versions().items())
    click.echo(f"Measured on {psutil.cpu_count(logical=False)} cores of an {processor}, with {versions}.")
    for name in names or BENCHMARKS:
        title, benchmark = BENCHMARKS[name]
        with tempfile.TemporaryDirectory(dir=models.llama_1b("Q4_K_M").parent, ignore_cleanup_errors=True) as scratch:
            click.echo(f"\n## {title}\n\n{markdown(benchmark(Setup(Path(scratch), optimum_cli)))}")


if __name__ == "__main__":
    main()
