"""Token types in a reranker's pair. llama.cpp leaves them out, and so differs from the checkpoint."""

from typing import TYPE_CHECKING

import numpy as np

from gguf2ir import late
from gguf2ir.ggml.abi import name_of, owner_of, tensor_at
from gguf2ir.ggml.compute import values_of

if TYPE_CHECKING:
    from gguf2ir.llama.session import Session


def document_start(session: "Session", row: np.ndarray) -> int:
    """The place after the token that ends the query."""
    ll = late.llama_cpp
    ends = np.flatnonzero(np.isin(row, (ll.llama_vocab_eos(session.vocab), ll.llama_vocab_sep(session.vocab))))
    return int(ends[0]) + 1 if ends.size else len(row)


def give_document_its_type(addition: int, start: int) -> None:
    """If this node has added the first type to each token, those from `start` on get the second in its place."""
    table = owner_of(tensor_at(addition).src[1])
    if name_of(table) == "token_types.weight" and tensor_at(table).ne[1] > 1:
        query, document = values_of(table)[0, 0, :2]
        values_of(addition)[0, 0, start:] += document - query
