"""What llama.cpp makes of some tokens. These functions run in the child, through `LlamaProcess.call`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from gguf2ir.llama.adapters import apply_adapters
from gguf2ir.llama.rounding import EXACT, Arithmetic, Rounding

if TYPE_CHECKING:
    from gguf2ir.llama.session import Session

_TOKENS_AT_A_TIME = 256


class Substitute(Protocol):
    """Other values for a weight, with its adapters already in them."""

    def overwrite(self, first: int, rows: np.ndarray) -> None:
        """`rows` are those from number `first` on, counted through all matrices of a stack."""


@dataclass(frozen=True)
class Request:
    """With `roundings`, even none, the `arithmetic` holds. Without, llama.cpp runs as it does for its users."""

    task: str
    pooling: str | None
    rows: Sequence[np.ndarray]
    scored: int  # how many of a row's last tokens give logits
    least_context: int
    roundings: Mapping[str, Rounding] | None
    watched: int = 0  # for how many of the last tokens to keep each matrix's input
    substitutes: Mapping[str, Substitute] = field(default_factory=dict)
    arithmetic: Arithmetic = EXACT


@dataclass
class Evaluation:
    outputs: np.ndarray  # logits for each scored token, or else each row's embedding or relevance
    inputs: dict[str, list[np.ndarray]]  # by weight, for each time that it is used
    peaks: dict[str, float]  # the largest magnitude in each node, if run in f32


def evaluate(session: "Session", request: Request) -> Evaluation:
    import llama_cpp as ll

    from gguf2ir.llama.observer import Observer
    from gguf2ir.llama.products import open_products

    params = _parameters(request)
    if request.roundings is None:
        return Evaluation(_outputs(session, request, params), {}, {})
    params.type_k = params.type_v = ll.GGML_TYPE_F32
    params.flash_attn_type = ll.LLAMA_FLASH_ATTN_TYPE_DISABLED
    params.n_threads = params.n_threads_batch = 1  # Idle ones would spin while others do the products.
    with open_products(request.roundings, request.substitutes, request.arithmetic) as products:
        observer = Observer(products, request.watched, request.arithmetic)
        params.cb_eval = observer.callback
        outputs = _outputs(session, request, params, observer.inputs.clear)
    if observer.failure:
        raise observer.failure
    return Evaluation(outputs, observer.inputs, observer.peaks)


def _outputs(
    session: "Session", request: Request, params: Any, before_each_pass: Callable[[], None] = lambda: None
) -> np.ndarray:
    import llama_cpp as ll

    from gguf2ir.llama.compute import decode

    outputs = []
    with session.context(params) as context:
        apply_adapters(session, context)
        for row in request.rows:
            if memory := ll.llama_get_memory(context):
                ll.llama_memory_clear(memory, True)
            # The last piece is the full one, so that it holds all the watched tokens.
            for end in reversed(range(len(row), 0, -params.n_batch)):
                piece = row[max(end - params.n_batch, 0) : end]
                before_each_pass()
                decode(session, context, piece[None], end - len(piece))
                if params.embeddings:
                    outputs.append(_pooled(session, context, request.task)[None])
                elif (wanted := end - len(row) + request.scored) > 0:
                    shape = len(piece), ll.llama_vocab_n_tokens(session.vocab)
                    outputs.append(np.ctypeslib.as_array(ll.llama_get_logits(context), shape)[-wanted:].copy())
    return np.concatenate(outputs)


def _parameters(request: Request) -> Any:
    import llama_cpp as ll

    from gguf2ir.llama.compute import thread_count

    params, length = ll.llama_context_default_params(), max(map(len, request.rows))
    params.n_ctx = max(length, request.least_context)
    params.embeddings = request.task != "text-generation"
    params.n_batch = params.n_ubatch = length if params.embeddings else min(length, _TOKENS_AT_A_TIME)
    if request.task == "rerank":
        params.pooling_type = ll.LLAMA_POOLING_TYPE_RANK
    elif params.embeddings and request.pooling is None:
        params.pooling_type = ll.LLAMA_POOLING_TYPE_MEAN
    params.n_threads = params.n_threads_batch = thread_count()
    return params


def _pooled(session: "Session", context: Any, task: str) -> np.ndarray:
    import llama_cpp as ll

    size = (ll.llama_model_n_cls_out if task == "rerank" else ll.llama_model_n_embd_out)(session.model)
    values = np.ctypeslib.as_array(ll.llama_get_embeddings_seq(context, 0), (size,)).copy()
    if task != "rerank":
        return values
    are_probabilities = size == 2 and values.min() > 0 and abs(values.sum() - 1) < 1e-6
    return np.log(values[:1] / values[1:]) if are_probabilities else values[:1]
