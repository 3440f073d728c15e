"""What VLMPipeline feeds its language model in place of `input_ids`. This runs in the worker."""

import numpy as np
import openvino as ov

from gguf2ir.folder.manifest import PER_LAYER_NAME, TEXT_EMBEDDINGS_NAME
from gguf2ir.runtime.export import Export
from gguf2ir.verification.passages import Passage

Inputs = dict[str, np.ndarray]
_TABLES = {"inputs_embeds": TEXT_EMBEDDINGS_NAME, "per_layer_inputs": PER_LAYER_NAME}


class Embedder:
    """Make it before `model` is transformed. An image's embeddings are libmtmd's, as the encoder has its own check."""

    def __init__(self, export: Export, model: ov.Model) -> None:
        self._shapes = {name: port.partial_shape for port in model.inputs for name in port.names}
        self._tables = {
            name: ov.Core().compile_model(export.folder / file, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
            for name, file in _TABLES.items()
            if name in self._shapes
        }

    def stateful(self, passage: Passage, start: int, end: int) -> Inputs:
        """For the tokens from `start` up to `end`, which hold all of the image or none. Empty for a text model."""
        if not self._tables:
            return {}
        inputs = {name: table(passage.rows[0][None, start:end].copy())[0] for name, table in self._tables.items()}
        image, embeddings = passage.image, inputs["inputs_embeds"]
        is_image, width = np.zeros((1, end - start), bool), embeddings.shape[-1]
        features = np.zeros((_deepstack_layers(self._shapes), 1, width), np.float32)
        if image and start <= image.start < end:
            is_image[0, image.start - start : image.end - start] = True
            parts = image.embeddings.reshape(len(image.embeddings), -1, width).swapaxes(0, 1)
            embeddings[is_image], features = parts[0], parts[1:].copy()
        positions = np.arange(start, end, dtype=np.int64)[None]
        if len(shape := self._shapes["position_ids"]) == 3:
            rows = image.positions_of(passage.size)[:3, start:end] if image else positions.repeat(3, 0)
            positions = np.concatenate([positions, rows])[-shape[0].get_length() :, None]
        return inputs | {
            "position_ids": positions,
            "token_type_ids": is_image.astype(np.int64),
            "visual_pos_masks": is_image,
            "deepstack_visual_embeds": features,
        }

    def paged(self, passage: Passage, start: int, end: int) -> Inputs:
        """PagedAttention has the tokens on the batch axis."""
        inputs = self.stateful(passage, start, end)
        for name in inputs.keys() & {"inputs_embeds", "token_type_ids", "per_layer_inputs"}:
            inputs[name] = inputs[name][0] if name == "inputs_embeds" else inputs[name].swapaxes(0, 1)
        return inputs and inputs | {"position_ids": inputs["position_ids"][..., 0, :]}


def image_row_width(export: Export) -> int:
    """Of an image token's embedding and its deepstack features together."""
    shapes = {port.any_name: port.partial_shape for port in ov.Core().read_model(export.model_path).inputs}
    return shapes["inputs_embeds"][2].get_length() * (1 + _deepstack_layers(shapes))


def _deepstack_layers(shapes: dict[str, ov.PartialShape]) -> int:
    return shapes["deepstack_visual_embeds"][0].get_length() if "deepstack_visual_embeds" in shapes else 0
