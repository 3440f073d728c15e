"""The encoders of Qwen-VL and Qwen 3.5, for images of any size.

GenAI embeds the patches of each image with one model, adds learned positions from a second where there are any, and
passes the patches of all images together through a third.
"""

import copy
import math
from typing import Any

import numpy as np
import openvino as ov
import openvino.opset13 as opset

from gguf2ir.errors import UnsupportedModelError
from gguf2ir.graph import ops
from gguf2ir.graph.build import places
from gguf2ir.graph.nodes import Graph, Node
from gguf2ir.lift.image import PATCHES
from gguf2ir.lower.tensors import Value, cut, floats, ints, output_of, rank_of, reshape, transpose, unsqueeze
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
from gguf2ir.weights import Matrix, Role

MERGER_FILE, POSITIONS_FILE = (f"openvino_vision_embeddings_{part}_model.xml" for part in ("merger", "pos"))
_TABLE = "v.position_embd.weight"
_WINDOW_PIXELS = 112  # libmtmd's, whatever the file says
_FRAMES = 2  # of a video, in one patch; an image is given twice


class QwenAdapter(EncoderAdapter):
    def __init__(self, projector: Projector) -> None:
        super().__init__(projector)
        self.token_side, self.token_range = projector.token_side, projector.token_range
        self.width, self.deepstack = projector.width, projector.deepstack_layers
        self.head_size = projector.setting("embedding_length") // projector.setting("attention.head_count")
        self.window = _WINDOW_PIXELS // self.token_side if self.model_type == "qwen2_5_vl" else 0  # in tokens
        table = projector.file.tensors.get(_TABLE) if self.model_type.startswith("qwen3") else None
        self.table_rows = table.shape[0] if table else 0

    def config(self) -> dict[str, Any]:
        config = super().config()
        if self.window:
            config["vision_config"]["window_size"] = _WINDOW_PIXELS
        if self.table_rows:
            config["vision_config"]["num_position_embeddings"] = self.table_rows
            config["vision_config"]["deepstack_visual_indexes"] = self.deepstack
        return config

    def preprocessor_config(self) -> dict[str, Any]:
        least, most = (tokens * self.token_side**2 for tokens in self.token_range)
        sizes = {"merge_size": self.merge, "temporal_patch_size": _FRAMES, "min_pixels": least, "max_pixels": most}
        return super().preprocessor_config() | sizes

    def traced_sizes(self) -> list[tuple[int, int]]:
        """Larger than a window, and not square, for which libmtmd might leave the table of positions as it is."""
        side = max(self.window, 2)
        grids = (side + 1, side + 2), (side + 3, side + 1)
        return [(rows * self.token_side, columns * self.token_side) for rows, columns in grids]

    def probe(self, pixels: np.ndarray) -> ImageProbe:
        """The graph gets the patches token by token, and the tokens window by window."""
        normalized, (rows, columns) = self.normalized(pixels), np.array(pixels.shape[:2]) // self.patch
        tokens, windows = self._windows(pixels)
        order = block_order(rows, columns, self.merge).reshape(len(tokens), -1)[tokens].ravel()
        patches = cut_patches(places(normalized.shape), self.patch).reshape(len(order), -1)[order]
        masks = {"attention_mask": np.zeros(len(order), int)}
        if self.window:
            masks["window_attention_mask"] = windows
        return ImageProbe(pixels, normalized, patches, coordinates_of(order, columns), masks, np.argsort(tokens))

    def build(self, graph: Graph, files: Files) -> None:
        stream = next(node for node in graph.nodes() if isinstance(node.op, ops.Normalize)).inputs[0]
        has_table = stream.op == ops.Binary("add") and stream.inputs[1].op == ops.ResizedTable(_TABLE)
        embedded = Graph({"hidden_states": stream.inputs[0] if has_table else copy.copy(stream)}, graph.task)
        stream.become(Node(ops.Input("hidden_states"), (), stream.shape, per_token=True))
        if has_table != bool(self.table_rows) or any(node.op == ops.Input(PATCHES) for node in graph.nodes()):
            raise UnsupportedModelError("Cannot translate the projector: it does not divide as GenAI's Qwen-VL does.")
        self._add_patch_model(embedded, files)
        self._add_merger(graph, stream.size, files)
        if has_table:
            ids = parameter("input", ov.Type.i64, 4, -1)
            rows = files.stores[POSITIONS_FILE].lookup(output_of(ids), Matrix(_TABLE, Role.encoder))
            files.add(POSITIONS_FILE, [ids], _padded(_padded(rows, stream.size, 0), 0, 1, value=1))

    def embed(self, pixels: np.ndarray, infer: Infer) -> np.ndarray:
        rows, columns = np.array(pixels.shape[:2]) // self.patch
        order = block_order(rows, columns, self.merge)
        frames = cut_patches(self.normalized(pixels), self.patch)[order, :, None].repeat(_FRAMES, 2)
        [hidden] = infer(EMBEDDINGS_FILE, {"hidden_states": frames.reshape(len(order), -1)})
        row, column = np.divmod(order, columns)
        if self.table_rows:
            hidden = hidden + self._learned_positions(row, column, infer)
        frequencies = 10000 ** -np.linspace(0, 1, self.head_size // 4, endpoint=False)
        inputs = {
            "hidden_states": hidden,
            "attention_mask": np.zeros((1, len(order), len(order)), np.float32),
            "rotary_pos_emb": np.hstack([np.outer(row, frequencies), np.outer(column, frequencies)], dtype=np.float32),
        }
        if self.window:
            inputs["window_index"], windows = self._windows(pixels)
            inputs["window_attention_mask"] = np.where(windows[None, :, None] == windows, 0, -np.inf).astype(np.float32)
        embeddings, *deepstack = infer(MERGER_FILE, inputs)
        return np.hstack([embeddings, *(layer for layers in deepstack for layer in layers)])

    def _windows(self, pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The tokens window by window, and in that order a number for each patch's window."""
        rows, columns = np.array(pixels.shape[:2]) // self.token_side
        side = self.window or max(rows, columns)
        tokens = block_order(rows, columns, side)
        return tokens, (tokens // columns // side * columns + tokens % columns // side).repeat(self.merge**2)

    def _learned_positions(self, row: np.ndarray, column: np.ndarray, infer: Infer) -> np.ndarray:
        last = math.isqrt(self.table_rows) - 1
        (top, down), (left, across) = (np.divmod(place * last / place.max(), 1) for place in (row, column))
        corners = [(y, x) for y in (0, 1) for x in (0, 1)]
        ids = np.array([np.minimum(top + y, last) * (last + 1) + np.minimum(left + x, last) for y, x in corners])
        weights = np.array([abs(1 - y - down) * abs(1 - x - across) for y, x in corners], np.float32)
        return (infer(POSITIONS_FILE, {"input": ids.astype(np.int64)})[0] * weights[..., None]).sum(0)

    def _add_patch_model(self, graph: Graph, files: Files) -> None:
        """libmtmd gives a still image to both kernels. In a video the second gets the next frame."""
        *_, second_kernel = (node for node in graph.nodes() if isinstance(node.op, ops.MatMul))
        patches, kernel = second_kernel.inputs
        second_kernel.inputs = Node(ops.Input("next_frame"), (), patches.shape, per_token=True), kernel
        given = parameter("hidden_states", ov.Type.f32, -1, _FRAMES * patches.size)
        frames = reshape(given, (-1, 3, _FRAMES, self.patch**2))
        first, second = (reshape(cut(frames, 2, frame, frame + 1), (1, -1, patches.size)) for frame in range(_FRAMES))
        embedded = files.lower(EMBEDDINGS_FILE, graph, {PATCHES: first, "next_frame": second})
        rows = reshape(embedded, (-1, graph.output.size))
        files.add(EMBEDDINGS_FILE, [given], _padded(rows, 0, graph.output.size + 1) if self.table_rows else rows)

    def _add_merger(self, graph: Graph, features: int, files: Files) -> None:
        names = ["attention_mask", "window_attention_mask"] if self.window else ["attention_mask"]
        masks = {name: parameter(name, ov.Type.f32, 1, -1, -1) for name in names}
        hidden = parameter("hidden_states", ov.Type.f32, -1, 2 * features + 1 if self.table_rows else features)
        rows = _with_positions_once(hidden, features) if self.table_rows else hidden
        angles = parameter("rotary_pos_emb", ov.Type.f32, -1, self.head_size // 2)
        window_index = [parameter("window_index", ov.Type.i64, -1)] if self.window else []

        def by_window(value: Value, size: int) -> Value:
            for index in window_index:
                value = opset.gather(reshape(value, (-1, self.merge**2 * size)), index, ints(0))
            return reshape(value, (1, -1, size))

        # The first frequency is 1, so those angles are the row and the column.
        whole = _whole_numbers(angles)
        row, column = (by_window(cut(whole, 1, first, first + 1), 1) for first in (0, self.head_size // 4))
        inputs = {"hidden_states": by_window(rows, features), "row": row, "column": column}
        joined = files.lower(MERGER_FILE, graph, inputs | {name: unsqueeze(mask, 1) for name, mask in masks.items()})
        joined = reshape(joined, (-1, graph.output.size))
        for index in window_index:
            joined = opset.scatter_update(joined, index, joined, ints(0))
        others = {}
        if self.deepstack:
            layers = reshape(cut(joined, 1, self.width), (0, len(self.deepstack), self.width))
            joined, others = cut(joined, 1, 0, self.width), {"deepstack_feature_lists": transpose(layers, (1, 0, 2))}
        files.add(MERGER_FILE, [hidden, *masks.values(), angles, *window_index], joined, **others)


def _whole_numbers(given: ov.op.Parameter) -> Value:
    """As integers, from two digits.

    bf16 is exact only up to 256, and the CPU plugin rounds an input to it unless an elementwise op reads it.
    """
    base = floats(256, rank=2)
    low = opset.floor_mod(given, base)
    high = opset.round(opset.divide(opset.subtract(given, low), base), "half_to_even")
    low, high = (opset.convert(digit, ov.Type.i32) for digit in (low, high))
    return opset.add(opset.multiply(high, np.full((1, 1), 256, np.int32)), low)


def _with_positions_once(hidden: Value, features: int) -> Value:
    """GenAI adds the positions in place to the patches that it keeps of an image, and again in each turn of a chat.

    So a row holds the patch, the sum of its positions, and how many there are, side by side.
    """
    count = opset.round(cut(hidden, 1, 2 * features), "half_to_even")
    return opset.add(cut(hidden, 1, 0, features), opset.divide(cut(hidden, 1, features, 2 * features), count))


def _padded(rows: Value, before: int, after: int, value: float = 0) -> Value:
    outer = [0] * (rank_of(rows) - 1)
    return opset.pad(rows, ints([*outer, before]), ints([*outer, after]), "constant", floats(value))
