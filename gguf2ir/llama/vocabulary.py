"""What llama.cpp makes of a vocabulary. These functions run in the child, through `LlamaProcess.call`."""

import ctypes
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import compress, repeat
from typing import TYPE_CHECKING

import numpy as np

from gguf2ir import late

if TYPE_CHECKING:
    from gguf2ir.llama.session import Session


@dataclass(frozen=True)
class TokenRoles:
    """llama.cpp amends what the file says by the tokens' texts and the model's name, so it has to be asked."""

    attributes: np.ndarray
    end_of_generation: tuple[int, ...]
    bos: int | None
    eos: int | None
    sep: int | None
    pad: int | None
    add_bos: bool
    add_eos: bool
    add_sep: bool


def token_roles(session: "Session") -> TokenRoles:
    ll = late.llama_cpp
    vocab = session.vocab
    ids = range(ll.llama_vocab_n_tokens(vocab))

    def known(token: int) -> int | None:
        return token if token in ids else None

    attributes = np.zeros(len(ids), np.int32)
    if ll.llama_vocab_type(vocab) != ll.LLAMA_VOCAB_TYPE_NONE:  # Such a model has ids without tokens.
        attributes[:] = list(map(ll.llama_vocab_get_attr, repeat(vocab), ids))
    return TokenRoles(
        attributes=attributes,
        end_of_generation=tuple(compress(ids, map(ll.llama_vocab_is_eog, repeat(vocab), ids))),
        bos=known(ll.llama_vocab_bos(vocab)),
        eos=known(ll.llama_vocab_eos(vocab)),
        sep=known(ll.llama_vocab_sep(vocab)),
        pad=known(ll.llama_vocab_pad(vocab)),
        add_bos=ll.llama_vocab_get_add_bos(vocab),
        add_eos=ll.llama_vocab_get_add_eos(vocab),
        add_sep=ll.llama_vocab_get_add_sep(vocab),
    )


def tokenize(
    session: "Session", texts: Sequence[str], add_special: bool = False, parse_control: bool = True
) -> list[list[int]]:
    """The ids of each text. `parse_control` recognises the names of control tokens, as in a chat prompt."""
    ll = late.llama_cpp
    rows = []
    for text in texts:
        data = text.encode()
        size = len(data) + 4
        while True:
            ids = (ll.llama_token * size)()
            count = ll.llama_tokenize(session.vocab, data, len(data), ids, size, add_special, parse_control)
            if count >= 0:
                break
            size = -count
        rows.append(ids[:count])
    return rows


def spell(
    session: "Session", rows: Sequence[Sequence[int]], keep_control: bool = False, preserved: Collection[int] = ()
) -> list[bytes]:
    """The text that llama.cpp shows for each row of tokens while it generates them. `preserved` always show."""
    ll = late.llama_cpp

    def piece(token: int, size: int = 64) -> bytes:
        buffer = ctypes.create_string_buffer(size)
        count = ll.llama_token_to_piece(session.vocab, token, buffer, size, 0, keep_control or token in preserved)
        return buffer.raw[:count] if count >= 0 else piece(token, -count)

    return [b"".join(map(piece, row)) for row in rows]
