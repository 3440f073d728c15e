"""`export` and `convert`."""

import math
from collections.abc import Callable
from typing import Any, cast

import openvino as ov

from gguf2ir.calibrate.calibrator import JOURNAL
from gguf2ir.errors import OutputError
from gguf2ir.folder.kept import Keeping
from gguf2ir.folder.manifest import ModelManifest, list_files
from gguf2ir.folder.staging import Staging
from gguf2ir.opened import Opened
from gguf2ir.options import ModelOptions, Options
from gguf2ir.parts.language import Translation, context_length_for
from gguf2ir.parts.plan import Companions, Parts, open_companions, plan_parts
from gguf2ir.parts.sizing import within_size
from gguf2ir.parts.tokenizer import Tokenizer
from gguf2ir.pipeline.record import Record, recording
from gguf2ir.pipeline.resuming import keeping_for
from gguf2ir.pipeline.retokenize import replace_tokenizer
from gguf2ir.results import ExportResult
from gguf2ir.runtime.export import Export
from gguf2ir.trace.tasks import detect_task
from gguf2ir.verification.driver import require_memory
from gguf2ir.verification.quick import WITHOUT_CHECKS, export_checks, require_passing
from gguf2ir.verification.subject import Subject
from gguf2ir.weights.saving import keep_precision_when_saved


def write(source: Opened, options: Options, staging: Staging, advise: Callable[[Parts], None]) -> ExportResult:
    """`advise` gets the plan before any long work."""
    with recording(source, options, staging) as record:
        if options.tokenizer_only:
            return _write_tokenizer(record)
        with open_companions(source, options, staging) as companions, keeping_for(record) as keeping:
            return _write_model(record, companions, keeping, advise)


def in_memory(source: Opened, options: ModelOptions) -> ov.Model:
    part = Translation.of(source, options).language_model()
    model = part.store.materialize(part.lowered.model, source.reporter, part.calibrator)
    source.reporter.notice(*part.store.plan().notices, code="layout")
    keep_precision_when_saved(model)
    return model


def _write_model(
    record: Record, companions: Companions, keeping: Keeping, advise: Callable[[Parts], None]
) -> ExportResult:
    source, options, staging = record.source, record.options, record.staging
    advise(parts := plan_parts(source, options, companions, keeping=keeping))
    if options.max_size:
        parts, _ = within_size(parts, options.max_size, source.reporter)
    needed = 2 * parts.size() - parts.weight_bytes()  # All but the weights is only an estimate.
    staging.require_room(needed - staging.kept.weight_bytes())
    keeping.has_room = staging.room() + staging.kept.size() >= needed + parts.weight_bytes()
    if options.verify:
        require_memory(export_checks(_subject(record, companions, parts.facts())), WITHOUT_CHECKS)
    calibrator = parts.language.calibrator
    parts.write(staging.folder, source.reporter, staging.require_names)
    parts.tell_fallbacks(source.reporter)
    facts = parts.facts() | {"quality": calibrator.quality, "verification": None} | _measured_profile(parts, options)
    if options.verify:  # The checks add what they find: the loss, the NPU's properties and the draft's trial.
        require_passing(_subject(record, companions, facts))
    result = record.finish(facts, {"quality": calibrator.quality} if calibrator.has_fallen_back else {})
    if result.size_bytes > (options.max_size or math.inf):  # Only writing shows that scales need f32.
        staging.kept.discard_weights()
        cause = f"The export came to {result.size_bytes:,} bytes, and was not kept"
        raise OutputError(cause, "give a somewhat smaller --max-size")
    staging.kept.is_spent = not (calibrator.has_fallen_back and staging.kept.holds(JOURNAL))
    return result


def _measured_profile(parts: Parts, options: Options) -> dict[str, Any]:
    """The manifest is its only copy, so an export that takes it from there keeps it too."""
    is_measured = options.max_size or (options.profile or "").lower().endswith(".json")
    return {"chosen_profile": parts.language.store.profile.as_table()} if is_measured else {}


def _subject(record: Record, companions: Companions, facts: dict[str, Any]) -> Subject:
    facts["files"] = list_files(record.staging.folder)
    export = Export(record.staging.folder, cast(ModelManifest, facts))
    draft = Subject(file.source, export.draft, layers=file.layers) if (file := companions.draft) else None
    return Subject(record.source, export, companions.projector, draft)


def _write_tokenizer(record: Record) -> ExportResult:
    source, options, staging = record.source, record.options, record.staging
    if staging.holds_model():
        return replace_tokenizer(record)
    source.reporter.notice(*source.llama.facts.notices, code="llama-cpp")
    tokenizer = Tokenizer(source, options, detect_task(source.model, source.llama), context_length_for(source, options))
    staging.require_room(2 * tokenizer.size())
    tokenizer.write(staging.folder, source.reporter)
    return record.finish(tokenizer.facts(), {})
