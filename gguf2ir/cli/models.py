"""From the MODEL of `chat` and `serve` to an export: a folder as it is, and any other source through the store."""

import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from gguf2ir import late
from gguf2ir.cli.terminal import ProgressDisplay
from gguf2ir.errors import Gguf2irError, OutputError, SourceError, UnsupportedModelError, VerificationError
from gguf2ir.folder.manifest import MAIN_MODEL_NAMES, MANIFEST_NAME, read_stored
from gguf2ir.folder.store import Entry, entries, entries_of
from gguf2ir.options import Options
from gguf2ir.progress import Progress, Reporter
from gguf2ir.runtime.devices import require_present, survey
from gguf2ir.runtime.export import Export
from gguf2ir.source.identity import Identity, identify, identify_at_hand, identify_cached
from gguf2ir.source.resolution import is_remote
from gguf2ir.system.arguments import is_auto, parse_device, user_path
from gguf2ir.system.installation import check_installation
from gguf2ir.system.resources import format_bytes
from gguf2ir.version import __version__

if TYPE_CHECKING:
    from gguf2ir.pipeline.advice import Purpose

_OPTION_OF_EXPORT = re.compile(r" --(?!device|compare)[a-z]")
_WHERE_OPTIONS_GO = "For the options named here, run `gguf2ir export`, and then give its folder."


def open_model(
    name: str, device: str | None, properties: Mapping[str, Any] = {}, purpose: "Purpose" = "serve"
) -> tuple[Export, str | None]:
    """The export, and the device to run it on, where None is the export's own, or the CPU if that is absent.

    `properties` are those that it will be loaded with, which may let the NPU's pipeline run without an NPU.
    """
    asked = None if device is None or is_auto(device) else parse_device(device)
    path = user_path(name)
    if is_export(name):
        return Export.open(path), asked
    if not os.path.lexists(path) and (named := [entry for entry in entries() if entry.name == name]):
        return Export.open(named[0].folder), asked
    check_installation()
    if asked and "NPUW_DEVICES" not in properties:
        require_present(asked)
    with ProgressDisplay() as display:
        try:
            return _Request(name, asked, purpose, display).stored(), asked
        except SourceError:
            for entry in entries_of(name):
                if entry.is_finished:
                    display(Progress(f"An earlier export of it is stored; to use that, give its name, {entry.name}."))
            raise


def is_export(name: str) -> bool:
    """Also true of an OpenVINO folder that gguf2ir did not write, so that the error says so."""
    return bool(name) and any(os.path.lexists(user_path(name) / each) for each in (MANIFEST_NAME, *MAIN_MODEL_NAMES))


