"""How fast the exported models run on the CPU."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
import openvino_genai as genai

import gguf2ir
from benchmarks import models, optimum_peer, published
from benchmarks.modes import MODES, in_mode, plugin_properties
from benchmarks.report import FILE_TYPES, Row, Setup
from gguf2ir.runtime.speed import Engine, Prompt, Speed, llama_engine, pipeline_engine
from gguf2ir.system.resources import private_memory

_PROFILES = ("cpu", "cpu-fast")
_READER, _LLAMA = "GenAI's reader", "llama.cpp"
_WIDE_HEAD = 'version = 1\nextends = "cpu-fast"\n[[rule]]\nroles = ["head"]\nformat = "int8"\ngroup_size = "row"\n'
_DENSE_HEADING = "File", "Mode", "Run by", "Decode", "Against the reader", _LLAMA, "Prefill", "Reader", _LLAMA


def dense_speed(setup: Setup) -> Iterator[Row]:
    yield _DENSE_HEADING
    yield from _dense_rows("Q4_K_M", setup, rounds=5)


def other_types(setup: Setup) -> Iterator[Row]:
    yield _DENSE_HEADING
    for file_type in FILE_TYPES[1:]:
        yield from _dense_rows(file_type, setup, rounds=3)


def mixture_speed(setup: Setup) -> Iterator[Row]:
    yield "Mode", "Run by", "Decode", "Against llama.cpp"
    source = models.enlarged(models.MIXTURE, setup.scratch / "mixture.gguf")
    contenders = _exports(source, setup.scratch) | {_LLAMA: source}
    for mode in MODES:
        speeds = in_mode(mode, compare, contenders, 4, 32, 7)
        for name, speed in speeds.items():
            yield mode, name, f"{speed.decode:.1f}", f"{speed.decode / speeds[_LLAMA].decode:.2f}×"


def sparsity(setup: Setup) -> Iterator[Row]:
    yield "Run by", "4 experts in use", "All 64 in use", "Ratio"
    speeds = []
    for used in (4, 64):
        source = models.enlarged(replace(models.MIXTURE, experts_used=used), setup.scratch / f"{used}-in-use.gguf")
        speeds.append(compare(_exports(source, setup.scratch) | {_LLAMA: source}, 4, 16, 3))
    for name in speeds[0]:
        few, every = (each[name].decode for each in speeds)
        yield name, f"{few:.1f}", f"{every:.1f}", f"{few / every:.1f}×"


def large_vocabulary(setup: Setup) -> Iterator[Row]:
    """In laptop mode, each in a process of its own. Gemma 3 4B's head holds a sixth of its weights."""
    yield "Run by", "Decode", "Against llama.cpp", "Private memory", "Against llama.cpp"
    source = published.write("gemma3-4b", setup.scratch / "model.gguf")
    (wide_head := setup.scratch / "wide-head.toml").write_text(_WIDE_HEAD, encoding="utf-8")
    contenders = _exports(source, setup.scratch)
    contenders["The same, with an int8 head"] = gguf2ir.export(
        source, setup.scratch / "wide", profile=wide_head, quality="fast", verify=False
    ).output
    results = {name: in_mode("laptop", _alone, name, path) for name, path in (contenders | {_LLAMA: source}).items()}
    peer_speed, peer_memory = results[_LLAMA]
    for name, (speed, memory) in results.items():
        sizes = f"{memory / 1e9:.2f} GB", f"{memory / peer_memory:.2f}×"
        yield name, f"{speed:.1f}", f"{speed / peer_speed:.2f}×", *sizes


def _alone(name: str, path: Path) -> tuple[float, int]:
    engine = llama_engine([path], 512) if name == _LLAMA else _genai(path)
    prompts = np.random.default_rng(0).integers(100, models.VOCABULARY, (3, 8)).tolist()
    return Speed.median([engine(Prompt(tokens), 8) for tokens in prompts]).decode, private_memory()


def sizes(setup: Setup) -> Iterator[Row]:
    yield "File", "MB", *(f"`{profile}`, against the file" for profile in _PROFILES)
    for file_type in ("Q4_K_M", "IQ4_XS", "IQ3_S"):
        source = models.from_narrow(file_type, setup.scratch / "sized.gguf")
        size = source.stat().st_size
        ratios = ((gguf2ir.inspect(source, profile=profile).size_bytes or 0) / size for profile in _PROFILES)
        yield file_type, f"{size / 1e6:.0f}", *(f"{ratio:.2f}×" for ratio in ratios)


def _dense_rows(file_type: str, setup: Setup, rounds: int) -> Iterator[Row]:
    source = models.llama_1b(file_type)
    contenders = _exports(source, setup.scratch)
    if setup.optimum_cli and file_type == "Q4_K_M":
        contenders["optimum-intel, int4"] = optimum_peer.llama_1b(setup.optimum_cli)
    for mode in MODES:
        speeds = in_mode(mode, compare, contenders | {_READER: source, _LLAMA: source}, 256, 16, rounds)
        for name, speed in speeds.items():
            decode = (f"{speed.decode / speeds[peer].decode:.2f}×" for peer in (_READER, _LLAMA))
            prefill = (f"{speed.prefill / speeds[peer].prefill:.2f}×" for peer in (_READER, _LLAMA))
            yield file_type, mode, name, f"{speed.decode:.1f}", *decode, f"{speed.prefill:.0f}", *prefill


def _exports(source: Path, scratch: Path) -> dict[str, Path]:
    """Without calibration, which does not change the speed."""
    for profile in _PROFILES:
        gguf2ir.export(source, scratch / profile, profile=profile, quality="fast", verify=False, overwrite=True)
    return {f"gguf2ir, `{profile}`": scratch / profile for profile in _PROFILES}


def compare(contenders: Mapping[str, Path], prompt_length: int, steps: int, rounds: int) -> dict[str, Speed]:
    """Medians of runs in turn, after one to warm up. Each round has a new prompt, so that no cache can serve it."""
    engines = [llama_engine([path], 512) if name == _LLAMA else _genai(path) for name, path in contenders.items()]
    prompts = np.random.default_rng(0).integers(100, models.VOCABULARY, (1 + rounds, prompt_length)).tolist()
    results = [[engine(Prompt(tokens), steps) for engine in engines] for tokens in prompts]
    return dict(zip(contenders, map(Speed.median, zip(*results[1:], strict=True)), strict=True))


def _genai(folder_or_gguf: Path) -> Engine:
    return pipeline_engine(genai.LLMPipeline(folder_or_gguf, "CPU", **plugin_properties()))
