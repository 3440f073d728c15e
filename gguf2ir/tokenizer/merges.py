"""BPE merges, as rows of token ids in order of priority: the left part, the right part, and what they make."""

from collections.abc import Iterable
from itertools import repeat

import numpy as np

from gguf2ir.tokenizer.vocabulary import Vocabulary


def stored_merges(vocabulary: Vocabulary) -> np.ndarray:
    """The file's merges that can happen and give a token. Both engines fail to load with any other."""
    lines = vocabulary.setting("merges", [])
    text = "\0".join(lines)
    parts, made = text.replace(" ", "\0").split("\0"), text.replace(" ", "").split("\0")
    if len(parts) != 2 * len(lines) or not all(parts):  # A part may hold a space.
        pairs = [(line[:at], line[at + 1 :]) for line in lines if (at := line.find(" ", 1)) > 0]
        parts, made = [part for pair in pairs for part in pair], [left + right for left, right in pairs]
    merges = np.column_stack((_ids(vocabulary, parts).reshape(-1, 2), _ids(vocabulary, made)))
    merges = merges[(merges >= 0).all(axis=1)]
    _, first_uses = np.unique(merges[:, 0] * len(vocabulary.tokens) + merges[:, 1], return_index=True)
    merges = merges[np.sort(first_uses)]
    while not (usable := reachable_tokens(vocabulary, merges)[merges].all(axis=1)).all():
        merges = merges[usable]
    return merges


def reachable_tokens(vocabulary: Vocabulary, merges: np.ndarray) -> np.ndarray:
    """For each token, whether it is one character or a merge makes it."""
    reachable = vocabulary.lengths == 1
    reachable[merges[:, 2]] = True
    return reachable


def merges_from_scores(vocabulary: Vocabulary) -> np.ndarray:
    """Every way to make a SentencePiece token from two others, best score first.

    Between equal scores llama.cpp takes the leftmost pair, so a run of spaces grows from its start. Putting longer
    tokens and longer left parts first has the same effect.
    """
    tokens, ids = vocabulary.tokens, vocabulary.ids
    ranked = np.lexsort((-vocabulary.lengths, -vocabulary.scores)).tolist()
    merges = [
        (left, right, made)
        for made, token in zip(ranked, map(tokens.__getitem__, ranked), strict=True)
        for at in range(len(token) - 1, 0, -1)
        if (left := ids.get(token[:at])) is not None and (right := ids.get(token[at:])) is not None
    ]
    return np.array(merges, np.int64).reshape(-1, 3)


def _ids(vocabulary: Vocabulary, texts: Iterable[str]) -> np.ndarray:
    return np.fromiter(map(vocabulary.ids.get, texts, repeat(-1)), np.int64)
