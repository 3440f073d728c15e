"""Compares an exported image encoder with libmtmd.

libmtmd is given the export's own rounded weights, so the tolerance is that of f32 whatever the profile. Whether those
weights are a rounding of the source's is checked apart.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import openvino as ov

from gguf2ir.llama.process import LlamaProcess
from gguf2ir.reference.encoder import embed_image
from gguf2ir.reference.rounding import Substitute
from gguf2ir.results import TensorRecord
from gguf2ir.system import worker
from gguf2ir.verification.backends import Backend
from gguf2ir.verification.reference import LEAST_TOLERANCE
from gguf2ir.verification.report import describe_tensors, percent
from gguf2ir.verification.stored import StoredFile, mismatched_tensors, stored_tensors
from gguf2ir.vision.adapter import EncoderAdapter
from gguf2ir.vision.encoder import adapter_for, probe_image
from gguf2ir.vision.projector import Projector


@dataclass(frozen=True)
class EmbeddingCheck:
    pixels: np.ndarray
    expected: np.ndarray  # libmtmd's embeddings, with the export's weights
    found: np.ndarray
    mismatched: list[str]  # tensors whose stored values are no rounding of the source's
    tolerance: float = LEAST_TOLERANCE

    @property
    def error(self) -> float:
        return embedding_error(self.expected, self.found)

    @property
    def problem(self) -> str | None:
        if self.mismatched:
            return describe_tensors(self.mismatched)
        if self.found.shape != self.expected.shape:
            return f"its image embeddings have the shape {self.found.shape}, and llama.cpp's {self.expected.shape}"
        if not np.isfinite(self.error):
            return "its image embeddings, or llama.cpp's, are not finite"
        if self.error <= self.tolerance:
            return None
        return (
            f"its image embeddings differ from llama.cpp's by {percent(self.error**0.5)}, "
            f"above the tolerance of {percent(self.tolerance**0.5)}"
        )


def embedding_error(expected: np.ndarray, found: np.ndarray) -> float:
    """The normalized mean squared error; infinite if the shapes differ."""
    if expected.shape != found.shape:
        return np.inf
    with np.errstate(all="ignore"):
        return float(np.square(found - expected, dtype=float).sum() / np.square(expected, dtype=float).sum())


def memory_needed(projector: Projector) -> int:
    """In bytes. libmtmd holds the whole file, and one layer's attention scores."""
    patches = math.prod(projector.probe_size()) // projector.patch_size**2
    scores = projector.setting("attention.head_count", 1) * patches**2 if projector.setting("block_count") else 0
    return sum(tensor.nbytes for tensor in projector.file.tensors.values()) + 4 * scores


def compare_embeddings(
    folder: Path, projector: Projector, llama: LlamaProcess, tensors: Sequence[TensorRecord]
) -> EmbeddingCheck:
    """On the CPU in f32. `tensors` hold the encoder's records. A failed run raises as `worker.run` does."""
    pixels, file = probe_image(projector), projector.file
    substitutes: dict[str, Substitute] = {}
    mismatched = []
    for path in sorted(folder.glob("openvino_vision_*.xml")):
        stored = StoredFile.holding(path, tensors)
        substitutes |= stored_tensors(file, stored) or {}
        mismatched += mismatched_tensors(file, stored)
    expected = llama.call(embed_image, file.paths[0], pixels, substitutes)  # first, so that only one holds the weights
    found = worker.run(exported_embeddings, folder, adapter_for(projector), pixels, "CPU", Backend("model").properties)
    return EmbeddingCheck(pixels, expected, found, mismatched)


def exported_embeddings(
    folder: Path, adapter: EncoderAdapter, pixels: np.ndarray, device: str, properties: Mapping[str, Any]
) -> np.ndarray:
    """The saved encoder's output for an image that GenAI would not resize."""
    core = ov.Core()
    return adapter.embed(
        pixels, lambda name, inputs: core.compile_model(folder / name, device, properties)(inputs).to_tuple()
    )
