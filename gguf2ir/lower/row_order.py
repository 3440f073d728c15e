"""Which of the export's matrices are known to be those of the checkpoint that a PEFT adapter fits, row for row.

The converter may have moved or scaled rows, which `converters.toml` tells, and `deinterleave_rope` may move them again.
"""

import tomllib
from functools import cache
from pathlib import Path

import numpy as np

from gguf2ir.graph import ops
from gguf2ir.graph.nodes import Graph
from gguf2ir.source import GgufModel

_QUERIES_AND_KEYS = (".attn_q.weight", ".attn_k.weight", ".attn_qkv.weight")
_ROTATED_BASIS = "prism.hadamard.version"


def matrices_as_in_checkpoint(graph: Graph, model: GgufModel) -> set[str]:
    treatment = _treatments().get(model.architecture)
    if treatment is None or _ROTATED_BASIS in model.metadata:
        return set()
    nodes = graph.nodes()
    head_sizes = {node.inputs[0].shape[-1] for node in nodes if isinstance(node.op, ops.KeyValues)}

    def fits(matrix: ops.Rows) -> bool:
        if treatment == "copied" or not matrix.tensor.endswith(_QUERIES_AND_KEYS):
            return matrix.order is None
        height = model.tensors[matrix.tensor].shape[0]
        return treatment == "interleaved" and any(matrix.order == _halves_apart(height, size) for size in head_sizes)

    matrices = [node.op.matrix for node in nodes if isinstance(node.op, ops.Linear)]
    return {matrix.tensor for matrix in matrices} - {matrix.tensor for matrix in matrices if not fits(matrix)}


@cache
def _treatments() -> dict[str, str]:
    table = tomllib.loads(Path(__file__).with_name("converters.toml").read_text("utf-8"))
    return {architecture: treatment for treatment, architectures in table.items() for architecture in architectures}


@cache
def _halves_apart(height: int, head_size: int) -> tuple[int, ...]:
    """The order of rows that undoes the converter's interleaving; none if they are not whole heads."""
    if height % head_size or head_size % 2:
        return ()
    return tuple(np.arange(height).reshape(-1, head_size // 2, 2).swapaxes(1, 2).ravel().tolist())
