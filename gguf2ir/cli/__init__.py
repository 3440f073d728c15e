"""The `gguf2ir` command: a thin shell over the library, with one module for each subcommand."""

from typing import Any

import click

from gguf2ir.cli.bench import bench_command
from gguf2ir.cli.chat import chat_command
from gguf2ir.cli.compile import compile_command
from gguf2ir.cli.devices import devices_command
from gguf2ir.cli.export import export_command
from gguf2ir.cli.failures import failures_explained
from gguf2ir.cli.inspect import inspect_command
from gguf2ir.cli.serve import serve_command
from gguf2ir.cli.stored import list_command, remove_command
from gguf2ir.cli.terminal import use_utf8_for_pipes
from gguf2ir.cli.verify import verify_command
from gguf2ir.version import __version__


class _Commands(click.Group):
    def main(self, *args: Any, **kwargs: Any) -> Any:
        # On Windows click would expand wildcards and variables in every argument, in a prompt too.
        return super().main(*args, windows_expand_args=False, **kwargs)

    def invoke(self, ctx: click.Context) -> Any:
        use_utf8_for_pipes()
        with failures_explained():
            return super().invoke(ctx)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__, prog_name="gguf2ir")
def main() -> None:
    """Export GGUF models to OpenVINO, for Intel CPUs, GPUs and NPUs."""


for command in (
    *(export_command, inspect_command, verify_command, compile_command),
    *(chat_command, serve_command, bench_command),
    *(devices_command, list_command, remove_command),
):
    main.add_command(command)
