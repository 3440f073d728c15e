"""From a projector to the files of its encoder."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from gguf2ir.calibrate.peaks import named_peaks, require_within_f16
from gguf2ir.folder.config import write_image_configs
from gguf2ir.graph.nodes import Graph
from gguf2ir.lift.image import lift_encoder
from gguf2ir.llama.process import LlamaProcess
from gguf2ir.progress import Reporter
from gguf2ir.reference.encoder import measure_peaks
from gguf2ir.trace.images import record_images
from gguf2ir.vision.adapter import EncoderAdapter, Files
from gguf2ir.vision.gemma4 import Gemma4Adapter
from gguf2ir.vision.outline import write_outline
from gguf2ir.vision.projector import Projector
from gguf2ir.vision.qwen import QwenAdapter
from gguf2ir.vision.tiles import TilesAdapter
from gguf2ir.weights import Plan, Profile, WeightStore

_ADAPTERS: dict[str, type[EncoderAdapter]] = {"tiles": TilesAdapter, "qwen": QwenAdapter, "gemma4": Gemma4Adapter}


def adapter_for(projector: Projector) -> EncoderAdapter:
    return _ADAPTERS[projector.family.adapter](projector)


def probe_image(projector: Projector, variant: int = 0) -> np.ndarray:
    """RGB bytes of `probe_size`. Like a photograph it has edges, grain, and flat areas, where activations peak."""
    height, width = projector.probe_size(variant)
    y, x = np.meshgrid(np.linspace(0, 1, height), np.linspace(0, 1, width), indexing="ij")
    image = np.stack([x, y, 1 - x * y], -1) * 200 + np.random.default_rng(variant).uniform(0, 55, (height, width, 3))
    image[y < 0.25] = 255
    image[(x - 0.35) ** 2 + (y - 0.6) ** 2 < 0.04] = (200, 30, 30)
    image[(x > 0.7) & (y * 20 % 2 < 1)] = 0
    return image.astype(np.uint8)


@dataclass(frozen=True)
class Encoder:
    adapter: EncoderAdapter
    files: Files
    lift: Callable[[], Graph]  # anew from the traces, as an adapter may change the graph

    @property
    def config(self) -> dict[str, Any]:
        """Its part of config.json."""
        return self.adapter.config()

    def for_profile(self, projector: Projector, profile: Profile) -> "Encoder":
        """Lowered again, and scaled for f16 as before."""
        self.adapter.build(self.lift(), files := Files(projector, profile, self.files.peaks))
        return Encoder(self.adapter, files, self.lift)

    def plan(self) -> Plan:
        return WeightStore.joint_plan(list(self.files.stores.values()))

    def save(self, folder: Path, reporter: Reporter) -> None:
        for name, model in self.files.models.items():
            self.files.stores[name].save(model, folder / name, reporter)
        write_image_configs(folder, self.adapter.preprocessor_config())


def plan_encoder(
    projector: Projector, llama: LlamaProcess, profile: Profile, reporter: Reporter, *, scale_for_f16: bool = True
) -> Encoder:
    """Trace, lift and lower. With `scale_for_f16`, libmtmd runs once for a GPU; beside an NPU, the CPU encodes."""
    reporter.progress("Translating the image encoder")
    adapter, peaks = adapter_for(projector), {}
    lift = _trace(projector, adapter, llama, WeightStore(projector.file, profile))
    graph = lift()
    if scale_for_f16 and profile.device == "GPU":
        peaks = named_peaks(llama.call(measure_peaks, projector.file.paths[0], probe_image(projector)))
    adapter.build(graph, files := Files(projector, profile, peaks))
    require_within_f16(peaks, files.divisors, profile.device)
    return Encoder(adapter, files, lift)


def _trace(
    projector: Projector, adapter: EncoderAdapter, llama: LlamaProcess, store: WeightStore
) -> Callable[[], Graph]:
    file, noise = projector.file, np.random.default_rng(0)
    images = [noise.integers(256, size=(*size, 3), dtype=np.uint8) for size in adapter.traced_sizes()]
    with tempfile.TemporaryDirectory(prefix="gguf2ir-", ignore_cleanup_errors=True) as folder:
        write_outline(file, outline := Path(folder, "mmproj.gguf"))
        traces = llama.call(record_images, outline, images, frozenset(file.tensors))
    return partial(lift_encoder, [adapter.probe(image) for image in images], traces, store.values)
