"""Turn what the user typed into local files, read their headers, and give the bytes of their tensors."""

from gguf2ir.source.header import TensorInfo
from gguf2ir.source.model import GgufModel, open_gguf
from gguf2ir.source.resolution import resolve

__all__ = ["GgufModel", "TensorInfo", "open_gguf", "resolve"]
