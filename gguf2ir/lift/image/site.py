"""One tensor of an encoder's traces, as a rule sees it."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field

import numpy as np

from gguf2ir.ggml.params import Params, read
from gguf2ir.graph import ops
from gguf2ir.graph.nodes import Node
from gguf2ir.lift.geometry import UntranslatableError
from gguf2ir.lift.image.layout import MOVES, Layout, Rows, follow, moved_source, read_rows, whole_rows
from gguf2ir.trace.images import ImageProbe, ImageTrace
from gguf2ir.trace.traces import Leaf, TracedTensor


@dataclass
class TracedEncoder:
    """With one probe, the encoder is for that size of image alone."""

    probes: Sequence[ImageProbe]
    traces: Sequence[ImageTrace]
    read_weight: Callable[[str], np.ndarray]
    layouts: dict[int, Layout] = field(default_factory=dict)  # of the computed tensors that depend on the image
    shared: dict[Hashable, Node] = field(default_factory=dict)


@dataclass(frozen=True)
class ImageSite:
    encoder: TracedEncoder
    index: int
    operands: tuple[Node, ...] = ()  # for the rules that the language model shares

    @property
    def tensor(self) -> TracedTensor:
        return self.encoder.traces[0].tensors[self.index]

    @property
    def op(self) -> str:
        return self.tensor.op

    @property
    def versions(self) -> list[TracedTensor]:
        return [trace.tensors[self.index] for trace in self.encoder.traces]

    @property
    def root(self) -> "ImageSite":
        """The first tensor behind this one that is no move."""
        site = self
        while site.op in MOVES:
            site = ImageSite(self.encoder, moved_source(site.tensor))
        return site

    @property
    def sees_image(self) -> bool:
        return self.root.index in self.encoder.layouts

    def params(self, layout: type[Params]) -> Params:
        return read(layout, self.tensor.params)

    def has(self, slot: int) -> bool:
        return slot < len(self.tensor.sources) and self.tensor.sources[slot] is not None

    def source(self, slot: int) -> "ImageSite":
        index = self.tensor.sources[slot]
        assert index is not None
        return ImageSite(self.encoder, index)

    def operand(self, slot: int = 0) -> Node:
        return self.operands[slot]

    row_operand = operand

    def follow(self, trace: int, positions: np.ndarray) -> np.ndarray:
        """Flat positions in the `root`."""
        return follow(self.encoder.traces[trace], self.index, positions)[1]

    def layout(self) -> Layout:
        if not self.sees_image:
            raise UntranslatableError(f"it needs the image's patches, and gets {self.tensor.name!r}")
        root = self.encoder.layouts[self.root.index]
        return Layout(root.node, root.counts, lambda trace, at: root.locate(trace, self.follow(trace, at)))

    def rows(self, places: Callable[[TracedTensor], tuple[np.ndarray, np.ndarray]] | None = None) -> Rows:
        """By default ggml's own rows, or all the heads of a token. See `read_rows` for `places`."""
        layout, sizes = self.layout(), self.tensor.sizes
        has_heads = tuple(math.prod(version.sizes[2:]) for version in self.versions) == layout.counts
        shape = (sizes[1], sizes[0]) if has_heads else sizes[:1]
        return read_rows(layout, [places(each) if places else whole_rows(each, shape) for each in self.versions])

    def constant(self) -> np.ndarray:
        """The values of a weight, however it was moved, as [rows, columns]."""
        if self.root.op != Leaf.WEIGHT or len({version.sizes for version in self.versions}) > 1:
            raise UntranslatableError(f"it needs a weight, and gets {self.tensor.name!r}")
        values = self.encoder.read_weight(self.root.tensor.name).ravel()
        if self.op != Leaf.WEIGHT:
            values = values[self.follow(0, np.arange(math.prod(self.tensor.sizes)))]
        return values.reshape(-1, self.tensor.sizes[0])

    def input_values(self) -> list[np.ndarray]:
        if self.index not in self.encoder.traces[0].inputs:
            raise UntranslatableError(f"it needs an input, and gets {self.tensor.name!r}")
        return [trace.inputs[self.index] for trace in self.encoder.traces]

    def coordinate(self, rows: Rows, seen: Sequence[np.ndarray]) -> Node:
        """The input, of shape (1,), that has the `seen` values for these rows in each trace."""
        for name in self.encoder.probes[0].coordinates:
            given = (
                probe.coordinates[name][order] for probe, order in zip(self.encoder.probes, rows.orders, strict=True)
            )
            if all(map(np.array_equal, given, seen)):
                return self.encoder.shared.setdefault(name, Node(ops.Input(name), (), (1,), True, integer=True))
        raise UntranslatableError("its positions are neither the rows nor the columns of the patches")
