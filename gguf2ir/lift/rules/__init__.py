"""A rule for each ggml op, by family. Importing this package registers them."""

from gguf2ir.lift.rules import arithmetic, attention, matrices, movement, recurrent, rope  # noqa: F401
