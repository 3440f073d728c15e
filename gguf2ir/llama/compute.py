"""Computes chosen nodes of a graph that llama.cpp has built, on ggml's CPU backend. Runs in the child process."""

import ctypes
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import llama_cpp as ll
import numpy as np
import psutil

from gguf2ir.cores import usable_cores
from gguf2ir.errors import UnsupportedModelError
from gguf2ir.llama import ggml
from gguf2ir.llama.session import Session

_CPU_DEVICE = 0
_Q8_0_BLOCK = 32


def thread_count() -> int:
    """One thread a core: ggml's threads wait for each other after every node, so more only slow it down."""
    return min(psutil.cpu_count(logical=False) or usable_cores(), usable_cores())


def decode(session: Session, context: Any, tokens: np.ndarray, start: int) -> None:
    """Run `tokens`, [sequences, length], from position `start` on, with an output for each."""
    batch = ll.llama_batch_init(tokens.size, 0, 1)
    batch.n_tokens = tokens.size
    for index, ((sequence, offset), token) in enumerate(np.ndenumerate(tokens)):
        batch.token[index], batch.pos[index], batch.logits[index] = int(token), start + offset, 1
        batch.n_seq_id[index], batch.seq_id[index][0] = 1, sequence
    status = ll.llama_decode(context, batch)
    ll.llama_batch_free(batch)
    if status:
        raise UnsupportedModelError(f"llama.cpp cannot run this model on text: {session.first_error()}.")


@cache
def library() -> ctypes.CDLL:
    """`ggml.base()`, with the signatures of the functions that are called from here."""
    base = ggml.base()
    pointer, size, count = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int64
    for name, result, arguments in (
        ("ggml_nbytes", size, [pointer]),
        ("ggml_row_size", size, [ctypes.c_int, count]),
        ("ggml_quantize_chunk", size, [ctypes.c_int, pointer, pointer, count, count, count, pointer]),
        ("ggml_graph_overhead_custom", size, [size, ctypes.c_bool]),
        ("ggml_new_graph_custom", pointer, [pointer, size, ctypes.c_bool]),
        ("ggml_graph_clear", None, [pointer]),
        ("ggml_graph_add_node", None, [pointer, pointer]),
        ("ggml_backend_dev_init", pointer, [pointer, ctypes.c_char_p]),
        ("ggml_backend_dev_backend_reg", pointer, [pointer]),
        ("ggml_backend_reg_get_proc_address", pointer, [pointer, ctypes.c_char_p]),
        ("ggml_backend_graph_compute", ctypes.c_int, [pointer, pointer]),
        ("ggml_backend_free", None, [pointer]),
    ):
        function = getattr(base, name)
        function.restype, function.argtypes = result, arguments
    return base


class StandIn:
    """Other values for a weight, all zero at first. Q8_0 holds them closely enough, and multiplies fastest."""

    def __init__(self, weight: int) -> None:
        tensor = self.tensor = ggml.Tensor.from_buffer_copy(ggml.Tensor.from_address(weight))
        columns, rows, matrices, stacks = tensor.ne
        tensor.type = ll.GGML_TYPE_F32 if columns % _Q8_0_BLOCK else ll.GGML_TYPE_Q8_0
        traits = ggml.type_traits(tensor.type)
        assert traits is not None
        self._rows = np.zeros((rows * matrices * stacks, library().ggml_row_size(tensor.type, columns)), np.uint8)
        row_bytes = self._rows.shape[1]
        tensor.nb[:] = traits.block_bytes, row_bytes, row_bytes * rows, row_bytes * rows * matrices
        tensor.data = self._rows.ctypes.data

    def write(self, rows: np.ndarray, values: np.ndarray) -> None:
        """Set the rows with these indices, which count on through the matrices of a stack."""
        values = np.ascontiguousarray(values, np.float32)
        packed = np.empty((len(values), self._rows.shape[1]), np.uint8)
        library().ggml_quantize_chunk(self.tensor.type, values.ctypes.data, packed.ctypes.data, 0, *values.shape, None)
        self._rows[rows] = packed


class NodeRunner:
    def __init__(self, backend: int, graph: int) -> None:
        self._backend, self._graph = backend, graph

    def compute(self, nodes: Sequence[int], stand_ins: Mapping[int, StandIn]) -> None:
        """Compute the nodes in order. Those that have a stand-in read it as their first operand."""
        library().ggml_graph_clear(self._graph)
        for node in nodes:
            library().ggml_graph_add_node(self._graph, node)
        originals = {node: ggml.Tensor.from_address(node).src[0] for node in stand_ins}
        for node, stand_in in stand_ins.items():
            ggml.Tensor.from_address(node).src[0] = ctypes.addressof(stand_in.tensor)
        status = library().ggml_backend_graph_compute(self._backend, self._graph)
        for node, original in originals.items():
            ggml.Tensor.from_address(node).src[0] = original
        if status:
            raise UnsupportedModelError(f"ggml could not compute this model (status {status}); is memory short?")


@contextmanager
def open_runner(capacity: int) -> Iterator[NodeRunner]:
    """A runner for up to `capacity` nodes at a time."""
    base, device = library(), _cpu_device()
    backend = base.ggml_backend_dev_init(device, None)
    setter = base.ggml_backend_reg_get_proc_address(
        base.ggml_backend_dev_backend_reg(device), b"ggml_backend_set_n_threads"
    )
    ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int)(setter)(backend, thread_count())
    context = base.ggml_init(ggml.InitParams(base.ggml_graph_overhead_custom(capacity, False), None, True))
    try:
        yield NodeRunner(backend, base.ggml_new_graph_custom(context, capacity, False))
    finally:
        base.ggml_free(context)
        base.ggml_backend_free(backend)


def _cpu_device() -> int:
    folder = ggml.library_folder()
    suffix = {"win32": ".dll", "darwin": ".dylib"}.get(sys.platform, ".so")
    registry = ctypes.CDLL(str(next(folder.glob(f"*ggml{suffix}"))))
    registry.ggml_backend_dev_by_type.restype = ctypes.c_void_p
    return registry.ggml_backend_dev_by_type(_CPU_DEVICE)
