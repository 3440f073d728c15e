"""Turns interleaved RoPE into the half-split kind, which the plugins fuse.

    Attention(RopeInterleaved(Linear(W)), RopeInterleaved(Linear(U)))
    -> Attention(RopeHalves(Linear(W reordered)), RopeHalves(Linear(U reordered)))

A dot product does not change when both sides order their features alike. For Llama-style files this also restores
the row order of the Hugging Face checkpoint, which PEFT adapters expect.
"""

from collections import Counter, defaultdict
from dataclasses import replace
from itertools import pairwise

import numpy as np

from gguf2ir.graph import build, ops
from gguf2ir.graph.nodes import Graph, Node, count_readers


def deinterleave_rope(graph: Graph) -> None:
    readers = count_readers(graph.nodes())
    attentions: defaultdict[Node, list[Node]] = defaultdict(list)
    for node in graph.nodes():
        if isinstance(node.op, ops.Attention):
            attentions[node.inputs[1]].append(node)
    # Compressed keys are their own values, so their features cannot be reordered.
    for key_values, users in list(attentions.items()):
        if any(isinstance(source.op, ops.CompressedKeys) for user in users for source in user.inputs):
            del attentions[key_values]
    orders = {key_values: _half_split_order(key_values.inputs[0]) for key_values in attentions}
    # Converters move the rows of all layers alike, those without RoPE too.
    by_head_size = {len(order): order for order in orders.values() if order is not None}
    for key_values, users in attentions.items():
        order = by_head_size.get(key_values.inputs[0].shape[-1]) if orders[key_values] is None else orders[key_values]
        if order is not None:
            for node in (key_values, *users):
                features, *others = node.inputs
                reordered = _reorder(features, build.places(features.shape)[..., order].ravel(), readers)
                node.inputs = (reordered, *others)


def _half_split_order(keys: Node) -> np.ndarray | None:
    """The order that suits the interleaved RoPE behind these keys, if there is one."""
    match keys.op:
        case ops.Rope(interleaved=True):
            return keys.op.half_split_order(keys.shape[-1])
        case ops.Reshape() | ops.Affine() | ops.Normalize() | ops.Binary() if (
            keys.inputs[0].shape[-1:] == keys.shape[-1:]
        ):
            return _half_split_order(keys.inputs[0])
        case ops.Concat(axis) if axis == len(keys.shape) - 1:
            start = 0
            for part in keys.inputs:
                if (inner := _half_split_order(part)) is not None:
                    order = np.arange(keys.shape[-1])
                    order[start : start + len(inner)] = start + inner
                    return order
                start += part.shape[-1]
    return None


def _reorder(node: Node, order: np.ndarray, readers: Counter[Node]) -> Node:
    """node.flat[order] for a permutation, applied as near the weights as it can be."""
    if np.array_equal(order, np.arange(node.size)):
        return node
    moved = _reorder_inputs(node, order, readers) if readers[node] == 1 else None
    if moved is None:
        return build.rearrange(node, order.reshape(node.shape))
    moved.name = node.name
    return moved


def _reorder_inputs(node: Node, order: np.ndarray, readers: Counter[Node]) -> Node | None:
    width = node.shape[-1]
    by_row = order.reshape(-1, width) - width * np.arange(node.size // width)[:, None]
    within_rows = by_row.min() >= 0 and by_row.max() < width
    rows_alike = within_rows and bool((by_row == by_row[0]).all())

    def rows_reordered(source: Node, row_order: np.ndarray) -> Node:
        return _reorder(source, build.places(source.shape)[..., row_order].ravel(), readers)

    match node.op:
        case ops.Reshape():
            return build.reshape(_reorder(node.inputs[0], order, readers), node.shape)
        case ops.Affine() | ops.Clamp() | ops.Normalize() if within_rows:
            return build.apply(node.op, _reorder(node.inputs[0], order, readers))
        case ops.Binary() if rows_alike:
            inputs = (x if x.shape[-1] == 1 else rows_reordered(x, by_row[0]) for x in node.inputs)
            return build.apply(node.op, *inputs, shape=node.shape)
        case ops.Linear(matrix) if rows_alike:
            return build.apply(ops.Linear(matrix.pick(by_row[0])), *node.inputs, shape=node.shape)
        case ops.Rope(interleaved=True) if rows_alike and np.array_equal(by_row[0], node.op.half_split_order(width)):
            return build.apply(replace(node.op, interleaved=False), _reorder(node.inputs[0], order, readers))
        case ops.Concat(axis) if rows_alike and axis == len(node.shape) - 1:
            starts = np.cumsum([0] + [part.shape[-1] for part in node.inputs])
            pieces = [by_row[0][start:end] - start for start, end in pairwise(starts)]
            if all(piece.min() >= 0 and piece.max() < len(piece) for piece in pieces):
                return build.concat(list(map(rows_reordered, node.inputs, pieces)), axis)
    return None
