"""The tokenizer, the chat template and the generation settings of an export."""

from gguf2ir.tokenizer.export import TokenizerReport, write_tokenizer
from gguf2ir.tokenizer.recipe import require_supported

__all__ = ["TokenizerReport", "require_supported", "write_tokenizer"]
