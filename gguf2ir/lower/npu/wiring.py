"""The NPU pipeline runs like blocks of ops as one function, and fails to load if their connections differ.

It compares only ops and shapes. A Reshape that changes nothing ends a block, or gives it an input of its own.
"""

from collections import defaultdict

from gguf2ir.graph import ops
from gguf2ir.graph.nodes import Node
from gguf2ir.lower.tensors import Value, rank_of, reshape


class Wiring:
    def __init__(self, nodes: list[Node]) -> None:
        readers: dict[Node, list[Node]] = defaultdict(list)
        for node in nodes:
            for source in node.inputs:
                readers[source].append(node)
        self._copies: dict[Node, Value | None] = {node: None for node, own in readers.items() if _fans_out(node, own)}
        self._apart = set(filter(_starts_from_constant, nodes))

    def operand(self, source: Node, value: Value) -> Value:
        """For one reader of `source`. It copies the last copy, as the pipeline would merge those of one value."""
        if source not in self._copies or rank_of(value) != len(source.shape) + 2:
            return value
        last = self._copies[source]
        self._copies[source] = copy = unchanged(value if last is None else last)
        return copy

    def result(self, node: Node, value: Value) -> Value:
        return unchanged(value) if node in self._apart else value


def unchanged(value: Value) -> Value:
    return reshape(value, (0,) * rank_of(value))


def _is_embedding(node: Node) -> bool:
    return isinstance(node.op, ops.Lookup) or node.op == ops.Input("inputs_embeds")


def _fans_out(node: Node, readers: list[Node]) -> bool:
    """Streams that all begin as the embeddings are one input to the first block, and several to each other one."""
    return (
        _is_embedding(node) and sum(each.op == ops.Binary("mul") and each.shape == node.shape for each in readers) > 2
    )


def _starts_from_constant(node: Node) -> bool:
    """For one token, the constant has the shape of the activations that later blocks add there."""
    is_sum = node.op == ops.Binary("add")
    return is_sum and any(map(_is_embedding, node.inputs)) and not all(each.per_token for each in node.inputs)
