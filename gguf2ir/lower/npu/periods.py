"""Keeps the layers of a hybrid model apart in the NPU pipeline.

The pipeline would make one part of a whole period, such as three recurrent layers and one of attention, and compile
most of it again for the model's two ends. The compiler's time grows much faster than a part's size.
"""

from itertools import islice, permutations
from string import ascii_letters

import openvino.opset13 as opset

from gguf2ir.graph import ops
from gguf2ir.graph.nodes import Node, count_readers
from gguf2ir.lower.tensors import Value, floats, rank_of

_WIDE = 1024  # Narrower layers compile quickly, and would lose more by the calls of further parts.


def boundaries(nodes: list[Node]) -> dict[Node, int]:
    """The residual stream between the layers, numbered. Empty for other models."""
    if not {ops.Attention, ops.CausalConv} <= {type(node.op) for node in nodes}:
        return {}
    readers, normalized, starts = count_readers(nodes), list[Node](), list[Node]()
    for node in nodes:
        if isinstance(node.op, ops.Normalize) and len(node.shape) == 1 and node.size >= _WIDE:
            normalized.append(node.inputs[0])
        elif isinstance(node.op, ops.Attention | ops.CausalConv):
            starts += [each for each in normalized if readers[each] > 1][-1:]
    # The CPU plugin fails to remove an Einsum after an op with several outputs, which a Slice may become.
    streams = [node for node in dict.fromkeys(starts + normalized[-1:]) if isinstance(node.op, ops.Binary | ops.Affine)]
    return {node: number for number, node in enumerate(streams)}


def like_no_other(value: Value, number: int) -> Value:
    """The same values, NaN included, from ops that join no repeated block: each number has letters of its own."""
    axes = "".join(next(islice(permutations(ascii_letters, rank_of(value)), number, None)))
    entered = opset.einsum([value], f"{axes}->{axes}")
    # Plugins remove these Einsums, and a part that is left with no op gives garbage. They keep a PRelu.
    return opset.einsum([opset.prelu(entered, floats([1]))], f"{axes}->{axes}")
