"""Chunked attention as a sliding window, which PagedAttention knows.

A window as long as a chunk shows only a token's own chunk and the one before. Keys get extra features that mark their
chunk as even or odd, and a query's extra features push the score of the other kind far down. In its own chunk, a query
takes the difference of two zeros, which stays zero however the cache rounds them.
"""

from dataclasses import replace

import numpy as np
import openvino.opset13 as opset

from gguf2ir.graph import ops
from gguf2ir.lower.inputs import Inputs
from gguf2ir.lower.tensors import Value, floats, ints

_FEATURES = 16  # Four are used. A GPU needs a multiple of this.
_MARK = 4  # about as large as a key's own features, with which it shares its scale in a quantized cache
_PUSH = 4096  # Times the mark, it still fits 16 bits.
_KEYS = np.array([[1, 0, 0, 0], [0, 0, 1, 0]]) * _MARK
_QUERIES = np.array([[0, 0, -1, 1], [-1, 1, 0, 0]]) * _PUSH


def as_window(op: ops.Attention) -> ops.Attention:
    return replace(op, mask=replace(op.mask, chunk=None, window=op.mask.chunk))


def marked(x: Value, heads: int, chunk: int, inputs: Inputs, *, are_keys: bool) -> Value:
    """[B, T, heads, size] -> the same with the extra features."""
    number = opset.divide(inputs.positions, ints([[chunk]]))
    parity = opset.subtract(number, opset.multiply(opset.divide(number, ints([[2]])), ints([[2]])))
    table = np.zeros((2, heads, _FEATURES))
    table[..., :4] = (_KEYS if are_keys else _QUERIES)[:, None]
    return opset.concat([x, opset.gather(floats(table), parity, ints(0))], 3)
