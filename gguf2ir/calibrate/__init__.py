"""Requantization that knows what the weights are multiplied with: `--quality good` and `best`."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from gguf2ir.calibrate import remote
from gguf2ir.calibrate.dataset import read_dataset
from gguf2ir.calibrate.imatrix import read_imatrix
from gguf2ir.calibrate.importance import Rounded, round_by_importance
from gguf2ir.errors import OptionError
from gguf2ir.llama.process import LlamaProcess
from gguf2ir.progress import Reporter
from gguf2ir.weights import Calibration, Job, Role, WeightStore


def prepare(
    llama: LlamaProcess,
    store: WeightStore,
    reporter: Reporter,
    *,
    quality: str,
    imatrix: Path | None,
    dataset: Path | None,
    task: str,
) -> Calibration:
    """Reads and checks the user's files. The long work begins when the result is called."""
    model = store.model
    importance = None if imatrix is None else read_imatrix(imatrix, model)
    if importance is not None and quality == "best":
        reporter.notice("--quality best needs more than an importance matrix holds, so --imatrix was not used.")
        importance = None
    elif importance is not None and dataset is not None:
        reporter.notice("The importance matrix takes the place of calibration text, so --dataset was not used.")
        dataset = None
    corpus = remote.Corpus(None if dataset is None else read_dataset(dataset), task == "text-generation")

    def results(jobs: Sequence[Job]) -> Iterator[Rounded]:
        if importance is not None:
            return round_by_importance(model, jobs, importance, reporter)
        if corpus.passages is None and not corpus.generates:
            raise OptionError("This model writes no text to calibrate itself on; give some with --dataset FILE.")
        if quality == "best":
            return remote.relay(llama, reporter, remote.round_with_feedback, corpus, model.paths[0], jobs)
        measured = dict(remote.relay(llama, reporter, remote.measure_importance, corpus, jobs))
        return round_by_importance(model, jobs, measured, reporter)

    def calibrate(jobs: Sequence[Job]) -> Iterator[Rounded]:
        jobs = [job for job in jobs if job.roles != {Role.embedding}]  # looked up, and multiplied with nothing
        if not jobs:
            reporter.notice(f"The profile {store.profile.name} leaves nothing to calibrate in this model.")
            return
        rows: Counter[str] = Counter()
        for job, start, quantized in results(jobs):
            rows[job.name] += len(quantized.codes)
            yield job, start, quantized
        if plain := [job.name for job in jobs if rows[job.name] < job.read(model).count]:
            reporter.notice(
                f"Calibration had too little data for {plain[0]}{f' and {len(plain) - 1} more' if plain[1:] else ''}, "
                "or for some experts there; those weights are rounded as at --quality fast."
            )

    return calibrate
