"""Recurrences with a decay for each channel, as in Mamba 1 and Kimi's delta net, over chunks of tokens.

The NPU's compiler unrolls a Loop, so none here runs more than 32 times for a prompt of 1,024 tokens.
As in `scans`, each decay is the exponential of a sum of terms of one sign, so nothing overflows 16 bits.
"""

import numpy as np
import openvino.opset13 as opset

from gguf2ir.lower.inputs import Inputs
from gguf2ir.lower.loops import scan
from gguf2ir.lower.npu.scans import Chunks, bounded, last_two
from gguf2ir.lower.tensors import Value, cut, floats, ints, repeat_to, reshape, size_along, transpose, unsqueeze

STATE_SPACE_CHUNK = 32
_DELTA_NET_CHUNK = 64
_SWAP_FIRST_TWO, _SWAP_LAST_TWO = (1, 0, 2, 3), (0, 1, 3, 2)


def state_space(
    chunks: Chunks, past: Value, rates: Value, step: Value, x: Value, write: Value, read: Value
) -> tuple[Value, Value]:
    """state = state · exp(rates · step) + step · x ⊗ write, output = state · read. Gives the last state and outputs.

    The state is [B, H, 1, N] and `rates` [H, N]. `step` and `x` are [B, T, 1, H], and the others [B, T, N, 1].
    All chunks run side by side twice: from an empty state, to learn what each adds, and then from their true states.
    """
    heads, width = last_two(rates)
    rates = unsqueeze(transpose(rates, (1, 0)), (0, 1))
    # The compiler would also unroll a step's first axis, so the chunks lie on the second.
    step, x, write, read = (transpose(chunks.apart(each), _SWAP_FIRST_TWO) for each in (step, x, write, read))
    by_token = opset.exp(opset.multiply(rates, step)), opset.multiply(opset.multiply(step, x), write)
    whole = opset.exp(opset.multiply(rates, opset.reduce_sum(step, ints([0]), keep_dims=True)))
    added, _ = scan(_state_after, opset.broadcast(floats(0), opset.shape_of(whole)), by_token, axis=0)

    by_sequence = opset.concat([ints([-1]), chunks.count, ints([width, heads])], 0)
    by_chunk = [opset.reshape(each, by_sequence, special_zero=False) for each in (whole, added)]
    past = transpose(past, (0, 2, 3, 1))
    present, ends = scan(_state_after, past, by_chunk, axis=1)
    starts = cut(opset.concat([past, ends], 1), 1, 0, -1)
    _, states = scan(_state_after, reshape(starts, (1, -1, width, heads)), by_token, axis=0)
    outputs = opset.reduce_sum(opset.multiply(states, read), ints([2]), keep_dims=True)
    # The CPU plugin gives garbage for a Loop's last state in the order (0, 3, 1, 2).
    present = reshape(transpose(present, _SWAP_LAST_TWO), (0, heads, 1, width))
    return present, chunks.unstacked(transpose(outputs, _SWAP_FIRST_TWO))


def _state_after(state: Value, decay: Value, added: Value) -> tuple[Value, Value]:
    following = opset.add(opset.multiply(state, decay), added)
    return following, following


