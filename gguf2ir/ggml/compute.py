"""Reads the tensors of a graph that llama.cpp has built, and computes chosen nodes of it on ggml's CPU backend."""

import ctypes
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np

from gguf2ir.errors import UnsupportedModelError
from gguf2ir.ggml import types
from gguf2ir.ggml.abi import InitParams, Tensor, base, load_library, op_name, tensor_at
from gguf2ir.ggml.replaced import ReplacedWeight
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


class NodeRunner:
    def __init__(self, backend: int, graph: int) -> None:
        self._backend, self._graph = backend, graph

    def compute(self, nodes: Sequence[int], replaced: Mapping[int, ReplacedWeight]) -> None:
        """Compute the nodes in order. Those in `replaced` read another weight as their first operand."""
        base().ggml_graph_clear(self._graph)
        copies: list[Tensor] = []  # They must outlive the run.
        for node in nodes:
            steps = _reading(replaced[node], node, copies) if node in replaced else [node]
            for step in steps:
                base().ggml_graph_add_node(self._graph, step)
        status = base().ggml_backend_graph_compute(self._backend, self._graph)
        if status:
            raise UnsupportedModelError(f"ggml could not compute this model (status {status}); is memory short?")


def _reading(weight: ReplacedWeight, node: int, copies: list[Tensor]) -> Iterator[int]:
    """Nodes that write this one's memory from the other weight."""

    def copy_of(tensor: int) -> Tensor:
        copies.append(Tensor.from_buffer_copy(tensor_at(tensor)))
        return copies[-1]

    exact = copy_of(node)
    exact.src[0] = ctypes.addressof(weight.tensor)
    if weight.quick and op_name(node) == "MUL_MAT":
        quick, first_token = copy_of(node), copy_of(exact.src[1])
        quick.src[0] = ctypes.addressof(weight.quick)
        yield ctypes.addressof(quick)
        # A few activations of the first token are so large that the others would be lost beside them.
        exact.ne[1] = first_token.ne[1] = 1
        exact.src[1] = ctypes.addressof(first_token)
    yield ctypes.addressof(exact)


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
