"""The tokenizer, the chat template and the generation settings of an export."""

from gguf2ir.tokenizer.check import TokenizerComparison, compare_tokenizer
from gguf2ir.tokenizer.export import write_tokenizer
from gguf2ir.tokenizer.recipe import require_supported

__all__ = ["TokenizerComparison", "compare_tokenizer", "require_supported", "write_tokenizer"]
