"""The last stage of an export: its manifest and its model card, and the result that they describe."""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, cast

from gguf2ir.calibrate.calibrator import SKIPPED
from gguf2ir.folder.edits import has_own_card, keep_edits, text_digests
from gguf2ir.folder.manifest import CARD_NAME, Manifest, SourceRecord, describe_source, list_files, write_manifest
from gguf2ir.folder.staging import Staging
from gguf2ir.opened import Opened
from gguf2ir.options import Options
from gguf2ir.pipeline.card import model_card
from gguf2ir.pipeline.description import Description, size_of
from gguf2ir.results import ExportResult
from gguf2ir.source.provenance import hashing
from gguf2ir.system.child import wait_for
from gguf2ir.system.installation import OLDEST_GENAI, library_versions


@dataclass(frozen=True)
class Record:
    source: Opened
    options: Options
    staging: Staging
    digests: Future[list[str] | None]

    def source_record(self) -> SourceRecord:
        if not self.digests.done():
            self.source.reporter.progress("Hashing the source")
        return describe_source(self.source.model, wait_for(self.digests))

    def finish(self, facts: Mapping[str, Any], decided: Mapping[str, Any]) -> ExportResult:
        """`decided` are the settings that repeat what this export chose on the way."""
        manifest = {
            "source": self.source_record(),
            "settings": dict(sorted({**self.options.settings(), **decided}.items())),
            "libraries": library_versions(),
            "oldest_genai": OLDEST_GENAI,
            **notice_keys(self.source.reporter.codes),
            **facts,
        }
        return self.write(cast(Manifest, manifest))

    def write(self, manifest: Manifest, kept: Sequence[str] = ()) -> ExportResult:
        """`kept` are files of the earlier export that belong to this one too."""
        staging, reporter = self.staging, self.source.reporter
        description = Description(staging.folder, manifest)
        if has_own_card(staging):
            staging.keep([staging.output / CARD_NAME])
            reporter.notice(f"Your own {CARD_NAME} was kept; for a new model card, remove it first.", code="edit-kept")
        else:
            (staging.folder / CARD_NAME).write_bytes(model_card(self.source.model, description).encode())
        new, earlier = text_digests(staging.folder), manifest.get("digests", {})
        digests = {name: earlier[name] for name in kept if name in earlier} | new
        write_manifest(staging.folder, manifest | {"digests": dict(sorted(digests.items()))}, kept)
        size = size_of(staging.folder, list_files(staging.folder)) + size_of(staging.output, kept)
        result = description.result(size)
        reporter.notice(*keep_edits(staging, new, kept), code="edit-kept")
        told = {"notices": reporter.notices, "notice_codes": list(reporter.codes.values())}
        return replace(result, output=staging.output, source=self.source.model.origin, **told)  # type: ignore[arg-type]


@contextmanager
def recording(source: Opened, options: Options, staging: Staging) -> Iterator[Record]:
    """The source is hashed meanwhile. A tokenizer alone is not worth reading all the weights for."""
    with hashing(source.model.provenance, may_read=not options.tokenizer_only or staging.holds_model()) as digests:
        yield Record(source, options, staging, digests)


def notice_keys(codes: Mapping[str, str]) -> dict[str, Any]:
    """Why calibration was skipped is left out: the command that repeats the export skips it on purpose."""
    texts = sorted(text for text in codes if codes[text] != SKIPPED)  # Two threads gave them, in any order.
    return {"notices": texts, "notice_codes": [codes[text] for text in texts]}
