"""One run of the export, on one setup, judged against llama.cpp."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gguf2ir.progress import Reporter
from gguf2ir.reference.rounding import EXACT, Arithmetic
from gguf2ir.system import worker
from gguf2ir.verification import pipelines, runners, wording
from gguf2ir.verification.arithmetic import arithmetic_of
from gguf2ir.verification.limits import Verdict, is_plausible, judge, limit_for
from gguf2ir.verification.measures import Comparison, compare, figures
from gguf2ir.verification.oracle import Oracle
from gguf2ir.verification.passages import Passage, Passages
from gguf2ir.verification.setups import Setup

_PROMPT_TOKENS, _NEW_TOKENS = 32, 16


@dataclass
class Trial:
    setup: Setup
    arithmetic: Arithmetic = EXACT
    problem: str | None = None
    comparisons: list[Comparison] = field(default_factory=list)
    verdict: Verdict | None = None
    twin_verdict: Verdict | None = None  # against llama.cpp with the export's own weights
    figures: dict[str, Any] = field(default_factory=dict)
    against_cpu: dict[str, Any] | None = None
    continuation: dict[str, Any] | None = None

    @property
    def worst_passage(self) -> Passage:
        if verdict := self.twin_verdict or self.verdict:
            return verdict.comparison.passage
        return next(each.passage for each in self.comparisons if not each.is_finite)

    def to_dict(self) -> dict[str, Any]:
        setup = self.setup
        return {
            "label": str(setup),
            "backend": setup.backend,
            "device": setup.device,
            "precision": "f32" if setup.is_precise else "default",
            "passed": self.problem is None,
            **_error_and_limit(self.verdict),
            **self.figures,
            "same_weights": self.twin_verdict and _error_and_limit(self.twin_verdict),
            "against_cpu": self.against_cpu,
            "continuation": self.continuation,
        }


def _error_and_limit(verdict: Verdict | None) -> dict[str, Any]:
    return {"error": verdict and verdict.error**0.5, "limit": verdict and verdict.limit**0.5}


class Trials:
    """The first that is run is the CPU in f32, with which those at a device's own precision are compared too."""

    def __init__(self, oracle: Oracle, passages: Sequence[Passage], cutter: Passages, reporter: Reporter) -> None:
        self.first: Trial | None = None
        self._oracle, self._passages, self._cutter, self._reporter = oracle, passages, cutter, reporter
        self._first_outputs: list[np.ndarray] = []
        self._continued: dict[tuple[int, ...], Passage] = {}  # Most backends write the same tokens.

    def run(self, setup: Setup) -> Trial:
        self._reporter.progress(f"Running {setup}")
        trial = Trial(setup)
        self.first = self.first or trial
        try:
            if not setup.is_precise or setup.backend == "npu":
                trial.arithmetic = worker.run(arithmetic_of, self._oracle.export, setup)
            if setup.shows_outputs:
                self._compare_outputs(trial)
            if self._oracle.export.generates and trial.problem != wording.NOT_FINITE:
                self._compare_continuation(trial)
        except worker.RunError as error:
            trial.problem = wording.cannot_run(error)
        return trial

    def _compare_outputs(self, trial: Trial) -> None:
        oracle, setup, task = self._oracle, trial.setup, self._oracle.export.task
        function = pipelines.encoded if setup.backend == "pipeline" else runners.outputs
        outputs = worker.run(function, oracle.export, setup, self._passages)
        trial.comparisons = list(map(oracle.compare, self._passages, outputs))
        if not all(comparison.is_finite for comparison in trial.comparisons):
            trial.problem = wording.NOT_FINITE
            return
        trial.figures, trial.verdict = (
            figures(task, trial.comparisons),
            judge(trial.comparisons, oracle, trial.arithmetic),
        )
        if trial.verdict.excess > 1:
            trial.problem = wording.describe_mismatch(trial.verdict, with_same_weights=False)
        elif twin := oracle.twin:
            trial.twin_verdict = judge(list(map(twin.compare, self._passages, outputs)), twin, trial.arithmetic)
            if trial.twin_verdict.excess > 1:
                trial.problem = wording.describe_mismatch(trial.twin_verdict, with_same_weights=True)
        if trial is self.first:
            self._first_outputs = outputs
        elif self._first_outputs and not setup.is_precise:
            each = zip(self._passages, self._first_outputs, outputs, strict=True)
            trial.against_cpu = figures(task, [compare(task, *arguments) for arguments in each])

    def _compare_continuation(self, trial: Trial) -> None:
        """llama.cpp reads what the pipeline wrote, so that one near tie does not spoil all tokens after it."""
        export, origin = self._oracle.export, self._passages[0]
        prompt = origin.rows[0][: min(_PROMPT_TOKENS, export.context_length // 2)]
        if not trial.setup.shows_outputs:  # Nothing else tries this backend past the window.
            origin = max(self._passages, key=lambda passage: passage.size)
            prompt = origin.rows[0][: max(export.context_length - _NEW_TOKENS, len(prompt))]
        count = min(_NEW_TOKENS, export.context_length - len(prompt))
        written = worker.run(pipelines.continuation, export, trial.setup, prompt, count)
        passage = Passage((np.append(prompt, written[:-1]),), len(written))
        passage = self._continued.setdefault(tuple(passage.rows[0]), passage)
        logits = self._oracle.truth(passage).outputs
        prompt_text, text = self._cutter.spell([prompt, written])
        same = int((logits.argmax(1) == written).sum())
        trial.continuation = {"prompt": prompt_text, "text": text, "tokens": len(written), "same_tokens": same}
        closest = self._oracle.twin or self._oracle  # What int4 loses would excuse nearly any token.
        limit = limit_for(origin, closest, trial.arithmetic)
        if not is_plausible(written, closest.truth(passage).outputs, limit, closest.has_experts):
            trial.problem = trial.problem or f"LLMPipeline writes {text!r}, which llama.cpp would not"
