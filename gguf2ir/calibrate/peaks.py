"""How large a model's activations get, and what an export for a device that computes in f16 does about it."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from gguf2ir import late
from gguf2ir.errors import UnsupportedModelError
from gguf2ir.graph.nodes import Graph
from gguf2ir.graph.passes.f16_range import F16_MAX, keep_within_f16
from gguf2ir.llama.process import LlamaProcess
from gguf2ir.llama.vocabulary import tokenize
from gguf2ir.reference import evaluation

if TYPE_CHECKING:
    from gguf2ir.llama.session import Session

# The largest activations come at the first token and at delimiters, so a short text with many of those will do.
_TEXT = 'The tide turned at 6:45, and the boats left.\n\n"Why?" she asked. 谁知道呢。\nif (x < 10) { return y[0]; }\n'
_MOST_TOKENS = 48


def fit_activations(graph: Graph, llama: LlamaProcess, pooling: str | None, device: str) -> dict[str, float]:
    """Scales the graph where it needs that, and returns the divisors by place. It reads every weight once."""
    peaks = llama.call(_measure, graph.task, pooling)
    divisors = keep_within_f16(graph, named_peaks(peaks))
    require_within_f16(peaks, divisors, device)
    return divisors


def require_within_f16(peaks: Mapping[str, float], divisors: Mapping[str, float], device: str) -> None:
    remaining = scaled_peaks(peaks, divisors)
    place = max(remaining, key=remaining.__getitem__, default=None)
    if place is not None and remaining[place] > F16_MAX:
        raise UnsupportedModelError(
            f"Activations reach {peaks[place]:,.0f} in {place}, where they cannot be scaled into the range of f16, "
            f"in which the {device} computes",
            "export with --device CPU",
        )


def scaled_peaks(peaks: Mapping[str, float], divisors: Mapping[str, float]) -> dict[str, float]:
    """The export's peaks, from llama.cpp's."""
    if not divisors:
        return dict(peaks)
    return {place: peak / divisors.get(place, 1) for place, peak in named_peaks(peaks).items()}


def named_peaks(peaks: Mapping[str, float]) -> dict[str, float]:
    """ggml numbers the other sums anew in each graph. The products and named sums around speak for them."""
    return {place: peak for place, peak in peaks.items() if not place.startswith("node_")}


def _measure(session: "Session", task: str, pooling: str | None) -> dict[str, float]:
    """This runs in the child process."""
    ll = late.llama_cpp
    if ll.llama_vocab_type(session.vocab) == ll.LLAMA_VOCAB_TYPE_NONE:
        tokens = np.arange(_MOST_TOKENS) % ll.llama_vocab_n_tokens(session.vocab)
    else:
        tokens = np.array(tokenize(session, [_TEXT], add_special=True)[0])
    row = tokens[: min(_MOST_TOKENS, ll.llama_model_n_ctx_train(session.model) or _MOST_TOKENS)]
    request = evaluation.Request(task, pooling, [row], scored=1, least_context=0, roundings={})
    return evaluation.evaluate(session, request).peaks
