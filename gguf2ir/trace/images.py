"""Records the graph that libmtmd builds for an image, without computing it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from gguf2ir import late
from gguf2ir.ggml.callback import NodeLister
from gguf2ir.trace.recorder import read_graph
from gguf2ir.trace.traces import TracedTensor

if TYPE_CHECKING:
    from gguf2ir.llama.session import Session


@dataclass(frozen=True)
class ImageProbe:
    """An image to trace, and what the exported encoder would be given for it. Its tokens are the image's patches."""

    pixels: np.ndarray  # RGB bytes [height, width, 3]
    normalized: np.ndarray  # [3, height, width]
    patches: np.ndarray  # [tokens, values]: flat indices into `normalized`
    coordinates: Mapping[str, np.ndarray] = field(default_factory=dict)  # "row" and "column", for each token
    masks: Mapping[str, np.ndarray] = field(default_factory=dict)  # by input: tokens with one number see each other
    output_order: np.ndarray | None = None  # which output token each of libmtmd's rows is, if not the same


class ImageTrace(NamedTuple):
    """The last tensor holds the embeddings."""

    tensors: list[TracedTensor]
    inputs: dict[int, np.ndarray]


def record_images(
    session: "Session", projector: Path, images: Sequence[np.ndarray], weights: frozenset[str]
) -> list[ImageTrace]:
    """Runs in the child process."""
    traces = []
    with late.mtmd.Mtmd(session, projector, lister := NodeLister(), threads=1) as mtmd:
        for pixels in images:
            mtmd.encode(mtmd.chunk(pixels))
            traces.append(ImageTrace(*read_graph(lister.nodes, weights)))
    return traces
