"""What libmtmd makes of an image, with its products in f32. Runs in the child, through `LlamaProcess.call`."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from gguf2ir.reference.rounding import EXACT, Arithmetic, Rounding

if TYPE_CHECKING:
    from gguf2ir.llama.session import Session


def embed_image(
    session: "Session",
    projector: Path,
    pixels: np.ndarray,
    roundings: Mapping[str, Rounding],
    arithmetic: Arithmetic = EXACT,
) -> tuple[np.ndarray, dict[str, float]]:
    """The embeddings, and the largest magnitude at each place if the `arithmetic` is exact."""
    from gguf2ir.llama.mtmd import Mtmd
    from gguf2ir.reference.observer import Observer
    from gguf2ir.reference.products import open_products

    with open_products(roundings, {}, arithmetic) as products:
        observer = Observer(products, 0, arithmetic)
        with Mtmd(session, projector, observer) as mtmd:
            return mtmd.encode(mtmd.chunk(pixels)), observer.peaks
