"""From a projector to the files of its encoder."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import openvino as ov

from gguf2ir.folder.manifest import write_json
from gguf2ir.graph.nodes import Graph
from gguf2ir.lift.image import lift_encoder
from gguf2ir.llama.process import LlamaProcess
from gguf2ir.progress import Reporter
from gguf2ir.trace.images import record_images
from gguf2ir.vision.adapter import Adapter
from gguf2ir.vision.gemma4 import Gemma4Adapter
from gguf2ir.vision.projector import Projector
from gguf2ir.vision.qwen import QwenAdapter
from gguf2ir.vision.tiles import TilesAdapter
from gguf2ir.weights import Plan, Profile, WeightStore

PREPROCESSOR_NAME = "preprocessor_config.json"
_ADAPTERS: dict[str, type[Adapter]] = {"tiles": TilesAdapter, "qwen": QwenAdapter, "gemma4": Gemma4Adapter}


def adapter_for(projector: Projector) -> Adapter:
    return _ADAPTERS[projector.family.adapter](projector)


@dataclass(frozen=True)
class Encoder:
    adapter: Adapter
    models: dict[str, ov.Model]  # by file name; their matrices are placeholders until they are saved
    stores: dict[str, WeightStore]

    @property
    def config(self) -> dict[str, Any]:
        """Its part of config.json."""
        return self.adapter.config()

    def plan(self) -> Plan:
        return WeightStore.joint_plan(list(self.stores.values()))

    def save(self, folder: Path, reporter: Reporter) -> None:
        for name, model in self.models.items():
            self.stores[name].save(model, folder / name, reporter)
        write_json(folder / PREPROCESSOR_NAME, self.adapter.preprocessor_config())


def plan_encoder(projector: Projector, llama: LlamaProcess, profile: Profile, reporter: Reporter) -> Encoder:
    """Trace, lift and lower."""
    reporter.progress("Translating the image encoder")
    adapter = adapter_for(projector)
    graph = _lift(projector, adapter, llama, WeightStore(projector.file, profile))
    stores: dict[str, WeightStore] = defaultdict(lambda: WeightStore(projector.file, profile))
    models = adapter.build(graph, stores.__getitem__)
    return Encoder(adapter, models, dict(stores))


def _lift(projector: Projector, adapter: Adapter, llama: LlamaProcess, store: WeightStore) -> Graph:
    file, noise = projector.file, np.random.default_rng(0)
    images = [noise.integers(256, size=(*size, 3), dtype=np.uint8) for size in adapter.traced_sizes()]
    traces = llama.call(record_images, file.paths[0], images, frozenset(file.tensors))
    return lift_encoder([adapter.probe(image) for image in images], traces, store.values)
