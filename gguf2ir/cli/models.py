"""From the MODEL of `chat` and `serve` to an export: a folder as it is, and any other source through the store."""

import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import gguf2ir
from gguf2ir import late
from gguf2ir.cli.terminal import ProgressDisplay
from gguf2ir.errors import OptionError, OutputError
from gguf2ir.folder.manifest import MAIN_MODEL_NAMES, MANIFEST_NAME
from gguf2ir.folder.store import Entry, entries
from gguf2ir.progress import Reporter
from gguf2ir.runtime.export import Export
from gguf2ir.source.identity import Identity, identify, identify_at_hand, identify_cached
from gguf2ir.source.resolution import is_remote
from gguf2ir.system.arguments import is_auto, is_present, parse_device, user_path
from gguf2ir.system.resources import format_bytes
from gguf2ir.version import __version__


def open_model(name: str, device: str | None, properties: Mapping[str, Any] = {}) -> tuple[Export, str | None]:
    """The export, and the device to run it on, where None is the export's own.

    `properties` are those that it will be loaded with, which may let the NPU's pipeline run without an NPU.
    """
    device = None if device is None or is_auto(device) else parse_device(device)
    path = user_path(name)
    if any(os.path.lexists(path / each) for each in (MANIFEST_NAME, *MAIN_MODEL_NAMES)):
        return Export.open(path), device
    if not os.path.lexists(path) and (named := [entry for entry in entries() if entry.name == name]):
        return Export.open(named[0].folder), device
    is_needed = device not in (None, "CPU") and "NPUW_DEVICES" not in properties
    if is_needed and not is_present(str(device), present := late.ov.Core().available_devices):
        cause = f"OpenVINO finds no {device}, only {', '.join(present)}"
        raise OptionError(cause, "install its driver, or use --device CPU")
    with ProgressDisplay() as display:
        return _stored(name, device or "CPU", Reporter(display)), device


def _stored(source: str, device: str, reporter: Reporter) -> Export:
    reporter.progress("Asking the Hub" if is_remote(source) else "Looking for the model")
    if (identity := identify(source)) is None:
        for entry in entries():
            is_meant = source in (entry.record.origin, *entry.record.aliases) and entry.record.device == device
            if is_meant and (export := _reusable(entry, identify_cached(entry.record.origin), reporter)):
                reporter.progress("The Hub is out of reach, so the stored export is used as it is.")
                return export
        identity = identify_at_hand(source)
    with Entry.of(identity.origin, device).locked(lambda: reporter.progress("Waiting for another export of it")):
        entry = Entry.of(identity.origin, device)
        export = _reusable(entry, identity, reporter) or _export(source, entry, reporter)
        aliases = sorted({*entry.record.aliases, source}) if is_remote(source) else []
        entry.updated(stamp=identity.stamp, aliases=aliases)
    return export


def _reusable(entry: Entry, identity: Identity | None, reporter: Reporter) -> Export | None:
    """Without an `identity` there is no source to compare it with, or to export again."""
    with suppress(OutputError):  # It is damaged.
        if (stamp := entry.record.stamp) is not None:
            manifest = (export := Export.open(entry.folder)).manifest
            if identity is None:
                return export
            if not identity.matches(stamp, manifest["source"]["sha256"], reporter):
                reporter.progress(f"{identity.origin} has changed since it was exported.")
            elif manifest["libraries"].get("gguf2ir") != __version__:
                reporter.progress("The stored export was made by another release of gguf2ir.")
            else:
                return export
    return None


def _export(source: str, entry: Entry, reporter: Reporter) -> Export:
    entry.remove()
    entry = entry.updated(stamp=None)  # If this process is killed, `list` shows what it has left.
    reporter.progress(f"Exporting {entry.record.origin} for the {entry.record.device}; this happens only once.")
    try:
        result = gguf2ir.export(
            source,
            entry.folder,
            device=entry.record.device,
            progress=lambda each: reporter.progress(each.stage, each.done, each.total),
        )
    except BaseException:
        with suppress(OutputError):
            entry.remove()
        raise
    reporter.progress(f"Stored as {entry.name}, {format_bytes(result.size_bytes)}.")
    return Export.open(entry.folder)
