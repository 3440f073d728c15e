"""A function for each op of the graph, by family. Importing this package registers them."""

from gguf2ir.lower.rules import arithmetic, attention, experts, indexing, leaves, matrices, movement, recurrent, rope

__all__ = ["arithmetic", "attention", "experts", "indexing", "leaves", "matrices", "movement", "recurrent", "rope"]
