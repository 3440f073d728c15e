"""What llama.cpp makes of some tokens. These functions run in the child, through `LlamaProcess.call`."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import count
from typing import TYPE_CHECKING, Any

import numpy as np
from threadpoolctl import threadpool_limits

from gguf2ir import late
from gguf2ir.ggml.types import F32
from gguf2ir.reference.images import Image
from gguf2ir.reference.observer import Observer, Products
from gguf2ir.reference.pairs import document_start
from gguf2ir.reference.rounding import EXACT, Arithmetic, Rounding, Substitute
from gguf2ir.system.gauge import Gauge
from gguf2ir.system.resources import usable_cores

if TYPE_CHECKING:
    from gguf2ir.llama.session import Context, Session
    from gguf2ir.reference.observer import Observer

_TOKENS_AT_A_TIME = 256


@dataclass(frozen=True)
class Request:
    """If `roundings` is None, llama.cpp runs as it does for its users. Otherwise it computes as `arithmetic` says."""

    task: str
    pooling: str | None
    rows: Sequence[np.ndarray]
    scored: int  # how many of a row's last tokens give logits
    least_context: int
    roundings: Mapping[str, Rounding] | None
    watched: int = 0  # for how many of the last tokens to keep each matrix's input
    substitutes: Mapping[str, Substitute] = field(default_factory=dict)
    arithmetic: Arithmetic = EXACT
    image: Image | None = None  # in place of some tokens of the one row


@dataclass
class Evaluation:
    outputs: np.ndarray  # logits for each scored token, or else each row's embedding or relevance
    inputs: dict[str, list[np.ndarray]]  # by weight, for each time that it is used
    peaks: dict[str, float]  # the largest magnitude in each node, if run in f32


def evaluate(session: "Session", request: Request, gauge: Gauge | None = None) -> Evaluation:
    ll = late.llama_cpp
    settings = _settings(request)
    if request.roundings is None:
        with session.context(**settings) as context:
            return Evaluation(_outputs(session, context, request), {}, {})
    settings |= {"type_k": F32, "type_v": F32, "flash_attn_type": ll.LLAMA_FLASH_ATTN_TYPE_DISABLED}
    done, layers = count(), ll.llama_model_n_layer(session.model) * (3 if request.image else len(request.rows))
    # Unpacking takes as long as multiplying, so each thread does both, and BLAS starts none of its own.
    with threadpool_limits(1, "blas"), ThreadPoolExecutor(usable_cores()) as pool:
        products = Products(request.roundings, request.substitutes, request.arithmetic, pool)
        observer = Observer(products, request.watched, lambda: gauge.set(next(done), layers) if gauge else None)
        # One thread, as idle ones would spin while others do the products.
        with session.context(observer, threads=1, **settings) as context:
            return Evaluation(_outputs(session, context, request, observer), observer.inputs, observer.peaks)


def _outputs(
    session: "Session", context: "Context", request: Request, observer: "Observer | None" = None
) -> np.ndarray:
    outputs, batch_size = [], _batch_size(request)
    for row in request.rows:
        context.clear(zero=True)
        if observer and request.task == "rerank":
            observer.document_start = document_start(session, row)
        done, shift = _decode_up_to_image_end(context, row, request.image) if request.image else (0, 0)
        # The last piece is the full one, so that it holds all the watched tokens.
        for end in reversed(range(len(row), done, -batch_size)):
            piece = row[max(end - batch_size, done) : end]
            if observer:
                observer.inputs.clear()
            context.decode(piece[None], end - len(piece) + shift)
            if request.task != "text-generation":
                outputs.append(_pooled(session, context, request.task)[None])
            elif (wanted := end - len(row) + request.scored) > 0:
                outputs.append(context.logits(len(piece))[-wanted:].copy())
    return np.concatenate(outputs)


def _decode_up_to_image_end(context: "Context", row: np.ndarray, image: Image) -> tuple[int, int]:
    """Returns the number of tokens, and how far the positions of later ones lie from their places in the row."""
    ll = late.llama_cpp
    context.decode(row[None, : image.start])
    ll.llama_set_causal_attn(context.handle, not image.two_way)
    context.decode_embeddings(image.embeddings, image.positions_of(len(row))[:, image.start : image.end])
    ll.llama_set_causal_attn(context.handle, True)
    return image.end, image.span - len(image.embeddings)


def _batch_size(request: Request) -> int:
    length = max(map(len, request.rows))
    return min(length, _TOKENS_AT_A_TIME) if request.task == "text-generation" and not request.image else length


def _settings(request: Request) -> dict[str, Any]:
    ll = late.llama_cpp
    settings = dict.fromkeys(("n_batch", "n_ubatch"), _batch_size(request))
    settings["n_ctx"] = max(*map(len, request.rows), request.least_context)
    settings["embeddings"] = request.task != "text-generation"
    if request.task == "rerank":
        settings["pooling_type"] = ll.LLAMA_POOLING_TYPE_RANK
    return settings


def _pooled(session: "Session", context: "Context", task: str) -> np.ndarray:
    ll = late.llama_cpp
    size = (ll.llama_model_n_cls_out if task == "rerank" else ll.llama_model_n_embd_out)(session.model)
    values = np.ctypeslib.as_array(ll.llama_get_embeddings_seq(context.handle, 0), (size,)).copy()
    if task != "rerank":
        return values
    are_probabilities = size == 2 and values.min() > 0 and abs(values.sum() - 1) < 1e-6
    return np.log(values[:1] / values[1:]) if are_probabilities else values[:1]
