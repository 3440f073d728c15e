"""ggml through ctypes: its structures and functions, tensor types and op parameters, each declared once."""
