"""What llama.cpp gives a draft head, and what it makes of that. These functions run in the child."""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np

from gguf2ir import late
from gguf2ir.ggml.types import F32
from gguf2ir.reference.observer import Observer, Products
from gguf2ir.reference.rounding import EXACT, Rounding, Substitute

if TYPE_CHECKING:
    from gguf2ir.llama.session import Context, Session

Weights = tuple[Mapping[str, Rounding], Mapping[str, Substitute]]  # as `Products` takes them


def layer_inputs(
    session: "Session", weights: Weights, tokens: np.ndarray, layers: Sequence[int], least_context: int
) -> np.ndarray:
    """[tokens, layers * width]."""
    ll = late.llama_cpp
    shape = len(tokens), ll.llama_model_n_embd(session.model)
    with _in_f32(session, weights, len(tokens), least_context) as context:
        for layer in layers:
            ll.llama_set_embeddings_layer_inp(context.handle, layer, True)
        context.decode(tokens[None])
        addresses = (ll.llama_get_embeddings_layer_inp(context.handle, layer) for layer in layers)
        return np.concatenate([np.ctypeslib.as_array(address, shape) for address in addresses], 1)


def head_logits(session: "Session", weights: Weights, tokens: np.ndarray, states: np.ndarray) -> np.ndarray:
    """[tokens, the model's vocabulary], with minus infinity for the tokens that the head never proposes."""
    ll = late.llama_cpp
    with _in_f32(session, weights, len(tokens)) as context:
        ll.llama_set_embeddings_nextn(context.handle, True, True)
        context.process_rows(states)
        joined = _next_states(session, context, len(tokens))
        context.process_rows(joined, tokens.tolist())
        return context.logits(len(tokens)).copy()


def last_states(session: "Session", weights: Weights, tokens: np.ndarray, least_context: int) -> np.ndarray:
    """[tokens, width]: those that the model gives an MTP head."""
    ll = late.llama_cpp
    with _in_f32(session, weights, len(tokens), least_context) as context:
        ll.llama_set_embeddings_nextn(context.handle, True, False)
        context.decode(tokens[None])
        return _next_states(session, context, len(tokens))


def mtp_states(session: "Session", weights: Weights, tokens: np.ndarray, states: np.ndarray) -> np.ndarray:
    """[tokens, width]: what an MTP head multiplies with the output matrix, for its logits."""
    ll = late.llama_cpp
    with _in_f32(session, weights, len(tokens), ctx_type=ll.LLAMA_CONTEXT_TYPE_MTP) as context:
        ll.llama_set_embeddings_nextn(context.handle, True, True)
        context.process_rows(states, tokens.tolist())
        return _next_states(session, context, len(tokens))


def _next_states(session: "Session", context: "Context", count: int) -> np.ndarray:
    ll = late.llama_cpp
    shape = count, ll.llama_model_n_embd(session.model)
    return np.ctypeslib.as_array(ll.llama_get_embeddings_nextn(context.handle), shape).copy()


@contextmanager
def _in_f32(
    session: "Session", weights: Weights, count: int, least_context: int = 0, **settings: Any
) -> Iterator["Context"]:
    ll = late.llama_cpp
    settings |= {"n_batch": count, "n_ubatch": count, "n_ctx": max(count, least_context)}
    settings |= {"type_k": F32, "type_v": F32, "flash_attn_type": ll.LLAMA_FLASH_ATTN_TYPE_DISABLED}
    with (
        ThreadPoolExecutor(1) as pool,
        session.context(Observer(Products(*weights, EXACT, pool), 0), threads=1, **settings) as context,
    ):
        yield context
