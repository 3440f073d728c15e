"""Where a ggml tensor keeps its tokens, and what a view reads, learnt by comparing traces of different lengths."""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from gguf2ir.graph.nodes import Shape


class UntranslatableError(Exception):
    """Says what is wrong with a tensor; the lifter adds which tensor it is."""


@dataclass(frozen=True)
class Geometry:
    """One token's share of a tensor, as four sizes in NumPy's order.

    Along `token_axis` the tensor has `extra` rows that belong to no token of the batch, and that size for each token.
    """

    sizes: Shape
    token_axis: int | None = None
    extra: int = 0

    @property
    def shape(self) -> Shape:
        """The lowest rank that keeps ggml's rows."""
        return self.squeeze(self.sizes)

    def squeeze(self, sizes: Shape) -> Shape:
        """Other `sizes` without the outer axes along which this tensor has size 1."""
        return (*(size for size, own in zip(sizes[:3], self.sizes[:3], strict=True) if own != 1), sizes[3])


class Strided(NamedTuple):
    """A view in one trace; axes in NumPy's order, units in elements."""

    strides: Shape
    offset: int


@lru_cache(maxsize=4096)
def fit_geometry(counts: tuple[int, ...], sizes: tuple[Shape, ...]) -> Geometry:
    """`sizes` are ggml's, at each token count. Two counts make the fit, and the others confirm it."""
    by_axis = list(zip(*sizes, strict=True))[::-1]
    varying = [axis for axis, seen in enumerate(by_axis) if len(set(seen)) > 1]
    if not varying:
        return Geometry(sizes[0][::-1])
    axis = varying[0]
    share = (by_axis[axis][1] - by_axis[axis][0]) // (counts[1] - counts[0])
    extra = by_axis[axis][0] - share * counts[0]
    if len(varying) > 1 or share < 1 or extra < 0 or by_axis[axis] != tuple(share * n + extra for n in counts):
        raise UntranslatableError("it mixes tokens in a way that gguf2ir does not know")
    return Geometry(tuple(share if a == axis else seen[0] for a, seen in enumerate(by_axis)), axis, extra)


def contiguous_strides(sizes: Shape) -> Shape:
    return tuple(math.prod(sizes[axis + 1 :]) for axis in range(len(sizes)))


def addresses(sizes: Shape, view: Strided) -> np.ndarray:
    steps = np.ix_(*(np.arange(size) * stride for size, stride in zip(sizes, view.strides, strict=True)))
    return np.asarray(sum(steps, start=np.array(view.offset)))


@lru_cache(maxsize=256)
def map_view(
    counts: tuple[int, ...], views: tuple[Strided, ...], view: Geometry, root: Geometry, root_has_history: bool
) -> tuple[np.ndarray, int]:
    """Which elements of `root` each token's view reads, and of the token how many places before it.

    The root's extra rows come before the tokens if they are history, and after them if they are a new state.
    """
    if view.token_axis is None and root.token_axis is not None:
        raise UntranslatableError("it reads some tokens of the batch and not others")
    readings = []
    for count, strided in zip(counts, views, strict=True):
        for token in (0, 1, count - 1):
            address = addresses(view.sizes, strided)
            if view.token_axis is not None:
                address += (token * view.sizes[view.token_axis] + view.extra) * strided.strides[view.token_axis]
            readings.append(_decode(address, root, count, token, root.extra * root_has_history))
    index, delay = readings[0]
    if delay < 0 or any(other != delay or not np.array_equal(again, index) for again, other in readings):
        raise UntranslatableError("it does not read the same elements for every token")
    return index.reshape(view.shape), delay


def _decode(address: np.ndarray, root: Geometry, count: int, token: int, history: int) -> tuple[np.ndarray, int]:
    if root.token_axis is None:
        return address, 0
    inner, share = math.prod(root.sizes[root.token_axis + 1 :]), root.sizes[root.token_axis]
    outer, row = np.divmod(address // inner, share * count + root.extra)
    owner, within = np.divmod(row - history, share)
    if owner.min() != owner.max():
        raise UntranslatableError("it joins the elements of several tokens")
    return (outer * share + within) * inner + address % inner, token - int(owner.flat[0])
