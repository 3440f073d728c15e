"""64-bit hashes of n-grams, in the 32-bit integers that the plugins have."""

from functools import reduce
from itertools import accumulate

import numpy as np
import openvino as ov
import openvino.opset13 as opset

from gguf2ir.graph import ops
from gguf2ir.graph.nodes import Node
from gguf2ir.lower.context import Context, lower_op
from gguf2ir.lower.tensors import Value, cut, ints, reshape

_BYTES = 8


@lower_op.register
def _hashed_rows(op: ops.HashedRows, node: Node, context: Context) -> Value:
    """The CPU divides and reduces integers as floats. So remainders are looked up for each byte, and added up."""
    length, count = node.inputs[0].shape[0], len(op.sizes)
    numbers = opset.bitwise_xor(*(opset.convert(context.aligned(x, node.inputs[0]), ov.Type.i32) for x in node.inputs))
    _, *hashes = accumulate((cut(numbers, 2, back, back + 1) for back in range(length)), opset.bitwise_xor)
    by_id = opset.concat([each for each in hashes for _ in range(count // len(hashes))], 2)
    remainders = [[[(byte << 8 * place) % size for byte in range(256)] for place in range(_BYTES)] for size in op.sizes]
    starts = 256 * np.arange(count * _BYTES).reshape(count, _BYTES)
    parts = opset.gather(np.array(remainders, np.int32).ravel(), opset.add(by_id, _integers(starts)), ints(0))
    total = reduce(opset.add, (cut(parts, 3, place, place + 1) for place in range(_BYTES)))
    sizes, offsets = (np.array(each)[:, None] for each in (op.sizes, op.offsets))
    is_reached = opset.greater_equal(opset.subtract(total, _integers(sizes * np.arange(1, _BYTES))), _integers(0))
    quotients = opset.reduce_sum(opset.convert(is_reached, ov.Type.i32), ints([3]), keep_dims=True)
    ids = opset.add(opset.subtract(total, opset.multiply(quotients, _integers(sizes))), _integers(offsets))
    return reshape(ids, (0, 0, count))


def _integers(values: np.ndarray | int) -> Value:
    return ov.op.Constant(np.array(values, np.int32, ndmin=4))
