"""The `gguf2ir` command: a thin shell over the library, with one module for each subcommand."""

from importlib import import_module
from typing import Any

import click

from gguf2ir.cli.failures import failures_explained
from gguf2ir.cli.terminal import use_utf8_for_pipes
from gguf2ir.version import __version__

_COMMANDS = ("bench", "chat", "compile", "devices", "export", "inspect", "list", "remove", "serve", "verify")
_MODULES = {"list": "stored", "remove": "stored"}  # The others have their command's name.


class _Commands(click.Group):
    """Imports only the command that runs."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        for name in [cmd_name] if cmd_name in _COMMANDS else _COMMANDS:  # For a typing error, click suggests a name.
            self.add_command(getattr(import_module(f"{__name__}.{_MODULES.get(name, name)}"), f"{name}_command"))
        return self.commands.get(cmd_name)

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
