"""The windows of tokens that calibration runs through the model. Runs in the child process."""

import ctypes
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from itertools import accumulate, chain, cycle, islice
from typing import Any

import llama_cpp as ll
import numpy as np

from gguf2ir.calibrate.dataset import Passage
from gguf2ir.calibrate.importance import MIN_TOKENS
from gguf2ir.errors import OptionError
from gguf2ir.llama.session import Context, Session
from gguf2ir.llama.vocabulary import tokenize
from gguf2ir.progress import Progress

_PASSAGE_TOKENS = 1024  # so that one long conversation does not take the place of all others

_TOP_K = 200
_SEED = 0
_CACHE_BYTES = 2 << 30
_LEAST_CONTEXT = 256  # llama.cpp gives no sequence a shorter cache

# How the texts that a model samples for itself begin. Any sixteen in a row are a fair mixture.
PROMPTS: tuple[Passage, ...] = (
    "The history of the city begins", "def parse_arguments(", "She opened the door and",
    (("user", "Explain how vaccines work."),), "In this paper we", "1. Definitions. In this agreement,",
    "Die Geschichte der Stadt",
    (("user", "Write a Python function that merges two sorted lists, and test it."),),
    "Officials said on Tuesday that", "To install the package,", "近年来，",
    (("user", "A train covers 210 km in 2.5 hours. How long does it need for 378 km? Show each step."),),
    "Patients with", "I have been thinking about", "The company reported",
    (("user", "Write a short story about a lighthouse keeper."),), "Theorem. Let", "#include <",
    "Chapter 3\n\nIt was", (("user", "What caused the fall of the Roman Republic?"),), "Photosynthesis is",
    "El gobierno anunció", "The match ended", (("user", "Write a polite email that asks for a refund."),),
    "Philosophers have long", "{\"id\":", "Ingredients:",
    (("user", "Quels sont les avantages de l'énergie solaire ?"),), "The court held that",
    "В последние годы", "The album was released", (("user", "Compare renting and buying a home."),),
    "A network protocol", "When two particles", "Honestly, I",
    (("user", "Write an SQL query that finds the ten best customers, and explain it."),), "The river rises",
    "| Year |", "Dear colleagues,", (("user", "请介绍一下人工智能的发展。"),),
)  # fmt: skip


def windows(
    session: Session, passages: Sequence[Passage] | None, count: int, length: int
) -> Generator[Progress | str, None, np.ndarray]:
    """Returns token ids, [at most `count`, at most `length`], from the passages or else from the model itself."""
    length = min(length, ll.llama_model_n_ctx_train(session.model) or length)
    if passages is None:
        tokens = np.zeros((count, length), np.int32)
        for done in accumulate(sample(session, cycle(_ids(session, prompt) for prompt in PROMPTS), tokens)):
            yield Progress("Writing calibration text", done, tokens.size)
        return tokens

    wanted = count * length
    ids = list(islice(chain.from_iterable(_ids(session, passage)[:_PASSAGE_TOKENS] for passage in passages), wanted))
    if len(ids) < MIN_TOKENS:
        raise OptionError(f"The dataset has only {len(ids)} tokens; give about {wanted}, or leave out --dataset.")
    if len(ids) < wanted:
        yield f"The dataset has only {len(ids)} tokens; calibration does better with {wanted}."
    count = -(-len(ids) // length)
    tokens = np.array(ids[: len(ids) // count * count], np.int32).reshape(count, -1)
    if ll.llama_vocab_get_add_bos(session.vocab):
        tokens[:, 0] = ids[0]
    return tokens


def _ids(session: Session, passage: Passage) -> list[int]:
    return tokenize(session, [passage if isinstance(passage, str) else as_chat(session, passage)], add_special=True)[0]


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
