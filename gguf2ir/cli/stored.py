"""`gguf2ir list` and `gguf2ir remove`."""

import time

import click

from gguf2ir.cli import options
from gguf2ir.cli.terminal import echo, echo_json, echo_table
from gguf2ir.errors import OptionError, OutputError
from gguf2ir.folder.store import Entry, entries, entries_of, store_folder
from gguf2ir.source.identity import plain_path
from gguf2ir.source.resolution import is_remote
from gguf2ir.system.arguments import user_path
from gguf2ir.system.resources import format_bytes


@click.command("list", short_help="List the exports that chat and serve have stored.")
@options.json_option
def list_command(as_json: bool) -> None:
    """List the stored exports, the last used first. `chat`, `serve` and `remove` take their names."""
    stored = [(entry, entry.size()) for entry in entries()]
    if as_json:
        models = [
            {"name": entry.name, "folder": str(entry.folder), "source": entry.record.origin}
            | {"device": entry.record.device, "size_bytes": size, "finished": entry.is_finished}
            for entry, size in stored
        ]
        echo_json({"store": str(store_folder()), "models": models})
    elif stored:
        rows = [[entry.name, format_bytes(size), _last_used(entry), entry.record.origin] for entry, size in stored]
        echo_table([["Name", "Size", "Last used", "Source"], *rows], left=(0, 2, 3))
        echo(f"{format_bytes(sum(size for _, size in stored))} in {store_folder()}")
    else:
        echo(f"Nothing is stored in {store_folder()}; `gguf2ir chat org/repo:Q4_K_M` would store a model there.")


@click.command("remove", short_help="Delete stored exports.")
@click.argument("names", metavar="NAME...", nargs=-1, required=True)
def remove_command(names: tuple[str, ...]) -> None:
    """Delete the stored export NAME, as `list` shows it; or, given a source, its exports for all devices.

    The source itself is never deleted, nor is any folder that `export` wrote.
    """
    chosen = {entry.name: entry for name in names for entry in _meant_by(name)}
    for entry in chosen.values():
        with entry.locked(lambda name=entry.name: _refuse_busy(name)):  # type: ignore[misc]
            size = entry.size()
            entry.remove()
        echo(f"Removed {entry.name}, {format_bytes(size)}")
    if any(is_remote(entry.record.origin) for entry in chosen.values()):
        echo("What was downloaded stays in the Hub's cache; `hf cache ls` shows it, and `hf cache rm` deletes it.")


def _meant_by(name: str) -> list[Entry]:
    named = [entry for entry in entries() if name == entry.name or plain_path(user_path(name)) == entry.folder]
    if found := named or entries_of(name):
        return found
    raise OptionError(f"Nothing is stored as {name!r}", "`gguf2ir list` shows the names")


def _refuse_busy(name: str) -> None:
    raise OutputError(f"{name} is being exported", "stop that, or wait for it")


def _last_used(entry: Entry) -> str:
    if entry.is_finished:
        return time.strftime("%Y-%m-%d", time.localtime(entry.last_used))
    return "outdated" if entry.folder.exists() else "unfinished"
