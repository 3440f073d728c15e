"""The parts of an export: the language model, its tables, an image encoder, a draft and the tokenizer."""
