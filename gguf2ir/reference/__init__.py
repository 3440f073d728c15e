"""llama.cpp computing in f32: the reference for verification, and the measure of how large activations get."""
