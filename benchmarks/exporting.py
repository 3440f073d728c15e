"""How long an export takes, and in how much memory."""

import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import psutil

from benchmarks import models
from benchmarks.processes import Command, Cost, compare, run
from benchmarks.report import FILE_TYPES, Row, Setup
from examples.sample_model import REPOSITORY, sample_gguf

_FRONTEND = """
import sys, openvino, openvino.frontend
frontend = openvino.frontend.FrontEndManager().load_by_framework("gguf")
openvino.save_model(frontend.convert(frontend.load(sys.argv[1])), sys.argv[2], compress_to_fp16=False)
"""
_GENAI_READER = "import sys, openvino_genai; openvino_genai.LLMPipeline(sys.argv[1], 'CPU', enable_save_ov_model=True)"


def export_speed(setup: Setup) -> Iterator[Row]:
    contenders = "gguf2ir", "With its closing check", "C++ frontend", "GenAI's reader"
    yield "File", *contenders, "Time, against the frontend", "Against the reader"
    for file_type in FILE_TYPES:
        source = models.llama_1b(file_type)
        commands = [_gguf2ir(source), _gguf2ir(source, "--verify"), _frontend(source), _genai_reader(source)]
        costs = compare(commands, setup.scratch, rounds=3)
        yield file_type, *map(_describe, costs), *(f"{costs[0].seconds / peer.seconds:.2f}×" for peer in costs[-2:])


def npu_export(setup: Setup) -> Iterator[Row]:
    yield "Exporter", "Time and memory", "Faster than optimum-cli"
    commands = {
        f"gguf2ir, from {name}": _gguf2ir(sample_gguf(name), "--device", "NPU", "--quality", "fast")
        for name in ("F16", "Q4_K_M")
    }
    if optimum := setup.optimum_cli:
        options = ["--task", "text-generation-with-past", "--weight-format", "int4", "--sym", "--group-size", "64"]
        commands["optimum-cli"] = lambda folder: [optimum, "export", "openvino", "-m", REPOSITORY, *options, folder]
    costs = compare(list(commands.values()), setup.scratch, rounds=1)
    for name, cost in zip(commands, costs, strict=True):
        yield name, _describe(cost), f"{costs[-1].seconds / cost.seconds:.1f}×" if optimum else "not measured"


def large_models(setup: Setup) -> Iterator[Row]:
    yield "Model", "File", "Time and memory", "Seconds per GB"
    shapes = {"1B": models.LLAMA_1B, "Three huge tensors": models.HUGE_TENSORS, "10B": models.LLAMA_10B}
    for name, shape in shapes.items():
        source = models.enlarged(shape, setup.scratch / "large.gguf")
        (cost,) = compare([_gguf2ir(source)], setup.scratch, rounds=1)
        gigabytes = source.stat().st_size / 1e9
        source.unlink()
        yield name, f"{gigabytes:.1f} GB", _describe(cost), f"{cost.seconds / gigabytes:.1f}"


def calibration(setup: Setup) -> Iterator[Row]:
    yield "Model", "Level", "Time and memory"
    for name, shape, quality in (("8B", models.LLAMA_8B, "good"), ("Two layers of it", models.LAYERS_OF_8B, "best")):
        source = models.enlarged(shape, setup.scratch / "wide.gguf", "Q8_0")
        command = _gguf2ir(source, "--device", "NPU", "--quality", quality)
        yield name, f"`{quality}`", _describe(run(command, setup.scratch, watch=True))


def scaling(setup: Setup) -> Iterator[Row]:
    """Of the default export for the NPU, unverified, with four layers of the 1B model."""
    yield "Cores", "Time", "Against one"
    source = models.enlarged(replace(models.LLAMA_1B, layers=4), setup.scratch / "wide.gguf", "Q8_0")
    process, times = psutil.Process(), []
    cores = process.cpu_affinity()
    for chosen in (cores[:1], [cores[0], cores[-1]]):  # Neighbours may be two threads of one core.
        process.cpu_affinity(chosen)
        times.append(run(_gguf2ir(source, "--device", "NPU"), setup.scratch, watch=False).seconds)
        yield str(len(chosen)), f"{times[-1]:.0f} s", f"{times[0] / times[-1]:.2f}×"
    process.cpu_affinity(cores)


def _describe(cost: Cost) -> str:
    return f"{cost.seconds:.1f} s, {cost.peak_bytes / 1e9:.2f} GB"


def _gguf2ir(source: Path, *options: str) -> Command:
    return lambda folder: [sys.executable, "-m", "gguf2ir", "export", source, folder / "out", "--no-verify", *options]


def _frontend(source: Path) -> Command:
    return lambda folder: [sys.executable, "-c", _FRONTEND, source, folder / "model.xml"]


def _genai_reader(source: Path) -> Command:
    def command(folder: Path) -> list[str | Path]:
        link = folder / source.name  # the reader saves beside the file
        link.hardlink_to(source)
        return [sys.executable, "-c", _GENAI_READER, link]

    return command
