"""A model loaded by llama.cpp, in a child process. Nothing here knows what the model is used for."""
