"""How fast the exported models run on the CPU."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import gguf2ir
from benchmarks import engines, models
from benchmarks.report import FILE_TYPES, Row, Setup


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
        "llama.cpp": engines.llama,
    }.items():
        few, every = engines.compare([load(source) for source in sources], prompt_length=4, steps=16, rounds=3)
        yield name, f"{few.decode:.1f}", f"{every.decode:.1f}", f"{few.decode / every.decode:.1f}×"


def _dense_rows(file_type: str, scratch: Path) -> Iterator[Row]:
    source = models.llama_1b(file_type)
    # `npu-cw` has the fewest bytes of any profile, and so shows the most that coarser weights gain.
    profiles = ("cpu", "cpu-fast", "npu-cw") if file_type == "Q4_K_M" else ("cpu", "cpu-fast")
    contenders = {f"gguf2ir, `{name}`": _exported(source, name, scratch / name) for name in profiles}
    contenders |= {"GenAI's reader": engines.openvino_genai(source), "llama.cpp": engines.llama(source)}
    speeds = engines.compare(list(contenders.values()), prompt_length=256, steps=16, rounds=9)
    for name, speed in zip(contenders, speeds, strict=True):
        decode = (f"{speed.decode / peer.decode:.2f}×" for peer in speeds[-2:])
        prefill = (f"{speed.prefill / peer.prefill:.2f}×" for peer in speeds[-2:])
        yield file_type, name, f"{speed.decode:.1f}", *decode, f"{speed.prefill:.0f}", *prefill


def _exported(source: Path, profile: str, folder: Path) -> engines.Engine:
    gguf2ir.export(source, folder, profile=profile, verify=False, overwrite=True)
    return engines.openvino_genai(folder)
