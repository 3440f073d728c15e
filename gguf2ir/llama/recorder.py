"""Records the graph that llama.cpp builds for a batch, without computing it. Runs in the child process."""

import ctypes
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import llama_cpp as ll
import numpy as np

from gguf2ir.errors import UnsupportedModelError
from gguf2ir.graph.nodes import Task
from gguf2ir.lift.traces import Leaf, Probe, Trace, TracedTensor
from gguf2ir.llama import ggml
from gguf2ir.llama.session import Session

_FIELDS = struct.Struct("@iP4q4Ni64si10PPNP64s")  # `ggml.Tensor` up to its name, read in one call for speed
_INPUT_TYPES = {"F32": np.float32, "F16": np.float16, "I32": np.int32, "I64": np.int64}
_SEQUENCE, _SPARE_SEQUENCE = 0, 1
_BATCH_SIZE = 16  # Holds any probe. llama.cpp aborts on pooling unless the two sequences can share it evenly.


class Recorder:
    """Sees each node through the evaluation callback, and switches it off so that no weight is read."""

    def __init__(self, session: Session, weights: frozenset[str]) -> None:
        self._session = session
        self._weights = weights
        self._nodes: list[int] = []
        self._callback = ll.ggml_backend_sched_eval_callback(self._see_node)
        self._context: Any = None

    @contextmanager
    def opened(self, task: Task) -> Iterator[Any]:
        params = ll.llama_context_default_params()
        params.n_ctx = 256
        params.n_batch = params.n_ubatch = _BATCH_SIZE
        params.n_seq_max, params.kv_unified = 2, True
        params.n_threads = params.n_threads_batch = 1
        params.flash_attn_type = ll.LLAMA_FLASH_ATTN_TYPE_ENABLED
        params.embeddings = task != "text-generation"
        if task == "rerank":  # Most rerankers state no pooling, and llama.cpp would leave their heads out.
            params.pooling_type = ll.LLAMA_POOLING_TYPE_RANK
        params.cb_eval = self._callback
        with self._session.context(params) as self._context:
            yield self._context

    def record(self, probe: Probe) -> Trace:
        memory = ll.llama_get_memory(self._context)
        if memory:
            ll.llama_memory_clear(memory, False)
            for position in probe.cached:
                self._plant(memory, position)
        else:
            probe = replace(probe, cached=())
        self._decode(probe.tokens, probe.start, _SEQUENCE)
        return self._read_graph(probe)

    def _plant(self, memory: Any, position: int) -> None:
        """A sequence must grow one position at a time, but an empty one may start anywhere and be copied over."""
        self._decode([0], position, _SPARE_SEQUENCE)
        ll.llama_memory_seq_cp(memory, _SPARE_SEQUENCE, _SEQUENCE, -1, -1)
        ll.llama_memory_seq_rm(memory, _SPARE_SEQUENCE, -1, -1)

    def _see_node(self, address: int, _ask: bool, _user_data: object) -> bool:
        node = ggml.Tensor.from_address(address)
        if node.flags & ggml.FLAG_COMPUTE:  # The rest are branches that this batch does not take.
            node.flags &= ~ggml.FLAG_COMPUTE
            self._nodes.append(address)
        return False

    def _decode(self, tokens: Sequence[int], start: int, sequence: int) -> None:
        batch = ll.llama_batch_init(len(tokens), 0, 1)
        batch.n_tokens = len(tokens)
        for index, token in enumerate(tokens):
            batch.token[index], batch.pos[index], batch.logits[index] = token, start + index, 1
            batch.n_seq_id[index], batch.seq_id[index][0] = 1, sequence
        self._nodes.clear()
        status = ll.llama_decode(self._context, batch)
        ll.llama_batch_free(batch)
        for address in self._nodes:  # llama.cpp reuses the graph for a batch of the same shape.
            ggml.Tensor.from_address(address).flags |= ggml.FLAG_COMPUTE
        if status:
            raise UnsupportedModelError(f"llama.cpp cannot run this model on text: {self._session.first_error()}.")

    def _read_graph(self, probe: Probe) -> Trace:
        trace = Trace(probe, [], {})
        indices: dict[int, int] = {}  # Names repeat or are missing, so tensors are known by address.

        def index_of(address: int) -> int:
            if address in indices:
                return indices[address]
            type_id, _, *fields = _FIELDS.unpack(ctypes.string_at(address, _FIELDS.size))
            op_id, params, flags, *links, base, offset, data, raw_name = fields[8:]
            name = raw_name.partition(b"\0")[0].decode(errors="replace")
            traits = ggml.type_traits(type_id)
            assert traits is not None
            if op_id:
                op = ggml.op_name(address)
            else:
                op = Leaf.WEIGHT if name in self._weights else Leaf.INPUT if flags & ggml.FLAG_INPUT else Leaf.CACHE
            while links and not links[-1]:
                links.pop()
            inner, *outer = (stride // traits.block_bytes for stride in fields[4:8])
            tensor = TracedTensor(
                op=op,
                name=name,
                dtype=traits.name,
                sizes=tuple(fields[:4]),
                strides=(inner, *(stride * traits.block_size for stride in outer)),
                params=params,
                sources=tuple(None if link in (0, address) else index_of(link) for link in links),
                base=index_of(base) if base else None,
                offset=offset // traits.block_bytes * traits.block_size,
                is_output=bool(flags & ggml.FLAG_OUTPUT),
            )
            indices[address] = len(trace.tensors)
            if op == Leaf.INPUT and data and tensor.dtype in _INPUT_TYPES:
                content = ctypes.string_at(data, int(np.prod(tensor.sizes)) * traits.block_bytes)
                values = np.frombuffer(content, _INPUT_TYPES[tensor.dtype])
                trace.inputs[len(trace.tensors)] = values.reshape(tensor.sizes[::-1])
            trace.tensors.append(tensor)
            return indices[address]

        for node in self._nodes:
            index_of(node)
        return trace
