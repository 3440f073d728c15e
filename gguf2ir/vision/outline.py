"""A small stand-in for a projector, from which libmtmd builds the same graph.

libmtmd copies a whole projector into memory, a gigabyte for many, though a trace reads no weight.
"""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from gguf2ir.ggml.types import type_traits
from gguf2ir.progress import Reporter
from gguf2ir.source import GgufModel
from gguf2ir.source.rewrite import NewTensor, Rewrite

_Q1_0, _Q4_0, _F8_E4M3 = 41, 2, 43  # types that ggml can multiply by, the narrowest first


def write_outline(projector: GgufModel, target: Path) -> None:
    """The matrices of its layers are zeros, in the narrowest type that fits their rows. Sound is left out."""
    outline = Rewrite(projector)
    outline.remove_tensors(r"^(mm\.)?a\.")
    for part in ("audio", "gen_audio"):
        outline.remove(f"clip.has_{part}_encoder")
    for name, tensor in outline.tensors.items():
        if name.startswith(("v.blk.", "v.deepstack.")) and len(tensor.shape) == 2:
            narrow = next(
                each for each in (_Q1_0, _Q4_0, _F8_E4M3) if tensor.shape[1] % type_traits(each).block_size == 0
            )
            size = NewTensor(tensor.shape, narrow, tensor.chunks).nbytes
            outline.tensors[name] = NewTensor(tensor.shape, narrow, partial(_zeros, size))
    outline.write(target, Reporter(), preview=False)


def _zeros(size: int) -> Iterator[np.ndarray]:
    yield np.zeros(size, np.uint8)
