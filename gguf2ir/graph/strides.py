"""Recognises a table of indices as a reshape, a slice, a transposition and a repetition, in that order."""

from dataclasses import dataclass

import numpy as np

from gguf2ir.graph.nodes import Shape


@dataclass(frozen=True)
class Window:
    source_shape: Shape
    spans: tuple[range, ...]
    order: tuple[int, ...]
    unrepeated_shape: Shape  # after the transposition, with an axis of size 1 for each repetition
    repeats: Shape


def find_window(index: np.ndarray, source_size: int) -> Window | None:
    """The window whose elements, in order, are those of the source at `index`, if there is one."""
    runs = _runs(index.ravel())
    if runs is None:
        return None
    strides = sorted({stride for _, stride in runs if stride} | {1}, reverse=True)
    outer = [source_size, *strides[:-1]]
    sizes = {stride: size for size, stride in runs if stride}
    if len(sizes) < sum(stride != 0 for _, stride in runs):
        return None
    if any(stride < 0 or whole % stride for whole, stride in zip(outer, strides, strict=True)):
        return None
    shape = tuple(whole // stride for whole, stride in zip(outer, strides, strict=True))
    starts = map(int, np.unravel_index(index.flat[0], shape))
    spans = tuple(range(start, start + sizes.get(stride, 1)) for start, stride in zip(starts, strides, strict=True))
    if any(span.stop > size for span, size in zip(spans, shape, strict=True)):
        return None
    order = [strides.index(stride) for _, stride in runs if stride]
    return Window(
        shape,
        spans,
        order=(*order, *(axis for axis in range(len(shape)) if axis not in order)),
        unrepeated_shape=tuple(size if stride else 1 for size, stride in runs),
        repeats=tuple(1 if stride else size for size, stride in runs) or (1,),
    )


def _runs(index: np.ndarray) -> list[tuple[int, int]] | None:
    """The sizes and strides, outermost first, of the fewest nested loops that count out `index`."""
    runs: list[tuple[int, int]] = []
    while len(index) > 1:
        steps = np.diff(index)
        breaks = np.flatnonzero(steps != steps[0])
        size = int(breaks[0]) + 1 if len(breaks) else len(index)
        if len(index) % size or (np.diff(index.reshape(-1, size)) != steps[0]).any():
            return None
        runs.insert(0, (size, int(steps[0])))
        index = index[::size]
    return runs
