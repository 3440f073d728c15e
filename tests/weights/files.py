"""GGUF files that hold nothing but given tensors, and one-matrix models of them."""

import struct
from functools import cache

import numpy as np
import openvino as ov
import openvino.opset13 as ops

from gguf2ir.ggml.abi import base
from gguf2ir.ggml.types import is_known, type_traits
from gguf2ir.progress import Reporter
from gguf2ir.source import open_gguf
from gguf2ir.weights import Matrix, Profile, Role, WeightStore, load_profile

TYPE_IDS = {type_traits(index).name: index for index in range(256) if is_known(index)}
# ggml can dequantize these, which is what it takes to load them as weights.
WEIGHT_TYPES = ["F32", *(name for name, id_ in TYPE_IDS.items() if type_traits(id_).to_float)]
IN_F32 = {"INFERENCE_PRECISION_HINT": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0}


@cache
def core():
    return ov.Core()


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32) * np.float32(0.05)


def ggml_quantize(values, type_name):
    traits, columns = type_traits(TYPE_IDS[type_name]), values.shape[-1]
    values = np.ascontiguousarray(values, np.float32)
    data = np.zeros(values.size // traits.block_size * traits.block_bytes, np.uint8)
    importance = np.ones(columns, np.float32)
    quantize = base().ggml_quantize_chunk
    rows = values.size // columns
    quantize(TYPE_IDS[type_name], values.ctypes.data, data.ctypes.data, 0, rows, columns, importance.ctypes.data)
    return data


def ggml_dequantize(data, type_name):
    if type_name == "F32":
        return data.view(np.float32)
    traits = type_traits(TYPE_IDS[type_name])
    values = np.empty(data.size // traits.block_bytes * traits.block_size, np.float32)
    traits.to_float(data.ctypes.data, values.ctypes.data, values.size)
    return values


@cache
def sample(type_name, shape=(32, 512)):
    """Bytes of that type, and the values that ggml reads from them."""
    if type_name in ("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S"):
        data = random_blocks(type_name, int(np.prod(shape)), 0.02, 0.2)  # their quantizers take seconds to start
    else:
        data = ggml_quantize(noise(*shape), type_name)
    return data, ggml_dequantize(data, type_name).reshape(shape)


def random_blocks(type_name, weights, least, most):
    """Random bytes, which reach codes that no quantizer writes. Each block's largest weight is in the given range."""
    traits = type_traits(TYPE_IDS[type_name])
    count = weights // traits.block_size
    blocks = np.random.default_rng(1).integers(0, 256, (40 * count, traits.block_bytes), np.uint8)
    peaks = np.abs(ggml_dequantize(blocks, type_name)).reshape(len(blocks), -1).max(1)
    return blocks[(least < peaks) & (peaks < most)][:count].reshape(-1)


def write_gguf(path, tensors, metadata=None):
    """`tensors` maps names to (type, shape, bytes). The gguf package lacks the newest types."""

    def text(value):
        return struct.pack("<Q", len(value.encode())) + value.encode()

    metadata = metadata or {}
    header = b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(metadata))
    for key, value in metadata.items():
        header += text(key) + (
            struct.pack("<I", 8) + text(value) if isinstance(value, str) else struct.pack("<If", 6, value)
        )
    body = b""
    for name, (type_name, shape, data) in tensors.items():
        header += text(name) + struct.pack(
            f"<I{len(shape)}QIQ", len(shape), *shape[::-1], TYPE_IDS[type_name], len(body)
        )
        body += data.tobytes() + bytes(-data.nbytes % 32)
    path.write_bytes(header + bytes(-len(header) % 32) + body)
    return path


def store_of(folder, type_name, shape, data, profile="cpu"):
    profile = profile if isinstance(profile, Profile) else load_profile(profile)
    return WeightStore(open_gguf(write_gguf(folder / "w.gguf", {"w": (type_name, shape, data)})), profile)


def save(store, outputs, inputs, folder, calibration=None):
    model = ov.Model(outputs, [*inputs, *store.placeholders])
    store.finish(model)
    store.save(model, folder / "model.xml", Reporter(), calibration)
    return folder / "model.xml"


def save_linear(store, folder, role=Role.feed_forward, rows=None, calibration=None):
    x = ops.parameter([-1, -1, store.model.tensors["w"].shape[-1]], np.float32, name="x")
    return save(store, [store.linear(x.output(0), Matrix("w", role, rows), "projection")], [x], folder, calibration)


def weights_of(model):
    """The matrix that a one-matrix model multiplies by, as the CPU plugin sees it."""
    compiled = core().compile_model(model, "CPU", IN_F32)
    return compiled(np.eye(compiled.input(0).get_partial_shape()[2].get_length(), dtype=np.float32)[None])[0][0].T


def looked_up(store, folder):
    """All rows of the tensor, used as an embedding."""
    ids = ops.parameter([-1], np.int64, name="ids")
    path = save(store, [store.lookup(ids.output(0), Matrix("w", Role.embedding))], [ids], folder)
    return core().compile_model(path, "CPU", IN_F32)(np.arange(store.model.tensors["w"].shape[0]))[0]


def stacked(store, folder, second=None):
    """The tensor, used as a stack of experts."""
    experts, _, columns = store.model.tensors["w"].shape
    x = ops.parameter([experts, -1, columns], np.float32, name="x")
    weights = store.stack(Matrix("w", Role.expert), second and Matrix(second, Role.expert))
    path = save(store, [ops.matmul(x, weights, False, True).output(0)], [x], folder)
    identity = np.tile(np.eye(columns, dtype=np.float32), (experts, 1, 1))
    return core().compile_model(path, "CPU", IN_F32)(identity)[0].swapaxes(1, 2)


def plan_of(folder, type_name, shape, profile, role=Role.feed_forward):
    store = store_of(folder, type_name, shape, ggml_quantize(noise(*shape), type_name), profile)
    if role is Role.expert:
        store.stack(Matrix("w", role))
    else:
        store.linear(ops.parameter([1, 1, shape[1]], np.float32).output(0), Matrix("w", role), "projection")
    return store.plan()


def relative_error(actual, expected):
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))
