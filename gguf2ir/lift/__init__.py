"""Turns llama.cpp's traces into the typed graph. NumPy only."""
