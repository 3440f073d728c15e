"""What lifting needs to know of a model, and the batches that it is traced on."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from gguf2ir.errors import SourceError, UnsupportedModelError
from gguf2ir.llama.process import LlamaProcess
from gguf2ir.results import Task
from gguf2ir.source import GgufModel
from gguf2ir.trace.recorder import record
from gguf2ir.trace.tasks import detect_task, pair_separators, require_complete
from gguf2ir.trace.traces import Batch, Probe, Trace

# Past any real context, yet exact as a float32, in which llama.cpp computes with positions.
FAR_POSITION = 4_194_309
LONGEST_PROBE = 13
LONG_FACTORS, SHORT_FACTORS = "rope_factors_long.weight", "rope_factors_short.weight"
ORIGINAL_CONTEXT = "rope.scaling.original_context_length"
SPARSE_KEYS = "attention.indexer.top_k"
_SPARSE_BLOCK = "attention.indexer.block_size"
_BLOCK_PERIODS = "attention.compress_ratios"
_NEVER_NEGATIVE = r"epsilon$|^rope\.(freq_base|scaling\.factor)"


@dataclass(frozen=True)
class TracedModel:
    """`settings` is its metadata, without the architecture's prefix."""

    task: Task
    context_length: int
    window: int
    vocabulary_size: int
    settings: Mapping[str, Any]
    weight_shapes: Mapping[str, tuple[int, ...]]
    read_weight: Callable[[str], np.ndarray]
    record: Callable[[Sequence[Probe]], list[Trace]]
    batch: Batch = "text"  # what it is traced on
    has_long_factors: bool = False  # LongRoPE's, and they differ from the short ones
    pair_separators: tuple[int, ...] = ()  # After the first of these, a reranker's tokens have the second type.

    @classmethod
    def of(
        cls,
        model: GgufModel,
        llama: LlamaProcess,
        read_weight: Callable[[str], np.ndarray],
        context_length: int | None,
        batch: Batch = "text",
    ) -> Self:
        """Without a `context_length`, a model with LongRoPE keeps to its short factors."""
        task: Task = "text-generation" if batch in ("eagle3", "mtp") else detect_task(model, llama)
        require_complete(model, task)
        prefix = f"{model.architecture}."
        settings = {key.removeprefix(prefix): model.metadata[key] for key in model.metadata if key.startswith(prefix)}
        _require_sound_numbers(model, settings)
        trained = settings["context_length"]
        has_long_factors = {LONG_FACTORS, SHORT_FACTORS} <= model.tensors.keys() and not np.array_equal(
            read_weight(LONG_FACTORS), read_weight(SHORT_FACTORS)
        )
        natural = settings.get(ORIGINAL_CONTEXT, trained) if has_long_factors else trained
        if (limit := _untraced_sparse_limit(settings)) and batch != "mtp":
            natural = min(natural, limit)
            if (context_length or 0) > limit:
                raise UnsupportedModelError(
                    f"Beyond {limit} tokens this model attends only to chosen blocks of keys, "
                    f"which gguf2ir cannot translate yet; pass --context-length {limit}."
                )
        return cls(
            task=task,
            context_length=context_length or natural,
            window=llama.facts.window or _window_beside_blocks(settings),
            vocabulary_size=llama.facts.vocabulary_size,
            settings=settings,
            weight_shapes={name: tensor.shape for name, tensor in model.tensors.items()},
            read_weight=read_weight,
            record=lambda probes: llama.call(record, probes, frozenset(model.tensors), task),
            batch=batch,
            has_long_factors=has_long_factors,
            pair_separators=pair_separators(model, llama, task),
        )

    def probe(self, count: int, start: int = 0) -> Probe:
        """A batch whose ids look nothing like its positions, after a near and a far token if it starts late."""
        tokens = tuple((37 * place * place + 11 * count + 5) % self.vocabulary_size for place in range(count))
        return Probe(tokens, start, tuple(sorted({0, start - 1})) if start else (), self.batch)

    def probe_after_whole_past(self, count: int, start: int) -> Probe:
        return replace(self.probe(count, start), cached=tuple(range(start)))

    @property
    def block_periods(self) -> list[int]:
        """How many tokens share one row of a compressed cache, for each kind of those that the model has."""
        return sorted(set(np.ravel(self.settings.get(_BLOCK_PERIODS, 0)).tolist()) - {0})

    @property
    def untraced_sparse_limit(self) -> int:
        return _untraced_sparse_limit(self.settings)

    def trace_near(self) -> list[Trace]:
        """Two lengths, to learn sizes from."""
        return self.record([self.probe(7), self.probe(11)])

    def trace_far(self) -> list[Trace]:
        """Two more, across the window's edge and far out, to confirm the sizes and to tell masks apart."""
        edge = max(1, self.window - LONGEST_PROBE // 2) if self.window else 100
        if self.block_periods and self.batch == "text":  # Such a cache is addressed by position, and allows no gaps.
            far = 2 * max(edge, *self.block_periods) + LONGEST_PROBE
            return self.record([self.probe_after_whole_past(LONGEST_PROBE, edge), self.probe_after_whole_past(5, far)])
        return self.record([self.probe(LONGEST_PROBE, edge), self.probe(5, FAR_POSITION)])

    def notices(self, asked_length: int | None) -> list[str]:
        """Where the context length is not the one that the model was trained on."""
        trained = self.settings["context_length"]
        if self.context_length > trained:
            return [f"The model was trained on {trained} tokens; beyond them its answers may degrade."]
        if asked_length is None and self.untraced_sparse_limit == self.context_length < trained:
            return [
                f"This export takes up to {self.context_length} tokens. Beyond them the model attends only to "
                "chosen blocks of keys, which gguf2ir cannot translate yet."
            ]
        if asked_length is None and self.context_length < trained:
            return [
                f"This export is built for {self.context_length} tokens, where the model is at its best. "
                f"For up to {trained}, pass --context-length."
            ]
        return []


def _window_beside_blocks(settings: Mapping[str, Any]) -> int:
    """llama.cpp reports no window for a model with a compressed cache."""
    return int(settings.get("attention.sliding_window", 0)) if np.any(settings.get(_BLOCK_PERIODS, 0)) else 0


def _untraced_sparse_limit(settings: Mapping[str, Any]) -> int:
    """With the recorder's cache, llama.cpp builds full attention for such a model. That is exact for so many tokens."""
    return int(settings.get(SPARSE_KEYS, 0) * settings.get(_SPARSE_BLOCK, 0))


def _require_sound_numbers(model: GgufModel, settings: Mapping[str, Any]) -> None:
    """llama.cpp takes any number for these, and then computes NaN."""
    for key, value in settings.items():
        if isinstance(value, float) and (math.isnan(value) or (value < 0 and re.search(_NEVER_NEGATIVE, key))):
            raise SourceError(
                f"In {model.origin}, {model.architecture}.{key} is {value:g}, which no model can have; "
                "download or convert it again."
            )
