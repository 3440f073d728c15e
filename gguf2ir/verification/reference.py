"""llama.cpp on the source: the expected outputs, and how far from them a correct export may lie.

No fixed tolerance suits all models. It comes from control runs: llama.cpp again, with its weights rounded as coarsely
as the export's, or its activations as coarsely as a device's.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from gguf2ir.calibrate.peaks import scaled_peaks
from gguf2ir.errors import VerificationError
from gguf2ir.folder.config import model_sizes
from gguf2ir.llama.process import LlamaProcess
from gguf2ir.progress import Reporter
from gguf2ir.reference.evaluation import Evaluation, Request, evaluate
from gguf2ir.reference.rounding import EXACT, Arithmetic, Rounding, Substitute
from gguf2ir.results import BrokenRule
from gguf2ir.runtime.export import Export
from gguf2ir.source import GgufModel
from gguf2ir.system.gauge import new_gauge
from gguf2ir.trace.model import LONG_FACTORS, ORIGINAL_CONTEXT
from gguf2ir.verification.metrics import FORBIDDEN, Comparison, compare, mean_error, step_error
from gguf2ir.verification.passages import SINGLE_STEPS, Passage
from gguf2ir.verification.report import percent
from gguf2ir.verification.rules import overflows
from gguf2ir.verification.stored import mismatched_tensors, stored_tensors

LEAST_TOLERANCE = 1e-5  # f32 arithmetic in another order comes to about 1e-11.
# The fewer numbers an error is averaged over, the more it varies between two roundings that are equally good.
_TIMES_THE_CONTROL = {"text-generation": 3, "embedding": 4, "rerank": 30}
_MORE_FOR_DEVICES = 3  # Their kernels also round weights and partial sums, which the control does not.
_DEVIATIONS, _LEAST_SHORTFALL = 4, 0.05
# A few times what an exact tensor loses to f16 scales, and far below any int8 layout.
EXACT_TENSOR = Rounding(bits=11, group=32)

Inputs = dict[str, list[np.ndarray]]


@dataclass(frozen=True)
class Verdict:
    """On one passage. The error and the tolerance are squared."""

    passage: Passage
    error: float
    tolerance: float
    has_same_weights: bool
    is_of_steps: bool = False

    @property
    def excess(self) -> float:
        return self.error / self.tolerance

    @property
    def problem(self) -> str | None:
        place = self.passage.place + " for single tokens" * self.is_of_steps
        text = (
            f"{'with the same weights, ' * self.has_same_weights}its outputs{place} differ from llama.cpp's "
            f"by {percent(self.error**0.5)}, above the tolerance of {percent(self.tolerance**0.5)}"
        )
        return text if self.excess > 1 else None


class Reference:
    """`weights` replace the source's tensors of the same names. A `reporter` hears how far each run has got."""

    def __init__(
        self,
        model: GgufModel,
        llama: LlamaProcess,
        export: Export,
        weights: Mapping[str, Substitute] | None = None,
        reporter: Reporter | None = None,
    ) -> None:
        self._reporter = reporter or Reporter()
        self.export, self._model, self._llama, self._weights = export, model, llama, weights or {}
        # llama.cpp chooses LongRoPE's factors by the size of its cache, and the export by its context length.
        original = model.integer(f"{model.architecture}.{ORIGINAL_CONTEXT}") or export.context_length
        self.least_context = original + 1 if LONG_FACTORS in model.tensors and export.context_length > original else 0
        sizes = model_sizes(model)
        cached = math.prod(sizes.get(name, 0) for name in ("num_hidden_layers", "num_key_value_heads", "head_dim"))
        self.cache_bytes = 2 * 4 * cached * self.least_context
        self._roundings = dict.fromkeys(model.tensors, EXACT_TENSOR) | ({} if weights else export.roundings)
        self._peaks: dict[str, float] = {}  # the largest activation at each place, over all passages so far
        self._expected: dict[Passage, np.ndarray] = {}
        self._controls: dict[tuple[Passage, Arithmetic | None], np.ndarray] = {}

    @cached_property
    def same_weights(self) -> "Reference | None":
        """llama.cpp with the export's rounded weights. Against it, the loss from rounding cannot hide a fault."""
        tensors = not self._weights and self.export.roundings and stored_tensors(self._model, self.export)
        return Reference(self._model, self._llama, self.export, tensors, self._reporter) if tensors else None

    def mismatched_tensors(self) -> list[str]:
        """Those whose rows the export does not hold. Outputs may not show it: an expert can go unused."""
        return [] if self.export.has_adapters else mismatched_tensors(self._model, self.export)

    def overflows(self, device: str) -> list[BrokenRule]:
        """By the activations of all passages so far."""
        return overflows(scaled_peaks(self._peaks, self.export.activation_divisors), device)

    def expected(self, passage: Passage) -> np.ndarray:
        """The outputs of llama.cpp's graph in f32 arithmetic."""
        if passage not in self._expected:
            found = self._evaluate(passage, {})
            if not (found.outputs < np.inf).all():  # Minus infinity is how a model forbids a token.
                raise VerificationError(
                    "llama.cpp's own outputs for this model are not finite; the file is damaged, so download it again."
                )
            self._expected[passage] = found.outputs
            self._peaks |= {place: max(peak, self._peaks.get(place, 0)) for place, peak in found.peaks.items()}
        return self._expected[passage]

    def compare(self, passage: Passage, outputs: np.ndarray) -> Comparison:
        return compare(self.export.task, passage, self.expected(passage), outputs)

    def by_default(self, passage: Passage) -> Comparison:
        """llama.cpp as its users run it, which rounds activations and its cache."""
        return self.compare(passage, self._evaluate(passage, None).outputs)

    def inputs(self, passage: Passage, tokens: int) -> tuple[Inputs, Inputs]:
        """What each matrix multiplies at the last tokens, with exact weights and with rounded ones."""
        return self._evaluate(passage, {}, tokens).inputs, self._evaluate(passage, self._roundings, tokens).inputs

    def judge(self, comparisons: Sequence[Comparison], arithmetic: Arithmetic = EXACT) -> Verdict:
        """The verdict on the passage that decides. The comparisons must be finite.

        A tie between experts early in a passage moves all that follows, whereas a fault shows in every passage. So with
        experts the best passage of each kind decides, as it always does for the few single steps.
        """
        whole, steps, is_same, has_experts = [], [], bool(self._weights), self.export.has_experts
        for comparison in comparisons:
            passage, errors = comparison.passage, comparison.errors
            tolerance = self.tolerance(passage, arithmetic, last=len(errors))
            whole.append(Verdict(passage, mean_error(errors, has_experts), tolerance, is_same))
            if self.export.generates:
                tolerance = max(tolerance, self.tolerance(passage, arithmetic, last=SINGLE_STEPS))
                steps.append(Verdict(passage, step_error(errors), tolerance, is_same, is_of_steps=True))
        verdict = max(_best_of_each_kind(whole) if has_experts else whole, key=lambda each: each.excess)
        return next((each for each in (verdict, *_best_of_each_kind(steps)) if each.problem), verdict)

    def would_write(self, passage: Passage, written: np.ndarray, tolerance: float) -> bool:
        """Whether each token of a greedy continuation is llama.cpp's first choice, or within the tolerance of it."""
        logits = self.expected(passage)
        shortfalls = logits.max(1) - logits[np.arange(len(written)), written]
        spreads = logits.std(1, where=logits > FORBIDDEN)
        misses = shortfalls > spreads * max(_DEVIATIONS * tolerance**0.5, _LEAST_SHORTFALL)
        return bool(misses.mean() <= (0.25 if self.export.has_experts else 0))

    def tolerance(self, passage: Passage, arithmetic: Arithmetic = EXACT, last: int = 0) -> float:
        """For the `last` of the passage's outputs, or for all."""
        tolerance = self.tolerance_from(self._control(passage)[-last:])
        if arithmetic == EXACT:
            return tolerance
        if len(passage.rows) * max(map(len, passage.rows)) < arithmetic.least_tokens:
            arithmetic = replace(arithmetic, inputs=None)
        noise = mean_error((self.same_weights or self)._control(passage, arithmetic)[-last:], self.export.has_experts)
        return tolerance + _TIMES_THE_CONTROL[self.export.task] * _MORE_FOR_DEVICES * noise

    def tolerance_from(self, control_errors: np.ndarray) -> float:
        error = mean_error(control_errors, self.export.has_experts)
        return max(_TIMES_THE_CONTROL[self.export.task] * error, LEAST_TOLERANCE)

    def _control(self, passage: Passage, arithmetic: Arithmetic | None = None) -> np.ndarray:
        """The errors that rounded weights cause, or else those that this arithmetic does."""
        if (key := (passage, arithmetic)) not in self._controls:
            found = self._evaluate(passage, {} if arithmetic else self._roundings, arithmetic=arithmetic or EXACT)
            self._controls[key] = self.compare(passage, found.outputs).errors
        return self._controls[key]

    def _evaluate(
        self,
        passage: Passage,
        roundings: Mapping[str, Rounding] | None,
        watched: int = 0,
        arithmetic: Arithmetic = EXACT,
    ) -> Evaluation:
        inputs = self.export.task, self.export.pooling, passage.rows, passage.scored, self.least_context
        request = Request(*inputs, roundings, watched, self._weights, arithmetic, passage.image)
        stage = "Running llama.cpp" + " with the export's weights" * bool(self._weights) + ", rounded" * bool(roundings)
        with new_gauge() as gauge:
            return self._llama.call_while(partial(gauge.report, self._reporter, stage), evaluate, request, gauge)


def _best_of_each_kind(verdicts: Sequence[Verdict]) -> list[Verdict]:
    places = dict.fromkeys(each.passage.place for each in verdicts)
    kinds = ([each for each in verdicts if each.passage.place == place] for place in places)
    return [min(kind, key=lambda each: each.excess) for kind in kinds]
