"""What the adapters share. Each fits a traced encoder to one of GenAI's contracts: its files, inputs and settings."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import openvino as ov
import openvino.opset13 as opset

from gguf2ir.graph.nodes import Graph
from gguf2ir.graph.passes.f16_range import keep_within_f16
from gguf2ir.lower.image import lower_encoder
from gguf2ir.lower.tensors import Value, output_of
from gguf2ir.trace.images import ImageProbe
from gguf2ir.vision.projector import Projector
from gguf2ir.weights import Profile, WeightStore

EMBEDDINGS_FILE = "openvino_vision_embeddings_model.xml"

Infer = Callable[[str, Mapping[str, np.ndarray]], Sequence[np.ndarray]]  # from a file's name and inputs to its outputs


class Files:
    """The encoder's models as they are built, by the names of their files.

    Graphs are scaled so that the `peaks` of their activations, if there are any, lie within the range of f16.
    """

    def __init__(self, projector: Projector, profile: Profile, peaks: Mapping[str, float]) -> None:
        self.models: dict[str, ov.Model] = {}  # Their matrices are placeholders until the stores write them.
        self.stores: dict[str, WeightStore] = defaultdict(lambda: WeightStore(projector.file, profile))
        self.divisors: dict[str, float] = {}
        self.peaks = peaks

    def lower(self, name: str, graph: Graph, inputs: Mapping[str, Value]) -> Value:
        self.divisors |= keep_within_f16(graph, self.peaks)
        return lower_encoder(graph, self.stores[name], inputs)

    def add(self, name: str, parameters: Sequence[ov.op.Parameter], output: Value, **others: Value) -> None:
        outputs = {"last_hidden_state": output, **others}
        results = [opset.result(output_of(value)) for value in outputs.values()]
        for result, output_name in zip(results, outputs, strict=True):
            result.output(0).set_names({output_name})
        self.models[name] = ov.Model(results, [*parameters, *self.stores[name].placeholders])
        self.stores[name].finish(self.models[name])


class EncoderAdapter(ABC):
    """It keeps only plain values, so that it can be sent to another process."""

    def __init__(self, projector: Projector) -> None:
        self.model_type = projector.model_type
        self.patch, self.merge = projector.patch_size, projector.merge
        self.mean, self.std = (projector.channel_values(key) for key in ("image_mean", "image_std"))

    def config(self) -> dict[str, Any]:
        """For config.json."""
        return {"model_type": self.model_type, "vision_config": {"patch_size": self.patch}}

    def preprocessor_config(self) -> dict[str, Any]:
        return {"image_mean": self.mean, "image_std": self.std, "patch_size": self.patch}

    def normalized(self, pixels: np.ndarray) -> np.ndarray:
        """From bytes [height, width, 3] to [3, height, width]."""
        return ((pixels / 255 - self.mean) / self.std).astype(np.float32).transpose(2, 0, 1)

    @abstractmethod
    def traced_sizes(self) -> list[tuple[int, int]]:
        """Heights and widths. Give several if the encoder is to take any size."""

    @abstractmethod
    def probe(self, pixels: np.ndarray) -> ImageProbe:
        """What the graph's inputs will hold for this image."""

    @abstractmethod
    def build(self, graph: Graph, files: Files) -> None:
        """Add the models that GenAI loads."""

    @abstractmethod
    def embed(self, pixels: np.ndarray, infer: Infer) -> np.ndarray:
        """Feed the saved models as GenAI would, with an image that it does not resize. The rows are as libmtmd's."""


def parameter(name: str, element: ov.Type, *sizes: int) -> ov.op.Parameter:
    node = ov.op.Parameter(element, ov.PartialShape(list(sizes)))
    node.set_friendly_name(name)
    node.output(0).set_names({name})
    return node


def cut_patches(image: np.ndarray, side: int) -> np.ndarray:
    """From [3, height, width] to [patches, 3, side, side], row by row. A strip that fills no patch is dropped."""
    rows, columns = image.shape[1] // side, image.shape[2] // side
    grid = image[:, : rows * side, : columns * side].reshape(3, rows, side, columns, side)
    return grid.transpose(1, 3, 0, 2, 4).reshape(-1, 3, side, side)


def block_order(rows: int, columns: int, side: int) -> np.ndarray:
    """The cells of a grid, block by block. Blocks at the right and lower edges may be smaller."""
    row, column = np.divmod(np.arange(rows * columns), columns)
    return np.lexsort((column, row, column // side, row // side))


def coordinates_of(cells: np.ndarray, columns: int) -> dict[str, np.ndarray]:
    return {"row": cells // columns, "column": cells % columns}
