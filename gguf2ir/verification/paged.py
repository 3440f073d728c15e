"""Logits from PagedAttention, of which GenAI's pipeline shows only the tokens. This runs in the worker."""

from collections.abc import Callable

import numpy as np
import openvino as ov
from openvino._offline_transformations import paged_attention_transformation

from gguf2ir.verification.setups import Setup

_BLOCK_SIZE = 32  # tokens, on the CPU
_CACHES = ("key_cache.", "value_cache.")


def paged_feed(model: ov.Model, setup: Setup, length: int) -> Callable[[np.ndarray, int], np.ndarray]:
    """Does the scheduler's work for one sequence of up to `length` tokens, whose blocks simply lie in order."""
    paged_attention_transformation(model)
    request = ov.Core().compile_model(model, setup.plugin, setup.properties).create_infer_request()
    ports = {port.any_name: port for port in request.model_inputs}
    tables = []
    for name, port in ports.items():
        if name.startswith(_CACHES) or "_state_table." in name:
            blocks = -(-length // _BLOCK_SIZE) if name.startswith(_CACHES) else 1
            tables.append(ov.Tensor(port.element_type, [blocks, *(x.get_length() for x in port.partial_shape[1:])]))
            request.set_tensor(name, tables[-1])

    def feed(tokens: np.ndarray, past: int) -> np.ndarray:
        end = past + len(tokens)
        blocks = -(-end // _BLOCK_SIZE)
        for table in tables if not past else ():
            table.data[...] = 0
        inputs = {
            "input_ids": tokens,
            "position_ids": range(past, end),
            "max_context_len": end,
            "past_lens": [past],
            "subsequence_begins": [0, len(tokens)],
            "block_indices": range(blocks),
            "block_indices_begins": [0, blocks],
            # Convolutions and recurrent layers read their state from one block, and write it back there.
            "la.block_indices": [0, 0],
            "la.block_indices_begins": [0, 2],
            "la.past_lens": [past],
            "la.cache_interval": [length],  # With 0, the state space kernel would write nothing back.
        }
        for name in inputs.keys() & ports.keys():
            request.set_tensor(name, ov.Tensor(np.array(inputs[name], ports[name].element_type.to_dtype())))
        return request.infer()[0][:, 0]

    return feed
