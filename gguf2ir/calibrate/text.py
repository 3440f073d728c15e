"""The windows of tokens that calibration runs through the model. Runs in the child process."""

import ctypes
import tomllib
from collections.abc import Sequence
from itertools import chain, cycle, islice
from pathlib import Path

import llama_cpp as ll
import numpy as np

from gguf2ir.calibrate.dataset import Conversation, Passage
from gguf2ir.calibrate.importance import MIN_TOKENS
from gguf2ir.errors import OptionError, UnsupportedModelError
from gguf2ir.llama.session import Session
from gguf2ir.llama.vocabulary import tokenize

_PASSAGE_TOKENS = 1024  # so that one long conversation does not take the place of all others


def built_in_passages() -> list[Passage]:
    entries = tomllib.loads(Path(__file__).with_name("passages.toml").read_text("utf-8"))["passages"]
    return [
        f"{entry}\n\n" if isinstance(entry, str) else tuple(zip(cycle(("user", "assistant")), entry))
        for entry in entries
    ]


def windows(session: Session, passages: Sequence[Passage] | None, tokens: int, length: int) -> np.ndarray:
    """At most `tokens` ids, as [windows, at most `length`], from the passages or else from the built-in ones."""
    if ll.llama_vocab_type(session.vocab) == ll.LLAMA_VOCAB_TYPE_NONE:
        raise UnsupportedModelError("This model has no vocabulary to read calibration text with", "use --quality fast")
    length = min(length, ll.llama_model_n_ctx_train(session.model) or length)
    pieces = (_ids(session, passage)[:_PASSAGE_TOKENS] for passage in passages or built_in_passages())
    ids = list(islice(chain.from_iterable(pieces), tokens))
    if len(ids) < MIN_TOKENS:
        raise OptionError(f"The dataset has only {len(ids)} tokens; give about {tokens}, or leave out --dataset.")
    count = -(-len(ids) // length)
    rows = np.array(ids[: len(ids) // count * count], np.int32).reshape(count, -1)
    if ll.llama_vocab_get_add_bos(session.vocab):
        rows[:, 0] = ids[0]
    return rows


def _ids(session: Session, passage: Passage) -> list[int]:
    return tokenize(session, [passage if isinstance(passage, str) else _as_chat(session, passage)], add_special=True)[0]


def _as_chat(session: Session, messages: Conversation) -> str:
    """In the model's chat format, or as plain paragraphs if llama.cpp knows none for it."""
    if template := ll.llama_model_chat_template(session.model, None):
        encoded = [(role.encode(), content.encode()) for role, content in messages]
        chat = (ll.llama_chat_message * len(messages))(*encoded)
        arguments = (template, chat, len(messages), messages[-1][0] != "assistant")
        if (size := ll.llama_chat_apply_template(*arguments, None, 0)) > 0:
            text = ctypes.create_string_buffer(size + 1)
            ll.llama_chat_apply_template(*arguments, text, len(text))
            return text.raw[:size].decode(errors="replace")
    return "".join(f"{content}\n\n" for _, content in messages)
