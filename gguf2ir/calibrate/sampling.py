"""Text that the model writes itself, for calibration. Runs in the child process."""

import ctypes
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import llama_cpp as ll
import numpy as np

from gguf2ir.llama.session import Context, Session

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
                            queue.append(ll.llama_sampler_sample(sampler, context.handle, row))
                            if ll.llama_vocab_is_eog(session.vocab, queue[0]):
                                queue.extend(next(prompts))
                        part[row, position] = queue.popleft()
                    context.decode(part[:, position : position + 1], position)
                    yield len(part)


def _cache_bytes(session: Session, length: int) -> int:
    """What a sequence takes in the cache. Models of one size differ tenfold in this, so it is measured."""
    sizes = []
    with _context(session, 1, length) as context:
        for position in range(2):
            context.decode(np.zeros((1, 1), np.int32), position)
            sizes.append(ll.llama_state_seq_get_size(context.handle, 0))
    return max(1, sizes[0] + (sizes[1] - sizes[0]) * max(length, _LEAST_CONTEXT))


def _context(session: Session, sequences: int, length: int) -> AbstractContextManager[Context]:
    batch_size = max(sequences, 32)
    return session.context(n_ctx=sequences * length, n_seq_max=sequences, n_batch=batch_size, n_ubatch=batch_size)


@contextmanager
def _sampler() -> Iterator[Any]:
    chain = ll.llama_sampler_chain_init(ll.llama_sampler_chain_default_params())
    ll.llama_sampler_chain_add(chain, ll.llama_sampler_init_top_k(_TOP_K))
    ll.llama_sampler_chain_add(chain, ll.llama_sampler_init_dist(_SEED))
    try:
        yield chain
    finally:
        ll.llama_sampler_free(chain)
