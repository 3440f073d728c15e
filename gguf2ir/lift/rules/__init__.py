"""A rule for each ggml op, by family. Importing this package registers them."""

from gguf2ir.lift import inputs
from gguf2ir.lift.rules import arithmetic, attention, indexing, matrices, movement, recurrent, rope, streams

__all__ = ["arithmetic", "attention", "indexing", "inputs", "matrices", "movement", "recurrent", "rope", "streams"]
