"""How fast SmolVLM's image encoder runs on the CPU, beside libmtmd's."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from pathlib import Path
from timeit import timeit

import numpy as np
import openvino as ov

from benchmarks.report import Row, Setup
from examples.sample_vision import sample_vision_pair
from gguf2ir.llama.mtmd import Mtmd
from gguf2ir.llama.process import LlamaProcess
from gguf2ir.llama.session import Session
from gguf2ir.progress import Reporter
from gguf2ir.source import open_gguf
from gguf2ir.system.resources import physical_cores
from gguf2ir.verification.embeddings import embedding_error
from gguf2ir.vision.adapter import EMBEDDINGS_FILE
from gguf2ir.vision.encoder import adapter_for, plan_encoder, probe_image
from gguf2ir.vision.projector import Projector, describe_projector
from gguf2ir.weights import load_profile

_ROUNDS = 3
_PROFILES = ("cpu", "cpu-fast")
_PRECISIONS = {"defaults": {}, "f32": {"INFERENCE_PRECISION_HINT": "f32"}}  # Intel's laptops default to f32.


def encoder_speed(setup: Setup) -> Iterator[Row]:
    yield "Run by", "Seconds on all cores", "Speed", "Processor seconds on one", "Speed", "NMSE from libmtmd"
    model_path, path = sample_vision_pair()
    with open_gguf(model_path) as model, open_gguf(path) as file, LlamaProcess([model_path]) as llama:
        projector = describe_projector(file, model)
        for profile in _PROFILES:
            (folder := setup.scratch / profile).mkdir()
            plan_encoder(projector, llama, load_profile(profile), Reporter()).save(folder, Reporter())
    session = Session([str(model_path)])
    outputs, seconds = _compare(session, projector, setup.scratch, physical_cores(), time.perf_counter)
    _, work = _compare(session, projector, setup.scratch, 1, time.process_time)  # More threads would count spinning.
    for name, output in outputs.items():
        times = [(f"{each[name]:.2f}", f"{each['libmtmd'] / each[name]:.1f}×") for each in (seconds, work)]
        yield name, *times[0], *times[1], f"{embedding_error(outputs['libmtmd'], output):.0e}"


def _compare(
    session: Session, projector: Projector, scratch: Path, threads: int, clock: Callable[[], float]
) -> tuple[dict[str, np.ndarray], dict[str, float]]:
    """The embeddings, from a run that warms up, and the median times of runs in turn."""
    pixels = probe_image(projector)
    tile = adapter_for(projector).normalized(pixels)[None].copy()
    with Mtmd(session, projector.file.paths[0], threads=threads) as mtmd:
        runs: dict[str, Callable[[], np.ndarray]] = {"libmtmd": partial(mtmd.encode, mtmd.chunk(pixels))}
        for profile, (precision, properties) in product(_PROFILES, _PRECISIONS.items()):
            settings = {"INFERENCE_NUM_THREADS": threads, **properties}
            compiled = ov.Core().compile_model(scratch / profile / EMBEDDINGS_FILE, "CPU", settings)
            runs[f"gguf2ir `{profile}`, {precision}"] = partial(_embed, compiled, tile)
        outputs = {name: run() for name, run in runs.items()}
        times = [[timeit(run, timer=clock, number=1) for run in runs.values()] for _ in range(_ROUNDS)]
    return outputs, dict(zip(runs, np.median(times, 0).tolist(), strict=True))


def _embed(compiled: ov.CompiledModel, tile: np.ndarray) -> np.ndarray:
    return compiled(tile)[0][0]
