"""Choose how an export is calibrated, and fall back where a calibration that nobody asked for cannot be done."""

import hashlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path, PurePath

from gguf2ir.calibrate import remote
from gguf2ir.calibrate.dataset import read_dataset
from gguf2ir.calibrate.imatrix import read_imatrix
from gguf2ir.calibrate.importance import Importance, Rounded, is_coarse, round_by_importance
from gguf2ir.calibrate.levels import level_for, needed_bytes, needed_seconds
from gguf2ir.errors import Gguf2irError, OutputError, UnsupportedModelError
from gguf2ir.folder.kept import Keeping
from gguf2ir.progress import Reporter
from gguf2ir.system.resources import format_bytes, free_memory
from gguf2ir.weights import Job, Role, WeightStore

SKIPPED = "calibration-skipped"  # the code of a notice
JOURNAL = "calibration"  # the kind of kept work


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
        keeping: Keeping | None = None,
    ) -> None:
        self._store, self._model, self._reporter = store, store.model, reporter
        self._is_required = quality is not None or dataset is not None
        is_usual = store.profile.device != "GPU" and any(map(_loses_much, _multiplied(store.jobs())))
        self.quality = quality or ("good" if is_usual or imatrix or dataset else "fast")  # in the end, what was done
        self._setup = replace(setup, passages=None if dataset is None else read_dataset(dataset))
        self._imatrix: Mapping[str, Importance] = {} if imatrix is None else read_imatrix(imatrix, store.model)
        self._keeping = keeping
        self.has_fallen_back = False
        self.must_repeat = False  # Where no option could repeat a fallback, only the model may cause one.
        self.findings = self._new_findings()  # They are told in the end, as a fallback takes them back.

    def inputs(self) -> object:
        """What decides the result, beside the weights."""
        imatrix = hashlib.sha256()
        for name, importance in sorted(self._used_imatrix().items()):
            imatrix.update(name.encode() + importance.mean_squares.tobytes() + importance.tokens.tobytes())
        return self.quality, self._setup.passages, self._setup.generates, imatrix.hexdigest()

    def __call__(self, jobs: Sequence[Job]) -> Iterator[Rounded | None]:
        try:
            yield from self._rounded(jobs)
        except (Gguf2irError, MemoryError) as error:
            if self._is_required or self.quality == "fast" or isinstance(error, OutputError):
                raise
            if self.must_repeat and not isinstance(error, UnsupportedModelError):
                raise
            self._fall_back(error)
            yield None  # No command could repeat a mixture of the two.
            yield from self._rounded(jobs)
        for text, code in self.findings.codes.items():
            self._reporter.notice(text, code=code)

    def _rounded(self, jobs: Sequence[Job]) -> Iterator[Rounded]:
        if self.quality == "fast" and not self._imatrix:
            return
        if not (jobs := _multiplied(jobs)):
            self.findings.notice(
                f"The profile {self._store.profile.name} leaves nothing to calibrate in this model.",
                code="nothing-to-calibrate",
            )
            return
        jobs = self._worthwhile(jobs)
        if self.quality == "fast":
            yield from self._counted(jobs, round_by_importance(self._model, jobs, self._imatrix, self._reporter))
        else:
            yield from self._counted(jobs, self._on_text(jobs))

    def expected_seconds(self) -> float:
        """It needs only the header."""
        if self.quality == "fast" or not (jobs := self._worthwhile(_multiplied(self._store.jobs()))):
            return 0
        return needed_seconds(level_for(self.quality, jobs), jobs, self._model)

    def _worthwhile(self, jobs: Sequence[Job]) -> Sequence[Job]:
        if self.quality == "good" and any(map(is_coarse, jobs)):
            # Beside the errors of 4 bits, those of 8 are worth the time only in the head, where they move the logits.
            return [job for job in jobs if is_coarse(job) or Role.head in job.roles]
        return jobs

    def _on_text(self, jobs: Sequence[Job]) -> Iterator[Rounded]:
        level = level_for(self.quality, jobs)
        needed = needed_bytes(level, jobs, len(self._model.metadata.get("tokenizer.ggml.tokens", ())))
        if not (self._is_required or self.must_repeat) and needed > free_memory():
            raise Gguf2irError(f"It needs {format_bytes(needed)} of free memory")
        journal, keeping = None, self._keeping
        if keeping:
            journal = keeping.place(JOURNAL, self._reporter, self._store.contents(), self.inputs())
        if keeping and journal and keeping.work.holds(JOURNAL):
            self._reporter.progress("Calibration goes on from where it stopped.")
        elif (seconds := needed_seconds(level, jobs, self._model)) > 5:
            duration = f"{seconds / 60:.0f} minutes" if seconds > 100 else f"{round(seconds, -1):.0f} seconds"
            self._reporter.progress(f"Calibration will take about {duration}; --quality fast skips it.")
            if keeping and journal:
                self._reporter.progress(f"Until the export is whole, its work is kept in {keeping.work.location}.")
        return remote.run(self._setup, self.findings, remote.round_model, level, jobs, self._used_imatrix(), journal)

    def _fall_back(self, error: Gguf2irError | MemoryError) -> None:
        """From here on, all is as with --quality fast."""
        self.quality, self.has_fallen_back, self.findings = "fast", True, self._new_findings()
        cause = "Memory ran out" if isinstance(error, MemoryError) else error.cause.rstrip(".")
        method = "by the importance matrix alone" if self._imatrix else "as at --quality fast"
        notice = f"Calibration was left out, and the weights are rounded {method}. {cause}."
        if self._keeping and self._keeping.work.holds(JOURNAL):
            notice += f" {self._keeping.work.description()}: export again with --overwrite to go on, or delete it."
        self._reporter.notice(notice, code=SKIPPED)

    def _new_findings(self) -> Reporter:
        return Reporter(lambda progress: self._reporter.progress(progress.stage, progress.done, progress.total))

    def _used_imatrix(self) -> Mapping[str, Importance]:
        if self._imatrix or self.quality == "fast" or not _multiplied(self._store.jobs()):
            return self._imatrix
        return self._imatrix_beside_source

    def _counted(self, jobs: Sequence[Job], results: Iterator[Rounded]) -> Iterator[Rounded]:
        rows: Counter[str] = Counter()
        for job, start, quantized in results:
            rows[job.name] += len(quantized.codes)
            yield job, start, quantized
        if plain := [job.name for job in jobs if rows[job.name] < job.read(self._model).count]:
            self.findings.notice(
                f"Calibration had too little data for {plain[0]}{f' and {len(plain) - 1} more' if plain[1:] else ''}, "
                "or for some experts there; those weights are rounded as at --quality fast.",
                code="too-little-data",
            )

    @cached_property
    def _imatrix_beside_source(self) -> Mapping[str, Importance]:
        for companion in self._model.companions("imatrix"):
            name = PurePath(companion.origin).name  # Notices go into the manifest, and exports get shared.
            try:
                imatrix = read_imatrix(companion.fetch(), self._model)
            except Gguf2irError:
                self.findings.notice(
                    f"{name} was not used: it cannot be read as this model's importance matrix.",
                    code="imatrix-unreadable",
                )
            else:
                self.findings.notice(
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
