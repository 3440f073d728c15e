"""Choose how an export is calibrated, and fall back where a calibration that nobody asked for cannot be done."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path, PurePath

from gguf2ir.calibrate import remote
from gguf2ir.calibrate.dataset import read_dataset
from gguf2ir.calibrate.imatrix import read_imatrix
from gguf2ir.calibrate.importance import Importance, Rounded, is_coarse, round_by_importance
from gguf2ir.calibrate.levels import level_for, needed_bytes, needed_seconds
from gguf2ir.errors import Gguf2irError
from gguf2ir.progress import Reporter
from gguf2ir.system.resources import format_bytes, free_memory
from gguf2ir.weights import Job, Role, WeightStore


class Calibrator:
    """A `Calibration`. It reads and checks the user's files at once; the long work begins when it is called.

    Without a `quality`, int4 in wide groups gets `good` on the CPU and NPU, as does any export with an importance
    matrix or a dataset.
    """

    def __init__(
        self,
        store: WeightStore,
        setup: remote.Setup,
        reporter: Reporter,
        *,
        quality: str | None,
        imatrix: Path | None,
        dataset: Path | None,
    ) -> None:
        self._store, self._model, self._reporter = store, store.model, reporter
        self._is_required = quality is not None or dataset is not None
        is_usual = store.profile.device != "GPU" and any(map(_loses_much, _multiplied(store.jobs())))
        self.quality = quality or ("good" if is_usual or imatrix or dataset else "fast")  # in the end, what was done
        self._setup = replace(setup, passages=None if dataset is None else read_dataset(dataset))
        self._imatrix: Mapping[str, Importance] = {} if imatrix is None else read_imatrix(imatrix, store.model)

    def __call__(self, jobs: Sequence[Job]) -> Iterator[Rounded]:
        if self.quality == "fast" and not self._imatrix:
            return
        if not (jobs := _multiplied(jobs)):
            self._reporter.notice(
                f"The profile {self._store.profile.name} leaves nothing to calibrate in this model.",
                code="nothing-to-calibrate",
            )
            return
        if self.quality == "good" and any(map(is_coarse, jobs)):
            # Beside the errors of 4 bits, those of 8 are worth the time only in the head, where they move the logits.
            jobs = [job for job in jobs if is_coarse(job) or Role.head in job.roles]
        self._imatrix = self._imatrix or self._imatrix_beside_source()
        if self.quality != "fast":
            has_begun = False
            try:
                for rounded in self._counted(jobs, self._on_text(jobs)):
                    has_begun = True
                    yield rounded
                return
            except (Gguf2irError, MemoryError) as error:
                if self._is_required:
                    raise
                self._fall_back(error, has_begun)
        if self._imatrix:
            yield from self._counted(jobs, round_by_importance(self._model, jobs, self._imatrix, self._reporter))

    def _on_text(self, jobs: Sequence[Job]) -> Iterator[Rounded]:
        level = level_for(self.quality, jobs)
        needed = needed_bytes(level, jobs, len(self._model.metadata.get("tokenizer.ggml.tokens", ())))
        if not self._is_required and needed > free_memory():
            raise Gguf2irError(f"It needs {format_bytes(needed)} of free memory")
        if (seconds := needed_seconds(level, jobs, self._model)) > 5:
            duration = f"{seconds / 60:.0f} minutes" if seconds > 100 else f"{round(seconds, -1):.0f} seconds"
            self._reporter.progress(f"Calibration will take about {duration}; --quality fast skips it.")
        return remote.run(self._setup, self._reporter, remote.round_model, level, jobs, self._imatrix)

    def _fall_back(self, error: Gguf2irError | MemoryError, has_begun: bool) -> None:
        self.quality = "fast"
        cause = "Memory ran out" if isinstance(error, MemoryError) else error.cause.rstrip(".")
        method = "by the importance matrix alone" if self._imatrix else "as at --quality fast"
        outcome = "stopped part of the way, and the other" if has_begun else "was left out, and the"
        self._reporter.notice(
            f"Calibration {outcome} weights are rounded {method}. {cause}.", code="calibration-skipped"
        )

    def _counted(self, jobs: Sequence[Job], results: Iterator[Rounded]) -> Iterator[Rounded]:
        rows: Counter[str] = Counter()
        for job, start, quantized in results:
            rows[job.name] += len(quantized.codes)
            yield job, start, quantized
        if plain := [job.name for job in jobs if rows[job.name] < job.read(self._model).count]:
            self._reporter.notice(
                f"Calibration had too little data for {plain[0]}{f' and {len(plain) - 1} more' if plain[1:] else ''}, "
                "or for some experts there; those weights are rounded as at --quality fast.",
                code="too-little-data",
            )

    def _imatrix_beside_source(self) -> Mapping[str, Importance]:
        for companion in self._model.companions("imatrix"):
            name = PurePath(companion.origin).name  # Notices go into the manifest, and exports get shared.
            try:
                imatrix = read_imatrix(companion.fetch(), self._model)
            except Gguf2irError:
                self._reporter.notice(
                    f"{name} was not used: it cannot be read as this model's importance matrix.",
                    code="imatrix-unreadable",
                )
            else:
                self._reporter.notice(
                    f"Calibration used the importance matrix {name}, which lies beside the model.", code="imatrix-used"
                )
                return imatrix
        return {}


def _loses_much(job: Job) -> bool:
    """The NPU's groups are always this wide."""
    return is_coarse(job) and job.layout.group >= 64


def _multiplied(jobs: Sequence[Job]) -> list[Job]:
    """An embedding is only looked up."""
    return [job for job in jobs if job.roles != {Role.embedding}]
