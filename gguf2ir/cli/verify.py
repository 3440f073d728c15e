"""`gguf2ir verify`."""

from typing import Any

import click

import gguf2ir
from gguf2ir.cli import options
from gguf2ir.cli.terminal import ProgressDisplay, echo, echo_json, echo_row, echo_table
from gguf2ir.errors import VerificationError
from gguf2ir.options import Options
from gguf2ir.results import Verification
from gguf2ir.verification import report


@click.command("verify", short_help="Compare an export with llama.cpp running the source GGUF.")
@click.argument("source")
@click.argument("folder")
@click.option(
    "-d",
    "--device",
    metavar="DEVICE",
    help="The device to check the IR for, and to run on if it is present. Default: the one it was exported for.",
)
@click.option("--text", metavar="FILE", help="Compare on the start of this UTF-8 text. Default: a built-in one.")
@click.option("--tokens", type=int, default=512, metavar="N", help="How many tokens of the text to use. Default: 512.")
@click.option("--layers", is_flag=True, help="Compare each layer too, and name the first node where the two diverge.")
@click.option(
    "--report", metavar="FILE.html", help="Write a self-contained HTML page with plots of error by layer and by token."
)
@click.option(
    "--lora", metavar="FILE[:SCALE]", multiple=True, help="An adapter that was merged into the export. Repeatable."
)
@click.option("--mmproj", metavar="FILE|auto", help="For a folder that takes images, its projector. Default: auto.")
@options.declared(Options, "checkpoint", "revision")
@options.json_option
def verify_command(source: str, folder: str, as_json: bool, **settings: Any) -> None:
    """Compare FOLDER with llama.cpp on SOURCE, which is as for `export`. The exit status is 1 on a mismatch."""
    with ProgressDisplay() as display:
        result = gguf2ir.verify(source, folder, progress=display, **settings)
    if as_json:
        echo_json(result.to_dict())
    else:
        _echo_result(result, folder, with_layers=settings["layers"])
    if not result.passed:
        raise VerificationError(result.problems[0])


def _echo_result(result: Verification, folder: str, with_layers: bool) -> None:
    if with_layers and result.layers:
        echo_table(report.layer_table(result))
    echo_table(report.run_table(result))
    echo(f"{folder} {'passed' if result.passed else 'FAILED'}, with the profile {result.profile}")
    for label, text in report.findings(result):
        echo_row(label, text)
    for problem in result.problems:
        echo_row("Problem", problem)
    if result.first_divergence:
        echo_row("Where", result.first_divergence)