class Halves:
    """The pairs of a chunk's tokens, in L levels: those that lie in the two halves of a block of 2, of 4, and so on.

    The decay between such a pair is the product of their decays to the block's middle.
    """

    def __init__(self, inputs: Inputs) -> None:
        self.chunks = chunks = Chunks(inputs, _DELTA_NET_CHUNK)
        half = 2 ** np.arange(_DELTA_NET_CHUNK.bit_length() - 1)[:, None, None]
        row, column = np.indices((_DELTA_NET_CHUNK, _DELTA_NET_CHUNK))
        middle = (row // half | 1) * half
        pairs = (row >= middle) & (column // half == row // half - 1)
        to_middle = np.where(row >= middle, (middle <= column) & (column <= row), (row < column) & (column < middle))

        self.levels = opset.minimum(chunks.size, ints([len(half)]))  # enough, and just one for a lone token
        ends = opset.concat([self.levels, chunks.size, chunks.size], 0)
        pairs, to_middle = (opset.slice(floats(x), ints([0] * 3), ends, ints([1] * 3)) for x in (pairs, to_middle))
        self.pairs = unsqueeze(pairs, 0)
        self._to_middle = opset.reshape(to_middle, opset.concat([ints([-1]), chunks.size], 0), special_zero=False)

    def decays(self, log_decay: Value) -> Value:
        """[B·n, H, S, C] -> [B·n·H, L, C, S]."""
        sums = opset.matmul(log_decay, self._to_middle, False, True)
        sizes = opset.concat([ints([-1]), size_along(log_decay, 2), self.levels, self.chunks.size], 0)
        return opset.exp(transpose(opset.reshape(sums, sizes, special_zero=False), (0, 2, 3, 1)))


def delta_net(
    halves: Halves, past: Value, queries: Value, keys: Value, values: Value, log_decay: Value, beta: Value
) -> tuple[Value, Value]:
    """The last state [B, H, S, S] and all outputs. `beta` is [B, T, H, 1], and the others [B, T, H, S].

    Each token writes a correction, which depends on those before it. In a chunk, that is a triangular system.
    """
    chunks, (_, size) = halves.chunks, last_two(keys)
    queries = opset.multiply(queries, floats(size**-0.5, rank=4))
    queries, keys, values, log_decay, beta = map(chunks.split, (queries, keys, values, bounded(log_decay), beta))
    log_decay, strong_keys = transpose(log_decay, _SWAP_LAST_TWO), opset.multiply(keys, beta)
    inverse, scores = _within_chunks(halves, queries, keys, strong_keys, log_decay)

    since_start, until_end = (
        opset.exp(opset.matmul(log_decay, steps, False, is_transposed))
        for steps, is_transposed in ((chunks.within.up_to, True), (chunks.within.before, False))
    )
    by_token = transpose(since_start, _SWAP_LAST_TWO)
    by_chunk = (
        opset.matmul(inverse, opset.multiply(values, beta), False, False),
        opset.matmul(inverse, opset.multiply(strong_keys, by_token), False, False),
        opset.multiply(queries, by_token),
        scores,
        opset.multiply(transpose(keys, _SWAP_LAST_TWO), until_end),
        cut(since_start, 3, -1),
    )
    present, outputs = scan(_delta_step, past, list(map(chunks.in_turn, by_chunk)), axis=1)
    return present, chunks.join(opset.reshape(outputs, opset.shape_of(values), special_zero=False))


def _within_chunks(
    halves: Halves, queries: Value, keys: Value, strong_keys: Value, log_decay: Value
) -> tuple[Value, Value]:
    """Both [B·n, H, C, C]: the inverse of the system, and how much each query reads of each correction."""
    chunks, decays = halves.chunks, halves.decays(log_decay)
    by_head = opset.concat([ints([-1, 1]), size_along(keys, 2, 3)], 0)
    faded_queries, faded_keys, faded_strong_keys = (
        opset.multiply(opset.reshape(x, by_head, special_zero=False), decays) for x in (queries, keys, strong_keys)
    )
    system, scores = (
        opset.multiply(opset.matmul(x, faded_keys, False, True), halves.pairs)
        for x in (faded_strong_keys, faded_queries)
    )
    identity = opset.subtract(chunks.within.up_to, chunks.within.before)
    start = repeat_to(identity, opset.concat([size_along(system, 0), ints([1, 1, 1])], 0))
    inverse, _ = scan(_join_halves, start, [system], axis=1)
    square = opset.concat([size_along(keys, 0, 1), chunks.size, chunks.size], 0)
    inverse, scores = (
        opset.reshape(x, square, special_zero=False) for x in (inverse, opset.reduce_sum(scores, ints([1])))
    )
    own_scores = opset.reduce_sum(opset.multiply(queries, keys), ints([3]), keep_dims=True)
    return inverse, opset.add(scores, opset.multiply(own_scores, identity))


def _join_halves(inverse: Value, between: Value) -> tuple[Value, Value]:
    """From the inverses of two halves to that of their block. A series in powers of the system would overflow."""
    joined = opset.subtract(inverse, opset.matmul(opset.matmul(inverse, between, False, False), inverse, False, False))
    return joined, joined


def _delta_step(state: Value, *slices: Value) -> tuple[Value, Value]:
    """It subtracts, as the NPU pipeline takes a sum with a MatMul for the model's head, even at the end of a Loop."""
    from_values, from_state, queries, scores, keys, decay = (opset.squeeze(x, ints(1)) for x in slices)
    excess = opset.subtract(opset.matmul(from_state, state, False, False), from_values)
    outputs = opset.subtract(opset.matmul(queries, state, False, False), opset.matmul(scores, excess, False, False))
    state = opset.subtract(opset.multiply(state, decay), opset.matmul(keys, excess, False, False))
    return state, unsqueeze(outputs, 1)
