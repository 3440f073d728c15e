"""`export`, `convert`, `inspect` and `verify`, each as its stages in order.

OpenVINO, and all that needs it, is imported inside the functions, while the llama.cpp process loads the model.
"""
