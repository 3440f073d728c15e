"""The `gguf2ir` command: a thin shell over the library, with one module for each subcommand."""

import signal
import sys
from typing import Any

import click

from gguf2ir.cli.bench import bench_command
from gguf2ir.cli.chat import chat_command
from gguf2ir.cli.compile import compile_command
from gguf2ir.cli.export import export_command
from gguf2ir.cli.inspect import inspect_command
from gguf2ir.cli.terminal import echo, tolerate_any_character
from gguf2ir.cli.verify import verify_command
from gguf2ir.errors import Gguf2irError
from gguf2ir.version import __version__

FAILURE, INTERRUPTED = 1, 130


class _Commands(click.Group):
    def main(self, *args: Any, **kwargs: Any) -> Any:
        # On Windows click would expand wildcards and variables in every argument, in a prompt too.
        return super().main(*args, windows_expand_args=False, **kwargs)

    def invoke(self, ctx: click.Context) -> Any:
        """End each failure that is not a bug with one sentence, and no traceback."""
        tolerate_any_character()
        previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)  # tidy up as after Ctrl-C
        try:
            return super().invoke(ctx)
        except Gguf2irError as error:
            *details, cause = str(error).split("\n")
            message, status = "\n".join([*details, f"Error: {cause}"]), FAILURE
        except MemoryError:
            message, status = "Error: Out of memory; close other programs, or take a smaller model.", FAILURE
        except KeyboardInterrupt:
            message, status = "Interrupted.", INTERRUPTED
        finally:
            signal.signal(signal.SIGTERM, previous_handler)
        echo(message, err=True)
        sys.exit(status)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__, prog_name="gguf2ir")
def main() -> None:
    """Export GGUF models to OpenVINO, for Intel CPUs, GPUs and NPUs."""


for command in (export_command, inspect_command, verify_command, compile_command, chat_command, bench_command):
    main.add_command(command)
