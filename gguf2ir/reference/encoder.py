"""What libmtmd makes of an image, computed in f32. These functions run in the child, through `LlamaProcess.call`."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from threadpoolctl import threadpool_limits

from gguf2ir import late
from gguf2ir.ggml.abi import op_name
from gguf2ir.reference.observer import Observer, Products
from gguf2ir.reference.rounding import EXACT, Substitute
from gguf2ir.system.resources import usable_cores

if TYPE_CHECKING:
    from gguf2ir.llama.session import Session


class _EncoderObserver(Observer):
    def before(self, node: int) -> bool:
        """An encoder may scale its features up after the last sum, so that is watched too."""
        return super().before(node) or op_name(node) == "SCALE"


def embed_image(
    session: "Session", projector: Path, pixels: np.ndarray, substitutes: Mapping[str, Substitute]
) -> np.ndarray:
    """[tokens, width], with the `substitutes` in place of the file's tensors of those names."""
    return _encode(session, projector, pixels, substitutes, flash_attention=False)[0]  # which keeps keys in f16


def measure_peaks(session: "Session", projector: Path, pixels: np.ndarray) -> dict[str, float]:
    """The largest magnitude at each place."""
    return _encode(session, projector, pixels, {}, flash_attention=True)[1]


def _encode(
    session: "Session", path: Path, pixels: np.ndarray, substitutes: Mapping[str, Substitute], flash_attention: bool
) -> tuple[np.ndarray, dict[str, float]]:
    with threadpool_limits(1, "blas"), ThreadPoolExecutor(usable_cores()) as pool:
        observer = _EncoderObserver(Products({}, substitutes, EXACT, pool), watched=0)
        with late.mtmd.Mtmd(session, path, observer, flash_attention=flash_attention) as mtmd:
            return mtmd.encode(mtmd.chunk(pixels)), observer.peaks
