"""`export` and `convert`."""

import math
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from gguf2ir.errors import OptionError, OutputError
from gguf2ir.folder.config import CONFIG_NAME, model_config, token_ids
from gguf2ir.folder.manifest import MODEL_NAME, Manifest, TokenizerRecord, write_json
from gguf2ir.folder.staging import Staging, staging_for
from gguf2ir.llama.process import LlamaProcess
from gguf2ir.pipeline.commands import chosen_settings
from gguf2ir.pipeline.conversion import Conversion, bytes_beside_weights, plan_conversion
from gguf2ir.pipeline.drafts import Draft, DraftFile, open_draft, plan_draft
from gguf2ir.pipeline.loading import load_source
from gguf2ir.pipeline.record import Record, recording
from gguf2ir.pipeline.retokenize import replace_tokenizer
from gguf2ir.pipeline.settings import Settings
from gguf2ir.pipeline.vision import open_projector
from gguf2ir.progress import Progress, Reporter
from gguf2ir.results import ExportResult
from gguf2ir.source import GgufModel
from gguf2ir.system.arguments import PathLike
from gguf2ir.vision.projector import Projector

if TYPE_CHECKING:
    import openvino as ov

    from gguf2ir.calibrate.calibrator import Calibrator

_USUAL_NAMES = (MODEL_NAME, "openvino_model.bin", CONFIG_NAME, "generation_config.json", "tokenizer.json")


def export(
    source: PathLike,
    output: PathLike,
    *,
    device: str | None = None,
    profile: PathLike | None = None,
    context_length: int | None = None,
    max_size: int | str | None = None,
    quality: str | None = None,
    imatrix: PathLike | None = None,
    dataset: PathLike | None = None,
    lora: PathLike | Sequence[PathLike] | None = None,
    paged_attention: bool = False,
    mmproj: PathLike | None = None,
    draft: PathLike | None = None,
    tokenizer: PathLike | None = None,
    chat_template: PathLike | None = None,
    tokenizer_only: bool = False,
    revision: str | None = None,
    overwrite: bool = False,
    verify: bool = True,
    progress: Callable[[Progress], None] | None = None,
) -> ExportResult:
    """Export the GGUF model `source` to the folder `output`, which appears whole or not at all.

    The arguments are the options of `gguf2ir export`. A failure raises a subclass of `Gguf2irError`.
    """
    chosen = chosen_settings(locals(), export.__kwdefaults__ or {})
    settings = Settings.checked(
        device=device, profile=profile, context_length=context_length, quality=quality, imatrix=imatrix,
        dataset=dataset, lora=lora, paged_attention=paged_attention, tokenizer=tokenizer, chat_template=chat_template,
        mmproj=mmproj, draft=draft, max_size=max_size,
    )  # fmt: skip
    if settings.max_size and settings.draft:
        raise OptionError(
            "--max-size cannot count a draft; export without --draft first, then give its gguf2ir.json as --profile."
        )
    if tokenizer_only and any((settings.asks_for_calibration, settings.adapters, mmproj, draft, max_size)):
        raise OptionError(
            "--tokenizer-only writes no weights; "
            "leave out --max-size, --quality, --imatrix, --dataset, --lora, --mmproj and --draft."
        )
    reporter = Reporter(progress)
    with staging_for(output, overwrite) as staging:
        if not tokenizer_only:
            staging.require_names(_USUAL_NAMES)
        with (
            load_source(source, reporter, revision=revision, vocab_only=tokenizer_only, staging=staging) as loaded,
            recording(loaded[0], chosen, staging, reporter) as record,
        ):
            job = _Export(*loaded, settings, staging, reporter, record)
            if tokenizer_only:
                result = job.write_tokenizer_only()
            else:
                with (
                    open_projector(job.model, settings.mmproj, reporter) as projector,
                    open_draft(job.model, settings, staging, reporter) as draft_file,
                ):
                    result = replace(job, projector=projector, draft_file=draft_file).write_model(verify)
        # Nothing is mapped or open any more, which Windows requires of a folder that is renamed.
        staging.publish()
    return result


def convert(
    source: PathLike,
    *,
    device: str | None = None,
    profile: PathLike | None = None,
    context_length: int | None = None,
    quality: str | None = None,
    imatrix: PathLike | None = None,
    dataset: PathLike | None = None,
    lora: PathLike | Sequence[PathLike] | None = None,
    paged_attention: bool = False,
    revision: str | None = None,
    progress: Callable[[Progress], None] | None = None,
) -> "ov.Model":
    """The model that `export` would write, in memory, without a tokenizer. Notices are issued as warnings."""
    settings = Settings.checked(
        device=device, profile=profile, context_length=context_length, quality=quality, imatrix=imatrix,
        dataset=dataset, lora=lora, paged_attention=paged_attention,
    )  # fmt: skip
    reporter = Reporter(progress)
    with load_source(source, reporter, revision=revision) as (model, llama):
        conversion = plan_conversion(model, llama, settings, reporter)
        calibration = conversion.calibrator(settings, reporter)
        converted = conversion.store.materialize(conversion.model, reporter, calibration)
    for notice in (*reporter.notices, *conversion.store.plan().notices):
        warnings.warn(notice, stacklevel=2)
    return converted


