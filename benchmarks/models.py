"""Models of realistic sizes with random weights and the sample's vocabulary. They are good only for measuring."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import gguf
import numpy as np

from examples.sample_model import quantize, sample_gguf

HEAD_SIZE, VOCABULARY = 64, 49152


@dataclass(frozen=True)
class Shape:
    width: int = 2048
    hidden: int = 8192
    kv_heads: int = 8
    layers: int = 16
    experts: int = 0
    experts_used: int = 0

    def tensors(self) -> dict[str, tuple[int, ...]]:
        width, hidden, kv_width = self.width, self.hidden, self.kv_heads * HEAD_SIZE
        layer: dict[str, tuple[int, ...]] = {"attn_norm": (width,), "attn_q": (width, width)}
        layer |= {"attn_k": (kv_width, width), "attn_v": (kv_width, width), "attn_output": (width, width)}
        layer["ffn_norm"] = (width,)
        for name, shape in {"gate": (hidden, width), "up": (hidden, width), "down": (width, hidden)}.items():
            layer |= {f"ffn_{name}_exps": (self.experts, *shape)} if self.experts else {f"ffn_{name}": shape}
        if self.experts:
            layer["ffn_gate_inp"] = (self.experts, width)
        outer = {"token_embd.weight": (VOCABULARY, width), "output_norm.weight": (width,)}
        return outer | {f"blk.{i}.{name}.weight": shape for i in range(self.layers) for name, shape in layer.items()}


LLAMA_1B = Shape()  # Llama 3.2 1B's layers
LLAMA_10B = replace(LLAMA_1B, layers=160)
HUGE_TENSORS = replace(LLAMA_1B, layers=1, hidden=2**19)  # three matrices of a billion weights each
LLAMA_8B = Shape(width=4096, hidden=14336, kv_heads=16, layers=32)  # Llama 3 8B's layers
LAYERS_OF_8B = replace(LLAMA_8B, layers=2)
# With more layers and all experts in use, the graph would exceed llama.cpp's budget of nodes.
MIXTURE = replace(LLAMA_1B, layers=4, hidden=2048, experts=64, experts_used=4)
_NARROW = Shape(width=256, hidden=256, kv_heads=1)


def llama_1b(file_type: str) -> Path:
    """Made on first use, and kept beside the samples."""
    path = sample_gguf("F16").with_name(f"llama-1b-{file_type}.gguf")
    if not path.exists():
        unfinished = path.with_suffix(".unfinished")
        if file_type == "F16":
            random = np.random.default_rng(0)
            _write(unfinished, LLAMA_1B, _float_type, lambda name, shape: _noise(random, name, shape))
        else:
            quantize(llama_1b("F16"), unfinished, file_type)
        unfinished.replace(path)
    return path


def enlarged(shape: Shape, path: Path, file_type: str = "Q4_K_M") -> Path:
    """A model of another shape. It repeats the blocks of `llama_1b`, as quantizing anew would take an hour."""
    return _repeated(llama_1b(file_type), shape, path)


def from_narrow(file_type: str, path: Path) -> Path:
    """The 1B model in a type that is slow to quantize. llama.cpp gives a narrow model of its depth the same types."""
    floats, narrow, random = path.with_suffix(".floats"), path.with_suffix(".narrow"), np.random.default_rng(0)
    _write(floats, _NARROW, _float_type, lambda name, shape: _noise(random, name, shape))
    quantize(floats, narrow, file_type)
    return _repeated(narrow, LLAMA_1B, path)


def _repeated(source: Path, shape: Shape, path: Path) -> Path:
    base = {tensor.name: tensor for tensor in gguf.GGUFReader(source).tensors}
    random = np.random.default_rng(0)

    def counterpart(name: str) -> gguf.ReaderTensor | None:
        parts = name.replace("_exps", "").split(".")
        if parts[0] == "blk":
            parts[1] = str(int(parts[1]) % LLAMA_1B.layers)
        return base.get(".".join(parts))

    def type_of(name: str) -> gguf.GGMLQuantizationType:
        return tensor.tensor_type if (tensor := counterpart(name)) else _float_type(name)

    def data(name: str, size: tuple[int, ...]) -> np.ndarray:
        if (tensor := counterpart(name)) is None:
            return _noise(random, name, size)
        return np.resize(tensor.data.view(np.uint8), gguf.quant_shape_to_byte_shape(size, tensor.tensor_type))

    _write(path, shape, type_of, data)
    return path


def _float_type(name: str) -> gguf.GGMLQuantizationType:
    return gguf.GGMLQuantizationType["F32" if "_norm" in name or "gate_inp" in name else "F16"]


def _noise(random: np.random.Generator, name: str, shape: tuple[int, ...]) -> np.ndarray:
    values = np.ones(shape) if len(shape) == 1 else random.standard_normal(shape, "f4") / np.float32(shape[-1] ** 0.5)
    return values.astype("f4" if _float_type(name).name == "F32" else "f2")


def _write(
    path: Path,
    shape: Shape,
    type_of: Callable[[str], gguf.GGMLQuantizationType],
    data: Callable[[str, tuple[int, ...]], np.ndarray],
) -> None:
    writer = start_file(path, "llama", shape)
    tensors = shape.tensors()
    for name, size in tensors.items():
        byte_shape = gguf.quant_shape_to_byte_shape(size, type_of(name))
        writer.add_tensor_info(name, byte_shape, np.dtype(np.uint8), int(np.prod(byte_shape)), type_of(name))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for name, size in tensors.items():
        writer.write_tensor_data(data(name, size))
    writer.close()


def start_file(path: Path, architecture: str, shape: Shape) -> gguf.GGUFWriter:
    """With the vocabulary and the settings, and no tensors yet."""
    writer = gguf.GGUFWriter(path, architecture)
    for key, field in gguf.GGUFReader(sample_gguf("F16")).fields.items():
        if key.startswith("tokenizer."):
            writer.add_key_value(key, field.contents(), *field.types)
    for key, value in {
        "context_length": 8192,
        "embedding_length": shape.width,
        "feed_forward_length": shape.hidden,
        "block_count": shape.layers,
        "attention.head_count": shape.width // HEAD_SIZE,
        "attention.head_count_kv": shape.kv_heads,
        "rope.dimension_count": HEAD_SIZE,
        "expert_count": shape.experts,
        "expert_used_count": shape.experts_used,
    }.items():
        writer.add_uint32(f"{architecture}.{key}", value)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_rope_freq_base(5e5)
    return writer
