"""Texts by which the parts that gguf2ir adds to a template are recognised."""

TEMPLATE_VERSION = 2  # Of the preamble, for the manifest.
PREAMBLE_START = "{#- Added by gguf2ir: prepare the request as llama.cpp's server does. #}\n"
PREAMBLE_END = "{#- The model's own template follows. #}\n"
NO_TOOLS = "This chat template cannot use tools; export the model again with --chat-template and one that can."
