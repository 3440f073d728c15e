"""Records the ggml graphs that llama.cpp builds for a model, as plain data."""
