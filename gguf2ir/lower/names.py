"""What each weight matrix does, and the Hugging Face name under which LoRA adapters look for its MatMul."""

import re
from functools import cache

import numpy as np

from gguf2ir.graph import ops
from gguf2ir.graph.nodes import Graph, Node
from gguf2ir.source import GgufModel
from gguf2ir.source.converters import QUERIES_AND_KEYS, module_of, treatment_of
from gguf2ir.weights import Matrix, Role

# GGUF's tensor names are the same for all architectures. The first match counts.
_ROLES = {
    "ffn_gate_inp": Role.router,
    "ffn_": Role.feed_forward,
    "attn_": Role.attention,
    "ssm_": Role.attention,
    "shortconv": Role.attention,
}
_ENCODER = ("v.", "mm.")
_LAYER_TENSOR = re.compile(r"blk\.(\d+)\.(.+?)(\.weight)?")


class Names:
    def __init__(self, graph: Graph, nodes: list[Node], model: GgufModel) -> None:
        self._model = model
        self._adaptable = _matrices_as_in_checkpoint(nodes, model)
        self.head = _head(graph.output) if graph.task == "text-generation" and "logits" in graph.outputs else None

    def matrix(self, rows: ops.Rows, role: Role | None = None) -> Matrix:
        if rows.tensor.startswith(_ENCODER):
            role = Role.encoder
        elif role is None:
            kind = match[2] if (match := _LAYER_TENSOR.fullmatch(rows.tensor)) else ""
            role = next((role for prefix, role in _ROLES.items() if kind.startswith(prefix)), Role.other)
        return Matrix(rows.tensor, role, rows.order)

    def product(self, tensor: str) -> str:
        """The NPU pipeline finds an adapter's states by this ending."""
        return f"{self._module(tensor)}/MatMul"

    def _module(self, tensor: str) -> str:
        """Where an adapter might fit wrongly, the GGUF's own name: GenAI then warns that it left a tensor unused."""
        match = _LAYER_TENSOR.fullmatch(tensor)
        if not match:
            return tensor.removesuffix(".weight")
        layer, kind = match[1], match[2]
        module = module_of(self._model, layer, kind) if tensor in self._adaptable else None
        return f"model.layers.{layer}.{module or kind}"


def _head(node: Node) -> Node | None:
    while not isinstance(node.op, ops.Linear):
        if not node.inputs:
            return None
        node = node.inputs[0]
    return node


def _matrices_as_in_checkpoint(nodes: list[Node], model: GgufModel) -> set[str]:
    """Those known to equal, row for row, the matrices of the checkpoint that a PEFT adapter fits.

    The converter may have moved or scaled rows, as `converters.toml` tells, and `deinterleave_rope` may move them too.
    """
    treatment = treatment_of(model)
    if treatment is None:
        return set()
    head_sizes = {node.inputs[0].shape[-1] for node in nodes if isinstance(node.op, ops.KeyValues)}

    def fits(matrix: ops.Rows) -> bool:
        if treatment == "copied" or not matrix.tensor.endswith(QUERIES_AND_KEYS):
            return matrix.order is None
        height = model.tensors[matrix.tensor].shape[0]
        return treatment == "interleaved" and any(matrix.order == _halves_apart(height, size) for size in head_sizes)

    matrices = [node.op.matrix for node in nodes if isinstance(node.op, ops.Linear)]
    return {matrix.tensor for matrix in matrices} - {matrix.tensor for matrix in matrices if not fits(matrix)}


@cache
def _halves_apart(height: int, head_size: int) -> tuple[int, ...]:
    """The order of rows that undoes the converter's interleaving; none if they are not whole heads."""
    if height % head_size or head_size % 2:
        return ()
    return tuple(np.arange(height).reshape(-1, head_size // 2, 2).swapaxes(1, 2).ravel().tolist())
