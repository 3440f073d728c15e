"""Everything that calls llama.cpp and ggml."""
