"""Reads the tensors of a graph that llama.cpp has built, and computes chosen nodes of it on ggml's CPU backend."""

import ctypes
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np

from gguf2ir.errors import UnsupportedModelError
from gguf2ir.ggml import types
from gguf2ir.ggml.abi import InitParams, Tensor, base, load_library, tensor_at
from gguf2ir.system.resources import physical_cores

ELEMENTS = {types.F32: np.float32, types.F16: np.float16, types.I32: np.int32}
_CPU_DEVICE = 0


def memory_of(tensor: int) -> np.ndarray:
    """Its bytes, not a copy."""
    size = base().ggml_nbytes(tensor)
    return np.frombuffer((ctypes.c_uint8 * size).from_address(tensor_at(tensor).data or 0), np.uint8)


def values_of(address: int) -> np.ndarray:
    """The values of a tensor of one of the `ELEMENTS`, with four axes in NumPy's order. Not a copy."""
    tensor = tensor_at(address)
    return np.ndarray(tensor.ne[::-1], ELEMENTS[tensor.type], memory_of(address).data, 0, tensor.nb[::-1])


class ReplacedWeight:
    """Other values for a weight, all zero at first. Q8_0 holds them closely enough, and multiplies fastest."""

    def __init__(self, weight: int) -> None:
        tensor = self.tensor = Tensor.from_buffer_copy(tensor_at(weight))
        columns, rows, matrices, stacks = tensor.ne
        tensor.type = types.F32 if columns % types.type_traits(types.Q8_0).block_size else types.Q8_0
        traits = types.type_traits(tensor.type)
        row_bytes = columns // traits.block_size * traits.block_bytes
        self._rows = np.zeros((rows * matrices * stacks, row_bytes), np.uint8)
        tensor.nb[:] = traits.block_bytes, row_bytes, row_bytes * rows, row_bytes * rows * matrices
        tensor.data = self._rows.ctypes.data

    def write(self, rows: np.ndarray, values: np.ndarray) -> None:
        """Set the rows with these indices, which count on through the matrices of a stack."""
        values = np.ascontiguousarray(values, np.float32)
        packed = np.empty((len(values), self._rows.shape[1]), np.uint8)
        base().ggml_quantize_chunk(self.tensor.type, values.ctypes.data, packed.ctypes.data, 0, *values.shape, None)
        self._rows[rows] = packed

    def write_codes(self, rows: np.ndarray, codes: np.ndarray, scales: np.ndarray) -> None:
        """Like `write`, for int8 codes times a scale for each group of a row. Q8_0 can mostly take them as they are."""
        size, halves = types.type_traits(types.Q8_0).block_size, scales.clip(-65504, 65504).astype(np.float16)
        group = codes.shape[1] // scales.shape[1]
        if group % size or (halves != scales).any():
            self.write(rows, codes * scales.repeat(group, 1))
            return
        blocks = np.empty((len(codes), codes.shape[1] // size), [("scale", "<f2"), ("codes", f"V{size}")])
        blocks["scale"], blocks["codes"] = halves.repeat(group // size, 1), np.ascontiguousarray(codes).view(f"V{size}")
        self._rows[rows] = blocks.view(np.uint8)


class NodeRunner:
    def __init__(self, backend: int, graph: int) -> None:
        self._backend, self._graph = backend, graph

    def compute(self, nodes: Sequence[int], replaced: Mapping[int, ReplacedWeight]) -> None:
        """Compute the nodes in order. Those in `replaced` read another weight as their first operand."""
        base().ggml_graph_clear(self._graph)
        for node in nodes:
            base().ggml_graph_add_node(self._graph, node)
        originals = {node: tensor_at(node).src[0] for node in replaced}
        for node, weight in replaced.items():
            tensor_at(node).src[0] = ctypes.addressof(weight.tensor)
        status = base().ggml_backend_graph_compute(self._backend, self._graph)
        for node, original in originals.items():
            tensor_at(node).src[0] = original
        if status:
            raise UnsupportedModelError(f"ggml could not compute this model (status {status}); is memory short?")


@contextmanager
def open_runner(capacity: int) -> Iterator[NodeRunner]:
    """A runner for up to `capacity` nodes at a time."""
    ggml, registry = base(), load_library("ggml")
    registry.ggml_backend_dev_by_type.restype = ctypes.c_void_p
    device = registry.ggml_backend_dev_by_type(_CPU_DEVICE)
    backend = ggml.ggml_backend_dev_init(device, None)
    setter = ggml.ggml_backend_reg_get_proc_address(
        ggml.ggml_backend_dev_backend_reg(device), b"ggml_backend_set_n_threads"
    )
    ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int)(setter)(backend, physical_cores())
    context = ggml.ggml_init(InitParams(ggml.ggml_graph_overhead_custom(capacity, False), None, True))
    try:
        yield NodeRunner(backend, ggml.ggml_new_graph_custom(context, capacity, False))
    finally:
        ggml.ggml_free(context)
        ggml.ggml_backend_free(backend)
