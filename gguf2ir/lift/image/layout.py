"""Where the elements of an encoder's tensors come from.

An encoder moves its data often: it cuts patches, transposes them for pooling, and sorts them into windows. None of
that becomes a node. An op that computes follows some of its operand's elements back through those moves, and so learns
which tokens, and which of their values, each row reads. Rows in another order cost nothing, as the order is only noted.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from gguf2ir.ggml import params
from gguf2ir.graph import build, ops
from gguf2ir.graph.nodes import Node
from gguf2ir.lift.geometry import UntranslatableError, contiguous_strides
from gguf2ir.lift.site import VIEW_OPS
from gguf2ir.trace.images import ImageTrace
from gguf2ir.trace.traces import TracedTensor

MOVES = VIEW_OPS | {"CONT", "DUP", "CPY", "REPEAT", "GET_ROWS", "IM2COL"}
_ROWS_CHECKED = 7


@dataclass(frozen=True)
class Layout:
    """A tensor that holds the values of `node`, which has `counts` tokens in the traces.

    `locate` takes the number of a trace and flat positions in the tensor, and gives token · node.size + value.
    """

    node: Node
    counts: tuple[int, ...]
    locate: Callable[[int, np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Rows:
    """In trace i, ggml's row r is token `orders[i][r]` of `node`."""

    node: Node
    orders: tuple[np.ndarray, ...]

    def layout(self, node: Node, transposed: bool = False) -> Layout:
        """Of a result in the same order. If `transposed`, the tokens run along its innermost axis."""

        def locate(trace: int, positions: np.ndarray) -> np.ndarray:
            order = self.orders[trace]
            row, value = np.divmod(positions, len(order))[::-1] if transposed else np.divmod(positions, node.size)
            return order[row] * node.size + value

        return Layout(node, tuple(map(len, self.orders)), locate)

    def beside(self, other: "Rows") -> Node:
        if not all(map(np.array_equal, self.orders, other.orders)):
            raise UntranslatableError("its operands hold their patches in different orders")
        return other.node


def moved_source(tensor: TracedTensor) -> int:
    """The operand whose elements a move passes on."""
    index = tensor.sources[tensor.op == "IM2COL"]
    assert index is not None
    return index


def follow(trace: ImageTrace, index: int, positions: np.ndarray) -> tuple[int, np.ndarray]:
    """From flat positions in a tensor to those in the first tensor behind it that is no move."""
    while (tensor := trace.tensors[index]).op in MOVES:
        index = moved_source(tensor)
        source = trace.tensors[index]
        if tensor.op in VIEW_OPS:
            while source.op in VIEW_OPS:
                source = trace.tensors[index := moved_source(source)]
            if source.strides[::-1] != contiguous_strides(source.sizes[::-1]):
                raise UntranslatableError("it views a tensor that is not contiguous")
            steps = zip(_coordinates(positions, tensor), tensor.strides, strict=True)
            positions = sum((place * stride for place, stride in steps), np.array(tensor.offset - source.offset))
        elif tensor.op == "REPEAT":
            positions = np.ravel_multi_index(_coordinates(positions, tensor)[::-1], source.sizes[::-1], mode="wrap")
        elif tensor.op == "GET_ROWS":
            if tensor.sources[1] not in trace.inputs or source.sizes[2:] != (1, 1):
                raise UntranslatableError("it reads rows that are not chosen by an input")
            row, value = np.divmod(positions, tensor.sizes[0])
            positions = trace.inputs[tensor.sources[1]].ravel()[row].astype(np.int64) * tensor.sizes[0] + value
        elif tensor.op == "IM2COL":
            positions = _in_windows(positions, tensor, trace)
    return index, positions


def _coordinates(positions: np.ndarray, tensor: TracedTensor) -> tuple[np.ndarray, ...]:
    """Innermost first."""
    return np.unravel_index(positions, tensor.sizes[::-1])[::-1]


def _in_windows(positions: np.ndarray, tensor: TracedTensor, trace: ImageTrace) -> np.ndarray:
    strides, padding, dilation, is_2d = params.read(params.Im2col, tensor.params)
    if any(padding) or dilation != (1, 1) or not is_2d:
        raise UntranslatableError("it reads a convolution with padding, dilation or only one axis")
    kernel, image = (trace.tensors[index] for index in tensor.sources if index is not None)
    value, column, row, batch = _coordinates(positions, tensor)
    x, y, channel, _ = _coordinates(value, kernel)
    return np.ravel_multi_index((batch, channel, row * strides[1] + y, column * strides[0] + x), image.sizes[::-1])


def read_rows(layout: Layout, places: list[tuple[np.ndarray, np.ndarray]]) -> Rows:
    """In each trace, a row is made of the positions start + offsets; `places` has all starts, and the offsets.

    A row may read one token or several. The result has a token for each row.
    """
    node, size = layout.node, layout.node.size
    indices, groups = zip(*(_read_in_trace(layout, trace, *each) for trace, each in enumerate(places)), strict=True)
    if not all(np.array_equal(index, indices[0]) for index in indices):
        raise UntranslatableError("what it reads changes with the size of the image")
    joined, picked = groups[0].shape[1], None
    orders = tuple(group[:, 0] // joined for group in groups)
    if not all(map(_are_runs, groups, layout.counts)):
        if len(places) > 1:
            raise UntranslatableError("it joins or drops patches in a way that depends on the size of the image")
        picked, orders = groups[0].ravel(), (np.arange(len(groups[0])),)
    if joined > 1 or picked is not None:
        node = build.apply(ops.Regroup(picked), node, shape=(joined * size,))
    return Rows(build.rearrange(node, indices[0]), orders)


def _read_in_trace(layout: Layout, trace: int, starts: np.ndarray, offsets: np.ndarray) -> tuple[np.ndarray, ...]:
    """The index into a row's joined tokens, and those tokens for each row."""
    size, flat = layout.node.size, offsets.ravel()
    tokens, values = np.divmod(layout.locate(trace, starts[0] + flat), size)
    _, firsts, slots = np.unique(tokens, return_index=True, return_inverse=True)
    groups = layout.locate(trace, starts[:, None] + flat[firsts]) // size
    checked = np.linspace(0, len(starts) - 1, _ROWS_CHECKED).astype(int) | np.arange(_ROWS_CHECKED) % 2
    checked = np.minimum(checked, len(starts) - 1)
    if not np.array_equal(
        layout.locate(trace, starts[checked, None] + flat), groups[checked][:, slots] * size + values
    ):
        raise UntranslatableError("it does not read the same values of every patch")
    return (slots * size + values).reshape(offsets.shape), groups


def _are_runs(groups: np.ndarray, count: int) -> bool:
    """Whether the rows are all the runs of so many consecutive tokens, in any order."""
    return np.array_equal(groups[np.argsort(groups[:, 0])].ravel(), np.arange(count))


def whole_rows(tensor: TracedTensor, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """The starts and offsets that cut a tensor into consecutive rows of this shape."""
    return np.arange(0, math.prod(tensor.sizes), math.prod(shape)), build.places(shape)
