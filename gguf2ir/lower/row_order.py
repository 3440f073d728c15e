"""Which query and key matrices may have their rows in another order than the checkpoint that a PEFT adapter fits.

A GGUF does not record whether its converter moved them. Converters do so for checkpoints with Llama's attention, to
turn half-split RoPE into the interleaved kind, and `deinterleave_rope` moves them back. Other checkpoints with
interleaved RoPE were trained that way, so for them that pass breaks the order.
"""

from collections import Counter

from gguf2ir.graph import ops
from gguf2ir.graph.nodes import Graph, Node


def matrices_in_doubt(graph: Graph) -> set[str]:
    nodes = graph.nodes()
    matrices = [node.op.matrix for node in nodes if isinstance(node.op, ops.Linear)]
    if not any(isinstance(node.op, ops.Rope) for node in nodes):  # Converters move the rows even if RoPE is off.
        return {matrix.tensor for matrix in matrices if matrix.tensor.endswith((".attn_q.weight", ".attn_k.weight"))}
    readers = graph.count_readers()
    if all(_is_like_llama(node, readers) for node in nodes if isinstance(node.op, ops.Attention)):
        return set()
    return {matrix.tensor for matrix in matrices if matrix.order}


def _is_like_llama(attention: Node, readers: Counter[Node]) -> bool:
    """Keys are a projection, at most biased and turned as whole heads, of an input that only Q, K and V read."""
    assert isinstance(attention.op, ops.Attention)
    keys = attention.inputs[1].inputs[0]
    if isinstance(keys.op, ops.Rope) and 2 * len(keys.op.frequencies) == keys.shape[-1]:
        keys = keys.inputs[0]
    while isinstance(keys.op, ops.Reshape) or keys.op == ops.Binary("add"):
        keys = keys.inputs[0]
    return isinstance(keys.op, ops.Linear) and readers[keys.inputs[0]] == 3 and not attention.op.mask.chunk
