"""The tokenizer, the chat template and the generation settings of an export."""

from gguf2ir.tokenizer.export import TokenizerReport, write_tokenizer

__all__ = ["TokenizerReport", "write_tokenizer"]
