"""Gemma 4's encoders. GenAI gives them patches row by row, padded to a fixed number, each with its column and row."""

from typing import Any

import numpy as np
import openvino as ov
import openvino.opset13 as opset

from gguf2ir.graph.build import places
from gguf2ir.graph.nodes import Graph
from gguf2ir.lift.image import PATCHES
from gguf2ir.lower.tensors import Value, cut, ints, reshape, transpose
from gguf2ir.trace.images import ImageProbe
from gguf2ir.vision.adapter import (
    EMBEDDINGS_FILE,
    EncoderAdapter,
    Files,
    Infer,
    block_order,
    coordinates_of,
    cut_patches,
    parameter,
)
from gguf2ir.vision.projector import Projector


class Gemma4Adapter(EncoderAdapter):
    """The graph gets the real patches only, and those that make one token next to each other."""

    def __init__(self, projector: Projector) -> None:
        super().__init__(projector)
        self.tokens = projector.token_range[1]
        is_unified = self.model_type == "gemma4_unified"  # It takes a whole token's pixels as one patch.
        self.side, self.pooled = (projector.token_side, 1) if is_unified else (self.patch, self.merge)
        self.text_config: dict[str, Any] = {"hidden_size_per_layer_input": projector.per_layer_width}
        if projector.contract.token_types:
            self.text_config["use_bidirectional_attention"] = "vision"

    def config(self) -> dict[str, Any]:
        return super().config() | {"text_config": self.text_config}

    def preprocessor_config(self) -> dict[str, Any]:
        return super().preprocessor_config() | {"pooling_kernel_size": self.merge, "max_soft_tokens": self.tokens}

    def traced_sizes(self) -> list[tuple[int, int]]:
        token = self.patch * self.merge
        return [(3 * token, 4 * token), (5 * token, 2 * token)]

    def probe(self, pixels: np.ndarray) -> ImageProbe:
        normalized, (rows, columns) = self.normalized(pixels), np.array(pixels.shape[:2]) // self.side
        order = block_order(rows, columns, self.pooled)
        patches = self._patches(places(normalized.shape))[order]
        return ImageProbe(pixels, normalized, patches, coordinates_of(order, columns))

    def build(self, graph: Graph, files: Files) -> None:
        pixels = parameter("pixel_values", ov.Type.f32, 1, -1, 3 * self.side**2)
        ids = parameter("image_position_ids", ov.Type.i64, 1, -1, 2)
        order = self._block_order(ids)
        patches, chosen = (opset.gather(value, order, ints(1)) for value in (pixels, ids))
        inputs = {PATCHES: patches, "column": cut(chosen, 2, 0, 1), "row": cut(chosen, 2, 1, 2)}
        embeddings = files.lower(EMBEDDINGS_FILE, graph, inputs)
        # GenAI 2026.2 takes the first two sizes for tokens and width, and with a batch axis overruns its buffer.
        files.add(EMBEDDINGS_FILE, [pixels, ids], opset.squeeze(embeddings, ints([0])))

    def embed(self, pixels: np.ndarray, infer: Infer) -> np.ndarray:
        patches = self._patches(self.normalized(pixels))
        row, column = np.divmod(np.arange(len(patches)), pixels.shape[1] // self.side)
        padding = (0, self.tokens * self.pooled**2 - len(patches)), (0, 0)
        ids = np.pad(np.stack([column, row], 1), padding, constant_values=-1)
        inputs = {"pixel_values": np.pad(patches, padding)[None], "image_position_ids": ids[None]}
        embeddings = infer(EMBEDDINGS_FILE, inputs)[0]
        return embeddings.reshape(embeddings.shape[-2:])  # GenAI takes them with a batch axis too.

    def _patches(self, image: np.ndarray) -> np.ndarray:
        return cut_patches(image, self.side).transpose(0, 2, 3, 1).reshape(-1, 3 * self.side**2)

    def _block_order(self, ids: Value) -> Value:
        """As `block_order`, for the grid that the ids span."""
        sizes = opset.add(opset.reduce_max(ids, ints([0, 1]), keep_dims=False), ints([1]))  # columns, rows
        cells = opset.range(ints(0), opset.reduce_prod(sizes, ints([0]), keep_dims=False), ints(1), "i64")
        across = opset.divide(cut(sizes, 0, 0, 1), ints([self.pooled]))
        blocks = opset.reshape(cells, opset.concat([ints([-1, self.pooled]), across, ints([self.pooled])], 0), False)
        return reshape(transpose(blocks, (0, 2, 1, 3)), (-1,))
