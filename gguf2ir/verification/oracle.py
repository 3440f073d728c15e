"""llama.cpp on the source, as the truth and as the measure of how far from it a right export may lie."""

import copy
import math
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property

import numpy as np

from gguf2ir.errors import VerificationError
from gguf2ir.folder.config import model_sizes
from gguf2ir.llama.process import LlamaProcess
from gguf2ir.reference import evaluation
from gguf2ir.reference.evaluation import Evaluation
from gguf2ir.reference.rounding import EXACT, Arithmetic, Rounding, Substitute
from gguf2ir.source import GgufModel
from gguf2ir.trace.model import LONG_FACTORS, ORIGINAL_CONTEXT
from gguf2ir.verification.export import Export
from gguf2ir.verification.measures import Comparison, compare
from gguf2ir.verification.passages import Passage
from gguf2ir.verification.stored import stored_tensors, strange_tensors

# A few times what an exact tensor loses to f16 scales, and far below any int8 layout.
_EXACT_TENSOR = Rounding(bits=11, group=32)

Inputs = dict[str, list[np.ndarray]]


class Oracle:
    def __init__(self, model: GgufModel, llama: LlamaProcess, export: Export) -> None:
        self.export, self._model, self._llama = export, model, llama
        self.window, self.vocabulary_size = llama.facts.window, llama.facts.vocabulary_size
        self.parameters = sum(math.prod(tensor.shape) for tensor in model.tensors.values())
        sizes = model_sizes(model)
        self.has_experts = "num_experts" in sizes
        # llama.cpp chooses LongRoPE's factors by the size of its cache, and the export by its context length.
        original = model.integer(f"{model.architecture}.{ORIGINAL_CONTEXT}") or export.context_length
        self._least_context = original + 1 if LONG_FACTORS in model.tensors and export.context_length > original else 0
        cached = math.prod(sizes.get(name, 0) for name in ("num_hidden_layers", "num_key_value_heads", "head_dim"))
        self.cache_bytes = 2 * 4 * cached * self._least_context
        self._start(export.roundings, {})

    @cached_property
    def twin(self) -> "Oracle | None":
        """llama.cpp with the export's rounded weights. Against it, a fault cannot hide in what rounding has lost."""
        if self.is_twin or not self.export.roundings or not (tensors := stored_tensors(self._model, self.export)):
            return None
        twin = copy.copy(self)
        twin._start({}, tensors)
        return twin

    def strange_tensors(self) -> list[str]:
        """Those whose rows the export does not hold. Outputs may not show it: an expert can go unused."""
        return [] if self.export.has_adapters else strange_tensors(self._model, self.export)

    @property
    def is_twin(self) -> bool:
        return bool(self._substitutes)

    @property
    def lacks_twin(self) -> bool:
        """Whether there is rounding for a fault to hide in, and no twin to show it."""
        return bool(self.export.roundings) and not self.twin

    def _start(self, roundings: Mapping[str, Rounding], substitutes: Mapping[str, Substitute]) -> None:
        self.peaks: dict[str, float] = {}  # the largest activation at each place, over all passages so far
        self._roundings = dict.fromkeys(self._model.tensors, _EXACT_TENSOR) | dict(roundings)
        self._substitutes = substitutes
        self._truths: dict[Passage, Evaluation] = {}
        self._controls: dict[Passage, Comparison] = {}
        self._noises: dict[tuple[Passage, Arithmetic], Comparison] = {}

    def truth(self, passage: Passage) -> Evaluation:
        """llama.cpp's graph in f32 arithmetic."""
        if passage not in self._truths:
            truth = self._evaluate(passage, {})
            if not (truth.outputs < np.inf).all():  # Minus infinity is how a model forbids a token.
                raise VerificationError(
                    "llama.cpp's own outputs for this model are not finite; the file is damaged, so download it again."
                )
            self._truths[passage] = truth
            self.peaks |= {place: max(peak, self.peaks.get(place, 0)) for place, peak in truth.peaks.items()}
        return self._truths[passage]

    def compare(self, passage: Passage, outputs: np.ndarray) -> Comparison:
        return compare(self.export.task, passage, self.truth(passage).outputs, outputs)

    def control(self, passage: Passage) -> Comparison:
        """How far this model strays on these tokens when its weights are rounded as coarsely as the export's."""
        if passage not in self._controls:
            self._controls[passage] = self.compare(passage, self._evaluate(passage, self._roundings).outputs)
        return self._controls[passage]

    def noise(self, passage: Passage, arithmetic: Arithmetic) -> Comparison:
        """How far the export's weights stray on these tokens when activations are rounded as on a device."""
        if twin := self.twin:
            return twin.noise(passage, arithmetic)
        if len(passage.rows) * max(map(len, passage.rows)) < arithmetic.least_tokens:
            arithmetic = replace(arithmetic, inputs=None)
        if (key := (passage, arithmetic)) not in self._noises:
            self._noises[key] = self.compare(passage, self._evaluate(passage, {}, arithmetic=arithmetic).outputs)
        return self._noises[key]

    def unaltered(self, passage: Passage) -> Comparison:
        """llama.cpp as its users run it, which rounds activations and its cache."""
        return self.compare(passage, self._evaluate(passage, None).outputs)

    def inputs(self, passage: Passage, tokens: int) -> tuple[Inputs, Inputs]:
        """What each matrix multiplies at the last tokens, in the truth and in the control."""
        return self._evaluate(passage, {}, tokens).inputs, self._evaluate(passage, self._roundings, tokens).inputs

    def _evaluate(
        self,
        passage: Passage,
        roundings: Mapping[str, Rounding] | None,
        watched: int = 0,
        arithmetic: Arithmetic = EXACT,
    ) -> Evaluation:
        task, pooling, context = self.export.task, self.export.pooling, self._least_context
        request = evaluation.Request(
            task, pooling, passage.rows, passage.scored, context, roundings, watched, self._substitutes, arithmetic
        )
        return self._llama.call(evaluation.evaluate, request)
