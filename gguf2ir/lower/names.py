"""What each weight matrix does, and the Hugging Face name under which LoRA adapters look for its MatMul."""

import re
import tomllib
from functools import cache
from pathlib import Path

import numpy as np

from gguf2ir.graph import ops
from gguf2ir.graph.nodes import Graph, Node
from gguf2ir.source import GgufModel
from gguf2ir.weights import Matrix, Role

_MODULES = {
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_qkv": "self_attn.qkv_proj",
    "attn_output": "self_attn.o_proj",
    "attn_q_a": "self_attn.q_a_proj",
    "attn_q_b": "self_attn.q_b_proj",
    "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
    "attn_kv_b": "self_attn.kv_b_proj",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}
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
_QUERIES_AND_KEYS = (".attn_q.weight", ".attn_k.weight", ".attn_qkv.weight")
_ROTATED_BASIS = "prism.hadamard.version"


class Names:
    def __init__(self, graph: Graph, nodes: list[Node], model: GgufModel) -> None:
        self._tensors = model.tensors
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
        if tensor not in self._adaptable:
            return f"model.layers.{layer}.{kind}"
        down = self._tensors.get(f"blk.{layer}.ffn_down.weight")
        if kind == "ffn_up" and down and self._tensors[tensor].shape[0] == 2 * down.shape[-1]:
            return f"model.layers.{layer}.mlp.gate_up_proj"
        return f"model.layers.{layer}.{_MODULES.get(kind, kind)}"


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
    treatment = _treatments().get(model.architecture)
    if treatment is None or _ROTATED_BASIS in model.metadata:
        return set()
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
