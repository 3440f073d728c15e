"""A function for each op of the graph, by family. Importing this package registers them."""

from gguf2ir.lower.rules import (  # noqa: F401
    arithmetic,
    attention,
    blocks,
    experts,
    hashes,
    matrices,
    movement,
    pairs,
    recurrent,
    rope,
)
