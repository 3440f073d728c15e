"""A tiny model whose answer is known: each token alone decides the next."""

from itertools import pairwise

import numpy as np

from tests.support.tiny_architectures import VOCABULARY, WIDTH
from tests.support.tiny_models import _shapes, write_tiny_model

END = VOCABULARY - 1


def write_scripted(path, *scripts, **options):
    """A script is a sequence of characters and token ids, each of which the model is sure to follow with the next.

    The chat template's prompt ends in a colon. After a token that no script has, the model writes a question mark.
    """
    following = {
        ord(token) if isinstance(token, str) else token: ord(then) if isinstance(then, str) else then
        for script in scripts
        for token, then in pairwise(script)
    }
    table, head = np.zeros((2, VOCABULARY, WIDTH), np.float32)
    table[:, 0], head[ord("?"), 0] = 1, 3
    for column, (token, then) in enumerate(following.items(), 1):
        table[token], head[then, column] = np.eye(WIDTH)[column], 3
    layers = {name: shape for name, shape in _shapes("llama", False, 1).items() if "output" in name or "down" in name}
    silent = {name: np.zeros(shape, np.float32) for name, shape in layers.items() if name.startswith("blk.")}
    return write_tiny_model(path, tensors=silent | {"token_embd.weight": table, "output.weight": head}, **options)
