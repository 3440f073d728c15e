"""How fast the exported models run on the CPU."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

import gguf2ir
from benchmarks import models
from benchmarks.report import FILE_TYPES, Row, Setup
from gguf2ir.inference.loading import Loading
from gguf2ir.inference.speed import Engine, Prompt, Speed, genai_engine, llama_engine


def dense_speed(setup: Setup) -> Iterator[Row]:
    yield "File", "Run by", "Decode", "Against the reader", "Against llama.cpp", "Prefill", "Reader", "llama.cpp"
    for file_type in FILE_TYPES:
        yield from _dense_rows(file_type, setup.scratch)


def mixture_speed(setup: Setup) -> Iterator[Row]:
    yield "Run by", "4 experts in use", "All 64 in use", "Ratio"
    sources = [
        models.enlarged(replace(models.MIXTURE, experts_used=used), setup.scratch / f"{used}-in-use.gguf")
        for used in (4, 64)
    ]
    for name, load in {
        "gguf2ir, `cpu`": lambda source: _exported(source, "cpu", setup.scratch / source.stem),
        "gguf2ir, `cpu-fast`": lambda source: _exported(source, "cpu-fast", setup.scratch / source.stem),
        "llama.cpp": _llama,
    }.items():
        few, every = _compare([load(source) for source in sources], prompt_length=4, steps=16, rounds=3)
        yield name, f"{few.decode:.1f}", f"{every.decode:.1f}", f"{few.decode / every.decode:.1f}×"


def _dense_rows(file_type: str, scratch: Path) -> Iterator[Row]:
    source = models.llama_1b(file_type)
    # `npu-cw` has the fewest bytes of any profile, and so shows the most that coarser weights gain.
    profiles = ("cpu", "cpu-fast", "npu-cw") if file_type == "Q4_K_M" else ("cpu", "cpu-fast")
    contenders = {f"gguf2ir, `{name}`": _exported(source, name, scratch / name) for name in profiles}
    contenders |= {"GenAI's reader": _genai(source), "llama.cpp": _llama(source)}
    speeds = _compare(list(contenders.values()), prompt_length=256, steps=16, rounds=9)
    for name, speed in zip(contenders, speeds, strict=True):
        decode = (f"{speed.decode / peer.decode:.2f}×" for peer in speeds[-2:])
        prefill = (f"{speed.prefill / peer.prefill:.2f}×" for peer in speeds[-2:])
        yield file_type, name, f"{speed.decode:.1f}", *decode, f"{speed.prefill:.0f}", *prefill


def _exported(source: Path, profile: str, folder: Path) -> Engine:
    gguf2ir.export(source, folder, profile=profile, quality="fast", verify=False, overwrite=True)
    return _genai(folder)


def _genai(folder_or_gguf: Path) -> Engine:
    return genai_engine(Loading(folder_or_gguf, "text-generation", "CPU", {}))


def _llama(source: Path) -> Engine:
    return llama_engine([source], context_length=512)


def _compare(engines: Sequence[Engine], prompt_length: int, steps: int, rounds: int) -> list[Speed]:
    """Medians of runs in turn, after one to warm up. Each round has a new prompt, so that no cache can serve it."""
    prompts = np.random.default_rng(0).integers(100, models.VOCABULARY, (1 + rounds, prompt_length)).tolist()
    results = [[engine(Prompt(tokens), steps) for engine in engines] for tokens in prompts]
    return [Speed.median(runs) for runs in zip(*results[1:], strict=True)]