@dataclass(frozen=True)
class _Request:
    source: str
    device: str | None  # None: the best
    purpose: "Purpose"
    display: Callable[[Progress], None]

    def stored(self) -> Export:
        self._tell("Asking the Hub" if is_remote(self.source) else "Looking for the model")
        if (identity := identify(self.source)) is None:
            if export := self._stored_offline():
                return export
            identity = identify_at_hand(self.source)
        if self.device:
            return self._for_device(identity, self.device)
        for entry in entries():
            was_chosen = entry.record.origin == identity.origin and entry.record.chosen_among == self._devices
            if was_chosen and (export := self._reused(entry, identity)):
                self._tell(entry.record.reason)
                return export
        self._tell("Choosing a device")
        choice = late.placement.choose_device(self.source, Options(progress=self.display))
        self._tell(choice.reason)
        try:
            return self._for_device(identity, choice.device, choice.reason)
        except (UnsupportedModelError, VerificationError) as error:  # Only the weights show an overflow of f16.
            if choice.device == "CPU":
                raise
            self._tell(f"{error.cause.rstrip('.')}.")
            self._tell(reason := f"The CPU is used, as the export for the {choice.device} failed.")
            return self._for_device(identity, "CPU", reason)

    @cached_property
    def _devices(self) -> list[str]:
        return [f"{each.device}: {each.name}" for each in survey()[0]]

    def _stored_offline(self) -> Export | None:
        """The last that this name led to, unless the Hub's cache has a different file by now."""
        meant = entries_of(self.source)
        for entry in sorted(meant, key=lambda entry: not self.device and entry.record.chosen_among != self._devices):
            is_suitable = self.device in (None, entry.record.device)
            if is_suitable and (export := self._reused(entry, identify_cached(entry.record.origin))):
                self._tell("The Hub is out of reach, so the stored export is used as it is.")
                return export
        return None

    def _reused(self, entry: Entry, identity: Identity | None) -> Export | None:
        with entry.locked(self._wait):
            if export := self._reusable(entry := Entry.named(entry.name), identity):
                self._mark_used(entry, identity)
        return export

    def _for_device(self, identity: Identity, device: str, reason: str = "") -> Export:
        with Entry.of(identity.origin, device).locked(self._wait):
            entry = Entry.of(identity.origin, device)  # as the process that was waited for has left it
            if not (export := self._reusable(entry, identity)):
                export = self._export(Entry.of(identity.origin, device))
                # The cached file's stamp spares reading it when the Hub is out of reach.
                cached = identify_cached(identity.origin) if identity.digests else None
                entry = entry.updated(stamp=(cached or identity).stamp)
            self._mark_used(entry, identity, **{"chosen_among": self._devices, "reason": reason} if reason else {})
        return export

    def _mark_used(self, entry: Entry, identity: Identity | None, **changes: Any) -> None:
        if identity and not identity.digests:
            changes["stamp"] = identity.stamp
        if is_remote(self.source):
            changes["aliases"] = sorted({*entry.record.aliases, self.source})
        entry.updated(**changes)

    def _reusable(self, entry: Entry, identity: Identity | None) -> Export | None:
        """Without an `identity` there is no source to compare it with, or to export again."""
        if (stamp := entry.record.stamp) is None:
            return None
        try:
            export = Export.open(entry.folder)
        except OutputError:
            self._tell("The stored export is damaged.")
            return None
        if identity and not identity.matches(stamp, export.manifest["source"]["sha256"], Reporter(self.display)):
            self._tell(f"{identity.origin} has changed since it was exported.")
            entry.updated(stamp=None)
        elif identity and export.manifest["libraries"].get("gguf2ir") != __version__:
            self._tell("The stored export was made by another release of gguf2ir.")
        else:
            return export
        return None

    def _export(self, entry: Entry) -> Export:
        """An earlier export stays until the new one is whole, and the user's edits to it are kept."""
        if _digests(entry) is None:
            entry.clear()  # Its record stays, so that `list` shows what an interrupted export has left.
        self._tell(f"Exporting {entry.record.origin} for the {entry.record.device}. This happens only once.")
        options = Options(device=entry.record.device, overwrite=True, progress=self.display)
        try:
            result = late.api.run_export(self.source, entry.folder, options, self.purpose)
        except BaseException as error:
            if not entry.size():
                with suppress(OutputError):
                    entry.remove()
            if isinstance(error, Gguf2irError) and _OPTION_OF_EXPORT.search(str(error)):
                self._tell(_WHERE_OPTIONS_GO)
            raise
        for notice in result.notices:
            self._tell(f"{notice.rstrip('.')}.")
        if any(map(_OPTION_OF_EXPORT.search, result.notices)):
            self._tell(_WHERE_OPTIONS_GO)
        if result.verification:
            self._tell(f"Its loss is {result.verification['summary']}.")
        self._tell(f"Stored as {entry.name}, {format_bytes(result.size_bytes)}; see `gguf2ir list`.")
        return Export.open(entry.folder)

    def _wait(self) -> None:
        self._tell("Waiting for another export of this model")

    def _tell(self, text: str) -> None:
        self.display(Progress(text))


def _digests(entry: Entry) -> list[str] | None:
    """Those of the source that it was made from. None if there is no export, or its manifest is damaged."""
    with suppress(OutputError, LookupError, TypeError):
        return read_stored(entry.folder)["source"]["sha256"]
    return None
