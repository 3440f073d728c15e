"""Text that the model writes itself, for calibration. Runs in the child process."""

import ctypes
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import llama_cpp as ll
import numpy as np

from gguf2ir.llama.adapters import apply_adapters
from gguf2ir.llama.compute import decode, thread_count
from gguf2ir.llama.session import Session

_TOP_K = 200
_SEED = 0
_CACHE_BYTES = 2 << 30
_LEAST_CONTEXT = 256  # llama.cpp gives no sequence a shorter cache


def as_chat(session: Session, messages: Sequence[tuple[str, str]]) -> str:
    """(role, content) pairs in the model's chat format, or as plain paragraphs if llama.cpp knows none for it."""
    if template := ll.llama_model_chat_template(session.model, None):
        encoded = [(role.encode(), content.encode()) for role, content in messages]
        chat = (ll.llama_chat_message * len(messages))(*encoded)
        arguments = (template, chat, len(messages), messages[-1][0] != "assistant")
        if (size := ll.llama_chat_apply_template(*arguments, None, 0)) > 0:
            text = ctypes.create_string_buffer(size + 1)
            ll.llama_chat_apply_template(*arguments, text, len(text))
            return text.raw[:size].decode(errors="replace")
    return "".join(f"{content}\n\n" for _, content in messages)


def sample(session: Session, prompts: Iterator[list[int]], windows: np.ndarray) -> Iterator[int]:
    """Fill `windows`, [windows, length], with prompts and their continuations. Yields how many tokens it has added."""
    count, length = windows.shape
    at_once = max(1, _CACHE_BYTES // _cache_bytes(session, length))
    with _sampler() as sampler:
        for part in np.array_split(windows, -(-count // at_once)):
            with _context(session, *part.shape) as context:
                waiting = [deque(next(prompts)) for _ in part]
                for position in range(length):
                    for row, queue in enumerate(waiting):
                        if not queue:
                            queue.append(ll.llama_sampler_sample(sampler, context, row))
                            if ll.llama_vocab_is_eog(session.vocab, queue[0]):
                                queue.extend(next(prompts))
                        part[row, position] = queue.popleft()
                    decode(session, context, part[:, position : position + 1], position)
                    yield len(part)


def _cache_bytes(session: Session, length: int) -> int:
    """What a sequence takes in the cache. Models of one size differ tenfold in this, so it is measured."""
    sizes = []
    with _context(session, 1, length) as context:
        for position in range(2):
            decode(session, context, np.zeros((1, 1), np.int32), position)
            sizes.append(ll.llama_state_seq_get_size(context, 0))
    return max(1, sizes[0] + (sizes[1] - sizes[0]) * max(length, _LEAST_CONTEXT))


@contextmanager
def _context(session: Session, sequences: int, length: int) -> Iterator[Any]:
    params = ll.llama_context_default_params()
    params.n_ctx, params.n_seq_max = sequences * length, sequences
    params.n_batch = params.n_ubatch = max(sequences, 32)
    params.n_threads = params.n_threads_batch = thread_count()
    with session.context(params) as context:
        apply_adapters(session, context)
        yield context


@contextmanager
def _sampler() -> Iterator[Any]:
    chain = ll.llama_sampler_chain_init(ll.llama_sampler_chain_default_params())
    ll.llama_sampler_chain_add(chain, ll.llama_sampler_init_top_k(_TOP_K))
    ll.llama_sampler_chain_add(chain, ll.llama_sampler_init_dist(_SEED))
    try:
        yield chain
    finally:
        ll.llama_sampler_free(chain)
