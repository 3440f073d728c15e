"""What Intel's NPU compiler makes of popular downloads, against the first that is named:

python -m benchmarks.npu_shapes [NAME ...] [--layers N] [--prompt 1024] [--profile npu]
"""

import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import click

import gguf2ir
from benchmarks import published
from benchmarks.report import Row, lines
from tools.npu_compiler import compile_for_npu, why_absent

_USUAL = ("llama3.2-3b", "qwen3.5-4b", "granite4-h-micro", "gemma4-e2b", "gpt-oss-20b")
_TIMEOUT = 3600


def estimates(names: Sequence[str], layers: int | None, prompt: int, profile: str) -> Iterator[Row]:
    yield "Shaped like", "Layers", "Parts of a step", "Step", "The head's share", "Compile"
    first = None
    for name in names:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            source = published.write(name, Path(scratch, "model.gguf"), layers)
            folder = gguf2ir.export(source, Path(scratch, "out"), profile=profile, quality="fast", verify=False).output
            compiled = compile_for_npu(folder, prompt=prompt, timeout=_TIMEOUT)
        if compiled.error:
            raise click.ClickException(f"{name} does not compile: {compiled.error}")
        first, step = first or compiled.seconds, compiled.whole(compiled.step)
        work = (str(len(compiled.step)), f"{step / 1000:.0f} ms", f"{compiled.head / step:.0%}") if step else ("",) * 3
        depth = len(published.layer_kinds(published.MODELS[name], layers))
        yield name, str(depth), *work, f"{compiled.seconds:.0f} s ({compiled.seconds / first:.1f}×)"


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(list(published.MODELS)))
@click.option("--layers", type=click.IntRange(1), help="Default: all.")
@click.option("--prompt", default=1024, help="The limit. Above 1,024, only the compile time is known.")
@click.option("--profile", default="npu")
def main(names: tuple[str, ...], layers: int | None, prompt: int, profile: str) -> None:
    if reason := why_absent():
        raise click.ClickException(reason)
    for line in lines(estimates(names or _USUAL, layers, prompt, profile)):
        click.echo(line)


if __name__ == "__main__":
    main()
