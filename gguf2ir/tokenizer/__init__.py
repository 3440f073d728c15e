"""The tokenizer, the chat template and the generation settings of an export."""
