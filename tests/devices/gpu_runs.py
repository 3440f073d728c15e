"""The requests that an export is given on the GPU plugin. These functions are for `on_gpu`."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import openvino as ov
from openvino._offline_transformations import paged_attention_transformation

STEPS = 3  # how many of a row's last tokens are fed one at a time
_SHORT = 5
_BLOCK_SIZE = 16  # tokens in a block of PagedAttention's cache, on the GPU
_CACHES = ("key_cache.", "value_cache.")


@dataclass(frozen=True)
class Answers:
    logits: dict[str, tuple[int, np.ndarray]]  # by request: which row it was, and its first tokens' logits
    layers: Counter[str]  # the kinds of node that the plugin made


def stateful(model: Path, rows: Sequence[np.ndarray]) -> Answers:
    """Two rows of one length. A request follows another of its shape, as the plugin then reuses the most."""
    compiled = ov.Core().compile_model(model, "GPU")
    request, (first, second) = compiled.create_infer_request(), rows
    logits = {"first": (0, _feed(request, [first[:_SHORT]], steps=0)[0])}
    logits["after a reset"] = 1, _feed(request, [second[: _SHORT + STEPS]], STEPS)[0]
    whole, padded = _feed(request, [first, second[:-5]], STEPS)
    return Answers(logits | {"in a batch": (0, whole), "padded": (1, padded)}, _layers(compiled))


def _feed(request: ov.InferRequest, rows: Sequence[np.ndarray], steps: int) -> list[np.ndarray]:
    length = max(map(len, rows))
    ids = np.array([np.pad(row, (length - len(row), 0)) for row in rows])
    mask = np.array([np.pad(np.ones_like(row), (length - len(row), 0)) for row in rows])
    positions, beams = np.maximum(mask.cumsum(axis=1) - 1, 0), np.arange(len(rows), dtype=np.int32)
    request.reset_state()
    ends = range(length - steps, length + 1)
    pieces = [
        request.infer(
            {
                "input_ids": ids[:, start:end].copy(),
                "attention_mask": mask[:, :end].copy(),
                "position_ids": positions[:, start:end].copy(),
                "beam_idx": beams,
            }
        )[0]
        for start, end in zip([0, *ends], ends, strict=False)
    ]
    return [logits[-len(row) :] for logits, row in zip(np.concatenate(pieces, axis=1), rows, strict=True)]


def paged(model: Path, rows: Sequence[np.ndarray]) -> Answers:
    """The first row in two chunks and then in steps, for each of which PagedAttention has its own kernels."""
    core, row = ov.Core(), rows[0]
    graph = core.read_model(model)
    paged_attention_transformation(graph)
    compiled = core.compile_model(graph, "GPU")
    request, ports = compiled.create_infer_request(), {port.any_name: port for port in compiled.inputs}
    for name, port in ports.items():
        if name.startswith(_CACHES) or "_state_table." in name:
            blocks = _blocks(len(row)) if name.startswith(_CACHES) else 1
            shape = ov.Shape([blocks, *(size.get_length() for size in port.partial_shape[1:])])
            zeros = ov.Tensor(port.element_type, shape)
            zeros.data[...] = 0
            table = core.get_default_context("GPU").create_tensor(port.element_type, shape, {})
            table.copy_from(zeros)
            request.set_tensor(name, table)
    pieces, ends = [], [(len(row) - STEPS) // 2, *range(len(row) - STEPS, len(row) + 1)]
    for past, end in zip([0, *ends], ends, strict=False):
        inputs = {
            "input_ids": row[past:end],
            "position_ids": range(past, end),
            "max_context_len": end,
            "past_lens": [past],
            "subsequence_begins": [0, end - past],
            "block_indices": range(_blocks(end)),
            "block_indices_begins": [0, _blocks(end)],
            "la.block_indices": [0, 0],
            "la.block_indices_begins": [0, 2],
            "la.past_lens": [past],
            "la.cache_interval": [len(row)],
        }
        for name in inputs.keys() & ports.keys():
            request.set_tensor(name, ov.Tensor(np.array(inputs[name], ports[name].element_type.to_dtype())))
        pieces.append(request.infer()[0][:, 0])
    return Answers({"PagedAttention": (0, np.concatenate(pieces))}, _layers(compiled))


def greedy_tokens(folder: Path, prompts: Sequence[np.ndarray], count: int) -> list[list[int]]:
    """From one LLMPipeline with GenAI's defaults."""
    import openvino_genai as genai

    pipeline, settings = genai.LLMPipeline(folder, "GPU"), genai.GenerationConfig(max_new_tokens=count, ignore_eos=True)
    return [pipeline.generate(ov.Tensor(prompt[None].copy()), settings).tokens[0] for prompt in prompts]


def unsupported(model: Path, with_paged_attention: bool) -> list[str]:
    """Runs the plugin's transformations, and builds nothing. Gives the kinds of op that it would not take."""
    core = ov.Core()
    graph = core.read_model(model)
    if with_paged_attention:
        paged_attention_transformation(graph)
    taken = core.query_model(graph, "GPU")
    return sorted({node.get_type_name() for node in graph.get_ops() if node.get_friendly_name() not in taken})


def _blocks(tokens: int) -> int:
    return -(-tokens // _BLOCK_SIZE)


def _layers(compiled: ov.CompiledModel) -> Counter[str]:
    return Counter(node.get_rt_info()["layerType"].astype(str) for node in compiled.get_runtime_model().get_ops())
