"""Tensors of a Hugging Face checkpoint, from a safetensors file."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import safetensors

from gguf2ir.errors import OptionError
from gguf2ir.ggml.types import F32
from gguf2ir.source.rewrite import NewTensor

_FLOATS: dict[str, Callable[[bytes], np.ndarray]] = {
    "F32": lambda data: np.frombuffer(data, np.float32),
    "F16": lambda data: np.frombuffer(data, np.float16).astype(np.float32),
    "BF16": lambda data: (np.frombuffer(data, np.uint16).astype(np.uint32) << 16).view(np.float32),
}


def read_floats(path: Path, wanted: Callable[[str], object] = bool) -> dict[str, np.ndarray]:
    """The tensors whose names are `wanted`, in f32."""
    try:
        tensors = {name: tensor for name, tensor in safetensors.deserialize(path.read_bytes()) if wanted(name)}
    except OSError as error:
        raise OptionError(f"Cannot read {path}: {error.strerror}.") from error
    except safetensors.SafetensorError as error:
        raise OptionError(f"{path} is not a whole safetensors file ({error}).") from error
    for name, tensor in tensors.items():
        if tensor["dtype"] not in _FLOATS:
            raise OptionError(f"{name} in {path} has the type {tensor['dtype']}; give a file in F32, F16 or BF16.")
    return {name: _FLOATS[each["dtype"]](each["data"]).reshape(each["shape"]) for name, each in tensors.items()}


def as_tensor(values: np.ndarray) -> NewTensor:
    """For a GGUF, from f32."""
    return NewTensor(values.shape, F32, lambda: iter([values.ravel().view(np.uint8)]))
