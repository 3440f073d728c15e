"""Recurrences over chunks of tokens.

The NPU's compiler unrolls a Loop token by token, which takes minutes for each layer. So a state space model becomes
matrix products. Each of its decays is the exponential of a sum of terms of one sign, so 16 bits lose little.
For a delta net with one decay a head the compiler has a kernel, but not the memory to give it a whole prompt.
"""

from functools import cached_property

import openvino.opset13 as opset

from gguf2ir.lower.inputs import Inputs
from gguf2ir.lower.tensors import FLOAT_MAX, Value, cut, ints, output_of, reshape, size_along, transpose, unsqueeze

STATE_SPACE_CHUNK = 256
_KERNEL_ROWS = 2048  # tokens times heads that the delta net's kernel fits into the memory of platform 3720
_LEAST_LOG_DECAY = -60.0  # As good as zero, and a chunk's sum stays finite in 16 bits.


class Chunks:
    """The T new tokens as n chunks of C. A lone token is a chunk of one."""

    def __init__(self, inputs: Inputs, most: int, least: int = 1) -> None:
        self._tokens = size_along(inputs.new_tokens, 1)
        self.size = opset.maximum(opset.minimum(self._tokens, ints([most])), ints([least]))
        self.count = opset.divide(opset.add(self._tokens, ints([most - 1])), ints([most]))

    @cached_property
    def within(self) -> "Decays":
        return Decays(self.size)

    @cached_property
    def between(self) -> "Decays":
        """Among the past and the n chunks."""
        return Decays(opset.add(self.count, ints([1])))

    def split(self, x: Value) -> Value:
        """[B, T, H, S] -> [B·n, H, C, S], filled up with zeros."""
        return transpose(self.apart(x), (0, 2, 1, 3))

    def apart(self, x: Value) -> Value:
        """[B, T, H, S] -> [B·n, C, H, S], filled up with zeros."""
        return self._shaped(self.stacked(x), [-1], self.size, last_two(x))

    def join(self, x: Value) -> Value:
        """The reverse."""
        return self.unstacked(transpose(x, (0, 2, 1, 3)))

    def stacked(self, x: Value) -> Value:
        """[B, T, H, S] -> [B, n, C, H, S], filled up with zeros."""
        filled = opset.pad(x, ints([0] * 4), self._filling, "constant")
        return self._shaped(filled, [-1], self.count, self.size, last_two(x))

    def unstacked(self, x: Value) -> Value:
        return cut(self._shaped(x, [-1], opset.multiply(self.count, self.size), last_two(x)), 1, 0, self._tokens)

    def by_sequence(self, x: Value, heads: int, size: int) -> Value:
        """[B·n, H, ...] -> [B, H, n, size]."""
        return transpose(self._shaped(x, [-1], self.count, [heads, size]), (0, 2, 1, 3))

    def in_turn(self, x: Value) -> Value:
        """[B·n, ., ., .] -> [B, n, ., ., .], for a loop over the chunks."""
        return self._shaped(x, [-1], self.count, size_along(x, 1, 2, 3))

    @cached_property
    def _filling(self) -> Value:
        missing = opset.subtract(opset.multiply(self.count, self.size), self._tokens)
        return opset.concat([ints([0]), missing, ints([0, 0])], 0)

    @staticmethod
    def _shaped(x: Value, *sizes: Value | list[int]) -> Value:
        parts = [ints(part) if isinstance(part, list) else part for part in sizes]
        return opset.reshape(x, opset.concat(parts, 0), special_zero=False)


class Decays:
    """What a run of steps does to that which entered before them."""

    def __init__(self, size: Value) -> None:
        places = opset.range(ints(0), opset.squeeze(size, ints(0)), ints(1), "i64")
        row, column = unsqueeze(places, (0, 1, 3)), unsqueeze(places, (0, 1, 2))
        self.up_to, self.before = (
            opset.convert(compare(column, row), "f32") for compare in (opset.less_equal, opset.less)
        )

    def pairwise(self, log_decays: Value) -> Value:
        """[., ., 1, C] -> [., ., C, C]: what is left at step i of what entered at step j, and zero for j > i."""
        sums = opset.matmul(opset.multiply(log_decays, self.up_to), self.before, False, False)
        return opset.multiply(opset.exp(sums), self.up_to)


def state_space(
    chunks: Chunks, past: Value, log_decay: Value, x: Value, write: Value, read: Value
) -> tuple[Value, Value]:
    """state = state · decay + x ⊗ write, output = state · read. Gives the last state and all outputs.

    The state is [B, H, P, N]. The others are [B, T, H, size], with sizes 1, P, N and N.
    """
    (heads, size), (_, width) = last_two(x), last_two(write)
    log_decay, x, write, read = map(chunks.split, (bounded(log_decay), x, write, read))
    log_decay = transpose(log_decay, (0, 1, 3, 2))
    decays = chunks.within.pairwise(log_decay)
    outputs = opset.matmul(opset.multiply(opset.matmul(read, write, False, True), decays), x, False, False)

    added = opset.matmul(opset.multiply(transpose(x, (0, 1, 3, 2)), cut(decays, 2, -1)), write, False, False)
    entering = opset.concat([reshape(past, (0, 0, 1, -1)), chunks.by_sequence(added, heads, size * width)], 2)
    since_start = opset.matmul(log_decay, chunks.within.up_to, False, True)
    totals = transpose(chunks.by_sequence(bounded(cut(since_start, 3, -1)), heads, 1), (0, 1, 3, 2))
    totals = opset.pad(totals, ints([0, 0, 0, 1]), ints([0] * 4), "constant")
    states = opset.matmul(chunks.between.pairwise(totals), entering, False, False)

    at_start = reshape(transpose(cut(states, 2, 0, -1), (0, 2, 1, 3)), (-1, heads, size, width))
    recalled = opset.matmul(read, at_start, False, True)
    outputs = opset.add(outputs, opset.multiply(recalled, transpose(opset.exp(since_start), (0, 1, 3, 2))))
    return reshape(cut(states, 2, -1), (0, 0, size, width)), chunks.join(outputs)


def chunks_for_kernel(inputs: Inputs, heads: int) -> Chunks:
    """For a delta net. On platform 3720, its kernel also fails to compile for one token of two heads."""
    return Chunks(
        inputs, most=min(2 ** max((_KERNEL_ROWS // heads).bit_length() - 1, 1), 128), least=2 if heads == 2 else 1
    )


def bounded(log_decay: Value) -> Value:
    return opset.clamp(log_decay, _LEAST_LOG_DECAY, FLOAT_MAX)


def last_two(x: Value) -> list[int]:
    return [size.get_length() for size in list(output_of(x).get_partial_shape())[-2:]]
