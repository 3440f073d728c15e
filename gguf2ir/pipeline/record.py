"""The last stage of an export: its manifest and its model card, and the result that they describe."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from gguf2ir.folder.manifest import Manifest, SourceRecord, describe_source, list_files, write_manifest
from gguf2ir.folder.staging import Staging
from gguf2ir.pipeline.card import CARD_NAME, model_card
from gguf2ir.pipeline.commands import serving
from gguf2ir.progress import Reporter
from gguf2ir.results import ExportResult
from gguf2ir.source import GgufModel
from gguf2ir.source.provenance import hashing
from gguf2ir.system.child import wait_for
from gguf2ir.system.installation import library_versions


@dataclass(frozen=True)
class Record:
    model: GgufModel
    settings: dict[str, Any]
    staging: Staging
    reporter: Reporter
    digests: Future[list[str] | None]

    def source(self) -> SourceRecord:
        if not self.digests.done():
            self.reporter.progress("Hashing the source")
        provenance = self.model.provenance
        return describe_source(self.model) | {
            "sha256": wait_for(self.digests),
            "revision": provenance.revision,
            "pinned_origin": provenance.pinned_origin,
        }

    def finish(self, facts: Manifest) -> ExportResult:
        manifest: Manifest = {
            "source": self.source(),
            "settings": self.settings,
            "libraries": library_versions(),
            "notices": sorted(self.reporter.notices),  # Two threads gave them, and the bytes should not vary.
            **facts,
        }
        if change := _change_of_target(self.staging.earlier_manifest(), manifest):
            self.reporter.notice(change)
        return self.write(manifest)

    def write(self, manifest: Manifest, kept: Sequence[str] = ()) -> ExportResult:
        """`kept` are files of the earlier export that belong to this one too."""
        folder, output = self.staging.folder, self.staging.output
        result = result_of(manifest, output, size_bytes=0)
        write_manifest(folder, manifest | {"card_sha256": self._write_card(manifest, result)}, kept)
        size = size_of(folder, list_files(folder)) + size_of(output, kept)
        return replace(result, source=self.model.origin, size_bytes=size, notices=list(self.reporter.notices))

    def _write_card(self, manifest: Manifest, result: ExportResult) -> str | None:
        """Returns its digest, by which a later export knows that nobody has edited it."""
        path, earlier = self.staging.output / CARD_NAME, self.staging.earlier_manifest()
        is_ours = path.is_file() and hashlib.sha256(path.read_bytes()).hexdigest() == earlier.get("card_sha256")
        if os.path.lexists(path) and not is_ours:
            self.staging.keep([path])
            self.reporter.notice(f"Your own {CARD_NAME} was kept; remove it first if you want a new model card.")
            return None
        content = model_card(self.model, manifest, result).encode()
        (self.staging.folder / CARD_NAME).write_bytes(content)
        return hashlib.sha256(content).hexdigest()


@contextmanager
def recording(model: GgufModel, settings: dict[str, Any], staging: Staging, reporter: Reporter) -> Iterator[Record]:
    """The source is hashed meanwhile. A tokenizer alone is not worth reading all the weights for."""
    with hashing(model.provenance, may_read=not settings.get("tokenizer_only") or staging.holds_model()) as digests:
        yield Record(model, settings, staging, reporter, digests)


def result_of(manifest: Manifest, folder: Path, size_bytes: int) -> ExportResult:
    names, source = {field.name for field in fields(ExportResult)} - {"source"}, manifest["source"]
    shared: dict[str, Any] = {key: value for key, value in manifest.items() if key in names}
    return ExportResult(
        output=folder,
        source=source["origin"],
        name=source["name"],
        architecture=source["architecture"],
        size_bytes=size_bytes,
        serving=serving(manifest),
        **shared,
    )


def size_of(folder: Path, names: Sequence[str]) -> int:
    return sum(path.stat().st_size for name in names if (path := folder / name).is_file())


def _change_of_target(earlier: Manifest, new: Manifest) -> str | None:
    before, now = ((each.get("device"), each.get("profile")) for each in (earlier, new))
    if before == now or None in (*before, *now):
        return None
    return (
        f"The export that was replaced was for the {before[0]}, with the profile {before[1]}. This one is for the "
        f"{now[0]}, with the profile {now[1]}; if that is not meant, export again with --device or --profile."
    )
