"""A tiny model of each architecture, and a comparison of its export with llama.cpp that shares no code with gguf2ir.

The metadata and tensor shapes in skeletons.json.xz derive from llama.cpp's architecture tests (MIT, the ggml authors).
"""