@dataclass(frozen=True)
class _Export:
    model: GgufModel
    llama: LlamaProcess
    settings: Settings
    staging: Staging
    reporter: Reporter
    record: Record
    projector: Projector | None = None
    draft_file: DraftFile | None = None

    def write_model(self, verify: bool) -> ExportResult:
        self.staging.keep(self.projector.file.paths if self.projector else ())
        for_mtp = self.draft_file is not None and self.draft_file.kind == "mtp"
        conversion = plan_conversion(
            self.model, self.llama, self.settings, self.reporter, self.projector, for_mtp=for_mtp
        )
        self._require_tokenizer()
        conversion, _ = conversion.within_size(self.llama, self.settings, self.reporter)
        draft = plan_draft(self.draft_file, conversion, self.llama) if self.draft_file else None
        self._require_room(conversion.weight_bytes + (draft.total_bytes if draft else 0))
        calibrator = conversion.calibrator(self.settings, self.reporter)
        tokenizer = self._write_weights_and_tokenizer(conversion, calibrator)
        self._write_config(conversion, tokenizer)
        manifest = self._describe(conversion, tokenizer, calibrator.quality)
        if draft:
            manifest["draft"] = draft.save(self.staging.folder)
        if verify:
            self._verify(manifest, draft)
        result = self.record.finish(manifest)
        if result.size_bytes > (self.settings.max_size or math.inf):  # Only writing shows that scales need f32.
            raise OutputError(
                f"The export came to {result.size_bytes:,} bytes, and was not kept; give a somewhat smaller --max-size."
            )
        return result

    def write_tokenizer_only(self) -> ExportResult:
        from gguf2ir.trace.tasks import detect_task

        self._require_room(weight_bytes=0)
        if self.staging.holds_model():
            return replace_tokenizer(self.record, self._write_tokenizer)
        self.reporter.notice(*self.llama.facts.notices)
        context_length = self.settings.context_length_for(self.model, self.reporter)
        tokenizer = self._write_tokenizer(detect_task(self.model, self.llama), context_length)
        return self.record.finish({"tokenizer": tokenizer})

    def _require_tokenizer(self) -> None:
        from gguf2ir.tokenizer import require_supported

        if self.settings.tokenizer is None:
            require_supported(self.model.metadata)

    def _require_room(self, weight_bytes: int) -> None:
        self.staging.require_room(weight_bytes + 2 * bytes_beside_weights(self.model))  # twice, as it is an estimate

    def _write_weights_and_tokenizer(self, conversion: Conversion, calibrator: "Calibrator") -> TokenizerRecord:
        with ThreadPoolExecutor(1) as pool:
            tokenizer = pool.submit(
                conversion.write_tokenizer, self.staging.folder, self.llama, self.settings, self.reporter
            )
            if calibrator.quality != "fast":
                tokenizer.result()  # Its refusal should not wait for an hour of calibration.
            conversion.save(self.staging.folder, self.reporter, calibrator)
        return tokenizer.result()

    def _write_tokenizer(
        self, task: str, context_length: int | None, image_tokens: Sequence[str] = ()
    ) -> TokenizerRecord:
        from gguf2ir.tokenizer import write_tokenizer

        return write_tokenizer(
            self.model,
            self.staging.folder,
            self.llama,
            self.reporter,
            task=task,
            context_length=context_length,
            tokenizer=self.settings.tokenizer,
            chat_template=self.settings.chat_template,
            image_tokens=image_tokens,
        )

    def _write_config(self, conversion: Conversion, tokenizer: TokenizerRecord) -> None:
        config = model_config(self.model, conversion.graph.task, conversion.context_length, token_ids(tokenizer))
        write_json(self.staging.folder / CONFIG_NAME, conversion.others.config(config) if conversion.others else config)

    def _describe(self, conversion: Conversion, tokenizer: TokenizerRecord, quality: str) -> Manifest:
        plan = conversion.store.plan()  # only now, as a matrix whose scales overflow is widened while it is written
        self.reporter.notice(*plan.notices)
        manifest: Manifest = {
            **conversion.facts(plan),  # type: ignore[typeddict-item]
            "quality": quality,
            "verification": None,
            "exact": plan.exact,
            "adapters": [{"name": adapter.path.name, "scale": adapter.scale} for adapter in conversion.adapters],
            "tokenizer": tokenizer,
            "tensors": conversion.records(plan),
            "activation_divisors": conversion.activation_divisors,
        }
        if self.settings.max_size:
            manifest["chosen_profile"] = conversion.store.profile.as_table()
        if conversion.vision:
            manifest["projector"] = conversion.vision.facts()
        return manifest

    def _verify(self, manifest: Manifest, draft: Draft | None) -> None:
        """Adds the measured loss to the manifest, and the properties that the NPU pipeline turns out to need."""
        from gguf2ir.verification.drafts import Exported
        from gguf2ir.verification.exported import ExportedModel
        from gguf2ir.verification.npu import npu_check
        from gguf2ir.verification.quick import quick_check

        export = ExportedModel.described_by(manifest, self.staging.folder)
        manifest["verification"] = quick_check(self.model, self.llama, export, self.reporter, self.projector)
        if (npu := manifest["backends"].get("npu")) and npu["supported"]:
            npu["properties"] = npu_check(export, self.reporter)
        if draft:
            draft.verify(
                Exported(self.model, self.llama, ExportedModel.described_by(manifest, export.folder)), manifest["draft"]
            )
