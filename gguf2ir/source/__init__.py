"""Turn what the user typed into local files, read their headers, and give the bytes of their tensors.

Only this package knows where models are kept: in folders, on the Hugging Face Hub, or in Ollama's store.
"""

from gguf2ir.source.compat import make_loadable
from gguf2ir.source.header import TensorInfo
from gguf2ir.source.model import ChatSettings, Companion, GgufModel, open_gguf
from gguf2ir.source.projectors import plain_projector
from gguf2ir.source.resolution import find_files, resolve

__all__ = [
    "ChatSettings",
    "Companion",
    "GgufModel",
    "TensorInfo",
    "find_files",
    "make_loadable",
    "open_gguf",
    "plain_projector",
    "resolve",
]
