"""Encoders for one size, to which GenAI stretches or tiles an image: Gemma 3, InternVL, LLaVA, SmolVLM."""

from typing import Any

import numpy as np
import openvino as ov

from gguf2ir.graph.build import places
from gguf2ir.graph.nodes import Graph
from gguf2ir.lift.image import PATCHES
from gguf2ir.lower.tensors import cut, reshape, transpose
from gguf2ir.trace.images import ImageProbe
from gguf2ir.vision.adapter import EMBEDDINGS_FILE, EncoderAdapter, Files, Infer, cut_patches, parameter
from gguf2ir.vision.projector import Projector


class TilesAdapter(EncoderAdapter):
    def __init__(self, projector: Projector) -> None:
        super().__init__(projector)
        self.side = projector.setting("image_size")

    def preprocessor_config(self) -> dict[str, Any]:
        square = {"height": self.side, "width": self.side}
        if self.model_type == "gemma3":
            return super().preprocessor_config() | {"size": square}
        # For LLaVA, GenAI scales to this edge, enlarges each side to the crop's, and crops. From 0, nothing is cut off.
        edge = 0 if self.model_type == "llava" else self.side
        return super().preprocessor_config() | {"size": {"shortest_edge": edge}, "crop_size": square}

    def traced_sizes(self) -> list[tuple[int, int]]:
        return [(self.side, self.side)]

    def probe(self, pixels: np.ndarray) -> ImageProbe:
        normalized = self.normalized(pixels)
        patches = cut_patches(places(normalized.shape), self.patch)
        return ImageProbe(pixels, normalized, patches.reshape(len(patches), -1))

    def build(self, graph: Graph, files: Files) -> None:
        patch, count = self.patch, self.side // self.patch
        tiles = -1 if self.model_type == "internvl_chat" else 1
        image = pixels = parameter("pixel_values", ov.Type.f32, tiles, 3, self.side, self.side)
        if self.side % patch:
            image = cut(cut(pixels, 2, 0, count * patch), 3, 0, count * patch)
        patches = transpose(reshape(image, (0, 3, count, patch, count, patch)), (0, 2, 4, 1, 3, 5))
        embeddings = files.lower(EMBEDDINGS_FILE, graph, {PATCHES: reshape(patches, (0, count**2, 3 * patch**2))})
        files.add(EMBEDDINGS_FILE, [pixels], embeddings)

    def embed(self, pixels: np.ndarray, infer: Infer) -> np.ndarray:
        return infer(EMBEDDINGS_FILE, {"pixel_values": self.normalized(pixels)[None]})[0][0]
