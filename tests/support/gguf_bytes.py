"""GGUF files put together byte by byte, so that a test can make them wrong in any way."""

import struct

import numpy as np

from gguf2ir.source import open_gguf

U16, U32, I32, F32, BOOL, STRING, ARRAY = 2, 4, 5, 6, 7, 8, 9
LLAMA = {"general.architecture": "llama"}
_NUMPY_TYPES = {"uint8": 0, "uint16": U16, "uint32": U32, "int32": I32, "float32": F32, "bool": BOOL}


class Raw(bytes):
    """A metadata value, with its type code, that is written as it is."""


def string(text):
    data = text if isinstance(text, bytes) else text.encode("utf-8", "surrogateescape")
    return struct.pack("<Q", len(data)) + data


def value(item):
    match item:
        case Raw():
            return item
        case str() | bytes():
            return struct.pack("<I", STRING) + string(item)
        case bool():
            return struct.pack("<I?", BOOL, item)
        case int():
            return struct.pack("<II", U32, item)
        case float():
            return struct.pack("<If", F32, item)
        case list():
            return struct.pack("<IIQ", ARRAY, STRING, len(item)) + b"".join(map(string, item))
        case np.ndarray():
            return struct.pack("<IIQ", ARRAY, _NUMPY_TYPES[item.dtype.name], len(item)) + item.tobytes()
    return struct.pack("<I", _NUMPY_TYPES[item.dtype.name]) + item.tobytes()


def gguf_bytes(metadata=LLAMA, tensors=None, version=3):
    """A tensor is an f32 array, or a tuple of shape, type number and bytes."""
    if tensors is None:
        tensors = {"weight": np.arange(6, dtype=np.float32).reshape(2, 3)}
    alignment = metadata.get("general.alignment", 32) or 32
    header = b"GGUF" + struct.pack("<IQQ", version, len(tensors), len(metadata))
    header += b"".join(string(key) + value(item) for key, item in metadata.items())
    data = b""
    for name, tensor in tensors.items():
        shape, type_id, stored = tensor if isinstance(tensor, tuple) else (tensor.shape, 0, tensor.tobytes())
        header += string(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape[::-1], type_id, len(data))
        data += stored + bytes(-len(stored) % alignment)
    return header + bytes(-len(header) % alignment) + data


def contents(path):
    """The metadata and tensors of a file, in the form that `gguf_bytes` takes."""
    with open_gguf(path) as model:
        tensors = {name: (t.shape, t.type_id, model.tensor_bytes(name).tobytes()) for name, t in model.tensors.items()}
        return dict(model.metadata), tensors


def edited(path, metadata=None, tensors=None, version=3):
    """The bytes of a file with some keys and tensors added or replaced, or left out where they are None."""
    parts = (old | (new or {}) for old, new in zip(contents(path), (metadata, tensors), strict=True))
    return gguf_bytes(*({key: item for key, item in part.items() if item is not None} for part in parts), version)


def split_files(stem, metadata, tensors, count):
    """The parts that llama-gguf-split would write, by name."""
    names = list(tensors)
    files = {}
    for index in range(count):
        numbering = {
            "split.no": np.uint16(index),
            "split.count": np.uint16(count),
            "split.tensors.count": np.int32(len(tensors)),
        }
        files[f"{stem}-{index + 1:05}-of-{count:05}.gguf"] = gguf_bytes(
            (metadata if index == 0 else {}) | numbering, {name: tensors[name] for name in names[index::count]}
        )
    return files


def write_files(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


def read_files(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
