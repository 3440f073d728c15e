"""Records the graph that llama.cpp builds for a batch, without computing it. Runs in the child process."""

import ctypes
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from gguf2ir import late
from gguf2ir.ggml.abi import FLAG_INPUT, FLAG_OUTPUT, name_of, op_name, tensor_at
from gguf2ir.ggml.callback import NodeLister
from gguf2ir.ggml.types import type_traits
from gguf2ir.results import Task
from gguf2ir.trace.traces import Leaf, Probe, Trace, TracedTensor

if TYPE_CHECKING:
    from gguf2ir.llama.session import Context, Session

_INPUT_TYPES = {"F32": np.float32, "F16": np.float16, "I32": np.int32, "I64": np.int64}
_SEQUENCE, _SPARE_SEQUENCE = 0, 1
_BATCH_SIZE = 16  # Holds any probe. llama.cpp aborts on pooling unless the two sequences can share it evenly.


def record(session: "Session", probes: Sequence[Probe], weights: frozenset[str], task: Task) -> list[Trace]:
    ll = late.llama_cpp
    cells = max(256, 2 * max(len(probe.keys) for probe in probes))  # Some caches give each sequence half.
    settings = {"n_ctx": cells, "n_batch": _BATCH_SIZE, "n_ubatch": _BATCH_SIZE, "n_seq_max": 2, "kv_unified": True}
    settings |= {"flash_attn_type": ll.LLAMA_FLASH_ATTN_TYPE_ENABLED, "embeddings": task != "text-generation"}
    if task == "rerank":  # Most rerankers state no pooling, and llama.cpp would leave their heads out.
        settings["pooling_type"] = ll.LLAMA_POOLING_TYPE_RANK
    if probes[0].batch == "mtp":
        settings["ctx_type"] = ll.LLAMA_CONTEXT_TYPE_MTP
    traces = []
    with session.context(lister := NodeLister(), threads=1, adapted=False, **settings) as context:
        for probe in probes:
            context.clear()
            cached = probe.cached if context.memory else ()
            if probe.has_whole_past and probe.batch == "text":
                for start in range(0, len(cached), _BATCH_SIZE):
                    context.decode(np.zeros((1, min(_BATCH_SIZE, len(cached) - start)), np.int32), start, _SEQUENCE)
            else:
                for position in cached:
                    _plant(context, position, ll.llama_model_n_embd(session.model) * (probe.batch == "mtp"))
            if probe.batch == "text":
                context.decode(np.array([probe.tokens]), probe.start, _SEQUENCE)
            elif probe.batch in ("eagle3", "mtp"):
                context.process_rows(probe.embeddings(ll.llama_model_n_embd(session.model)), probe.tokens, probe.start)
            else:
                ll.llama_set_causal_attn(context.handle, probe.batch == "image")
                context.decode_embeddings(
                    probe.embeddings(ll.llama_model_n_embd_inp(session.model)), probe.position_rows
                )
            traces.append(Trace(replace(probe, cached=cached), *read_graph(lister.nodes, weights)))
    return traces


def layer_input_names(session: "Session", layers: Sequence[int]) -> list[str]:
    """Of the tensors that llama.cpp gives a draft head as the inputs of these layers. It marks them as outputs."""
    ll = late.llama_cpp

    def outputs(marked: Sequence[int]) -> list[str]:
        settings = {"n_ctx": 256, "n_batch": _BATCH_SIZE, "n_ubatch": _BATCH_SIZE}
        with session.context(lister := NodeLister(), threads=1, adapted=False, **settings) as context:
            for layer in marked:
                ll.llama_set_embeddings_layer_inp(context.handle, layer, True)
            context.decode(np.zeros((1, 2), np.int32))
            return [name_of(node) for node in lister.nodes if tensor_at(node).flags & FLAG_OUTPUT]

    usual = outputs(())
    return [next((name for name in outputs([layer]) if name not in usual), "") for layer in layers]


def _plant(context: "Context", position: int, state_width: int) -> None:
    """A sequence must grow one position at a time, but an empty one may start anywhere and be copied over."""
    ll = late.llama_cpp
    if state_width:
        context.process_rows(np.zeros((1, state_width)), [0], position, _SPARE_SEQUENCE)
    else:
        context.decode(np.zeros((1, 1), np.int32), position, _SPARE_SEQUENCE)
    ll.llama_memory_seq_cp(context.memory, _SPARE_SEQUENCE, _SEQUENCE, -1, -1)
    ll.llama_memory_seq_rm(context.memory, _SPARE_SEQUENCE, -1, -1)


def _may_be_rotation(tensor: TracedTensor) -> bool:
    """llama.cpp keeps the Hadamard matrices for an indexer's keys beside its caches."""
    size = tensor.sizes[0]
    return tensor.op == Leaf.CACHE and tensor.dtype == "F32" and tensor.sizes == (size, size, 1, 1) and size <= 1024


def read_graph(nodes: Iterable[int], weights: frozenset[str]) -> tuple[list[TracedTensor], dict[int, np.ndarray]]:
    """Every tensor that the nodes need, each after its sources, and the values of the inputs among them."""
    tensors: list[TracedTensor] = []
    inputs: dict[int, np.ndarray] = {}
    indices: dict[int, int] = {}  # Names repeat or are missing, so tensors are known by address.

    def index_of(address: int) -> int:
        if address in indices:
            return indices[address]
        raw, name = tensor_at(address), name_of(address)
        traits, links = type_traits(raw.type), raw.src[:]
        if raw.op:
            op = op_name(address)
        else:
            op = Leaf.WEIGHT if name in weights else Leaf.INPUT if raw.flags & FLAG_INPUT else Leaf.CACHE
        while links and not links[-1]:
            links.pop()
        inner, *outer = (stride // traits.block_bytes for stride in raw.nb[:])
        tensor = TracedTensor(
            op=op,
            name=name,
            dtype=traits.name,
            sizes=tuple(raw.ne[:]),
            strides=(inner, *(stride * traits.block_size for stride in outer)),
            params=bytes(raw.op_params),
            sources=tuple(None if link in (None, address) else index_of(link) for link in links),
            base=index_of(raw.view_src) if raw.view_src else None,
            offset=raw.view_offs // traits.block_bytes * traits.block_size,
            is_output=bool(raw.flags & FLAG_OUTPUT),
        )
        indices[address] = len(tensors)
        if (op == Leaf.INPUT or _may_be_rotation(tensor)) and raw.data and tensor.dtype in _INPUT_TYPES:
            content = ctypes.string_at(raw.data, math.prod(tensor.sizes) * traits.block_bytes)
            inputs[len(tensors)] = np.frombuffer(content, _INPUT_TYPES[tensor.dtype]).reshape(tensor.sizes[::-1])
        tensors.append(tensor)
        return indices[address]

    for node in nodes:
        index_of(node)
    return tensors, inputs
