"""`export` and `convert`: the stages of a conversion, in order.

OpenVINO, and all that needs it, is imported inside the functions, while the llama.cpp process loads the model.
"""

import os
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gguf2ir.conversion import bytes_beside_weights, plan_conversion
from gguf2ir.errors import OptionError, OutputError
from gguf2ir.folder.config import CONFIG_NAME, model_config
from gguf2ir.folder.manifest import MODEL_NAME, describe_source, write_json, write_manifest
from gguf2ir.folder.staging import Staging, staging_for
from gguf2ir.installation import library_versions
from gguf2ir.llama.process import LlamaProcess
from gguf2ir.loading import load_source
from gguf2ir.progress import Progress, Reporter
from gguf2ir.results import ExportResult
from gguf2ir.settings import PathLike, Settings, existing_file
from gguf2ir.source import GgufModel

if TYPE_CHECKING:
    import openvino as ov

    from gguf2ir.tokenizer import TokenizerReport

_USUAL_NAMES = (MODEL_NAME, "openvino_model.bin", CONFIG_NAME, "generation_config.json", "tokenizer.json")


def export(
    source: PathLike,
    output: PathLike,
    *,
    device: str | None = None,
    profile: PathLike | None = None,
    context_length: int | None = None,
    quality: str | None = None,
    imatrix: PathLike | None = None,
    dataset: PathLike | None = None,
    lora: PathLike | Sequence[PathLike] | None = None,
    paged_attention: bool = False,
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
    settings = Settings.checked(device, profile, context_length, quality, imatrix, dataset, lora, paged_attention)
    if tokenizer_only and (settings.quality != "fast" or settings.adapters):
        raise OptionError("--tokenizer-only writes no weights; leave out --quality, --imatrix, --dataset and --lora.")
    template = existing_file(chat_template, "--chat-template")
    reporter = Reporter(progress)
    with staging_for(output, overwrite) as staging:
        if not tokenizer_only:
            staging.require_names(_USUAL_NAMES)
        elif staging.holds_model():
            raise OutputError(f"--tokenizer-only would remove the model in {staging.output}; choose another folder.")
        with load_source(source, reporter, revision=revision, vocab_only=tokenizer_only, staging=staging) as loaded:
            job = _Export(*loaded, staging, reporter, None if tokenizer is None else os.fspath(tokenizer), template)
            result = job.write_tokenizer_only(context_length) if tokenizer_only else job.write_model(settings, verify)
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
    settings = Settings.checked(device, profile, context_length, quality, imatrix, dataset, lora, paged_attention)
    reporter = Reporter(progress)
    with load_source(source, reporter, revision=revision) as (model, llama):
        conversion = plan_conversion(model, llama, settings, reporter)
        converted = conversion.store.materialize(conversion.translation.model, reporter, conversion.calibration())
    for notice in (*reporter.notices, *conversion.store.plan().notices):
        warnings.warn(notice, stacklevel=2)
    return converted


@dataclass(frozen=True)
class _Export:
    model: GgufModel
    llama: LlamaProcess
    staging: Staging
    reporter: Reporter
    tokenizer: str | None
    chat_template: Path | None

    def write_tokenizer_only(self, context_length: int | None) -> ExportResult:
        from gguf2ir.tasks import detect_task

        self._require_room(weight_bytes=0)
        report = self._write_tokenizer(detect_task(self.model, self.llama), context_length)
        return self._finish({}, {"tokenizer": asdict(report)})

    def write_model(self, settings: Settings, verify: bool) -> ExportResult:
        from gguf2ir.tokenizer import require_supported

        conversion = plan_conversion(self.model, self.llama, settings, self.reporter)
        if self.tokenizer is None:
            require_supported(self.model.metadata)  # before the weights are written, not after
        translation, folder = conversion.translation, self.staging.folder
        self._require_room(conversion.store.plan().total_bytes)
        with ThreadPoolExecutor(1) as pool:
            tokenizer = pool.submit(self._write_tokenizer, translation.task, translation.context_length)
            if settings.quality != "fast":
                tokenizer.result()  # Its refusal should not wait for an hour of calibration.
            calibration = conversion.calibration()
            conversion.store.save(translation.model, folder / MODEL_NAME, self.reporter, calibration)
        report = tokenizer.result()
        token_ids = {name: getattr(report, name) for name in ("bos_token_id", "eos_token_id", "pad_token_id")}
        config = model_config(self.model, translation.task, translation.context_length, token_ids)
        write_json(folder / CONFIG_NAME, config)
        facts: dict[str, Any] = conversion.facts() | {"quality": settings.quality}
        details = {
            "exact": conversion.plan().exact,
            "adapters": [{"name": adapter.path.name, "scale": adapter.scale} for adapter in conversion.adapters],
            "tokenizer": asdict(report),
            "tensors": conversion.tensors(),
            "activation_divisors": translation.activation_divisors,
        }
        facts["verification"] = self._verify(facts | details) if verify else None
        if verify and (npu := facts["backends"].get("npu", {})).get("supported"):
            npu["properties"] = self._try_npu_pipeline(facts | details, npu["properties"])
        return self._finish(facts, details)

    def _write_tokenizer(self, task: str, context_length: int | None) -> "TokenizerReport":
        from gguf2ir.tokenizer import write_tokenizer

        return write_tokenizer(
            self.model,
            self.staging.folder,
            self.llama,
            self.reporter,
            task=task,
            context_length=context_length,
            tokenizer=self.tokenizer,
            chat_template=self.chat_template,
        )

    def _verify(self, manifest: dict[str, Any]) -> dict[str, Any] | None:
        from gguf2ir.verification.export import Export
        from gguf2ir.verification.quick import quick_check

        return quick_check(self.model, self.llama, Export.described_by(manifest, self.staging.folder), self.reporter)

    def _try_npu_pipeline(self, manifest: dict[str, Any], needed: dict[str, Any]) -> dict[str, Any]:
        from gguf2ir.npu.check import working_properties
        from gguf2ir.verification.export import Export

        return working_properties(Export.described_by(manifest, self.staging.folder), needed, self.reporter)

    def _require_room(self, weight_bytes: int) -> None:
        self.staging.require_room(weight_bytes + 2 * bytes_beside_weights(self.model))  # twice, as it is an estimate

    def _finish(self, facts: dict[str, Any], details: dict[str, Any]) -> ExportResult:
        """Write the manifest. `facts` go into the result too, and `details` do not."""
        model, folder = self.model, self.staging.folder
        notices = self.reporter.notices
        # Sorted, as two threads gave them, and the same input should give the same bytes.
        record = {"source": describe_source(model), "libraries": library_versions(), "notices": sorted(notices)}
        write_manifest(folder, record | facts | details)
        return ExportResult(
            output=self.staging.output,
            source=model.origin,
            name=model.name,
            architecture=model.architecture,
            size_bytes=sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()),
            notices=list(notices),
            **facts,
        )
