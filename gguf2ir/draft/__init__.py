"""Drafts for speculative decoding: which file is one, whether it fits the model, and the form that GenAI takes."""
