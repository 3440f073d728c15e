"""Prefill and decode speed of OpenVINO GenAI and of llama.cpp, each with its default settings on all cores."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import llama_cpp
import numpy as np
import openvino as ov
import openvino_genai as genai

from benchmarks.models import VOCABULARY
from gguf2ir.system.resources import physical_cores


@dataclass(frozen=True)
class Speed:
    """In tokens a second."""

    prefill: float
    decode: float


# From a prompt and a number of steps after it to the speed.
Engine = Callable[[list[int], int], Speed]


def compare(engines: Sequence[Engine], prompt_length: int, steps: int, rounds: int) -> list[Speed]:
    """Medians of runs in turn, after one to warm up. Each round has a new prompt, so that no cache can serve it."""
    random, results = np.random.default_rng(0), []
    for _ in range(1 + rounds):
        prompt = random.integers(100, VOCABULARY, prompt_length).tolist()
        results.append([engine(prompt, steps) for engine in engines])
    return [
        Speed(statistics.median(run.prefill for run in runs), statistics.median(run.decode for run in runs))
        for runs in zip(*results[1:], strict=True)
    ]


def openvino_genai(folder_or_gguf: Path) -> Engine:
    pipeline = genai.LLMPipeline(folder_or_gguf, "CPU")

    def run(prompt: list[int], steps: int) -> Speed:
        result = pipeline.generate(ov.Tensor(np.array([prompt])), max_new_tokens=1 + steps, ignore_eos=True)
        metrics = result.perf_metrics
        return Speed(1000 * len(prompt) / metrics.get_ttft().mean, 1000 / metrics.get_tpot().mean)

    return run


def llama(path: Path) -> Engine:
    cores = physical_cores()
    model = llama_cpp.Llama(str(path), n_threads=cores, n_threads_batch=cores, flash_attn=True, verbose=False)

    def run(prompt: list[int], steps: int) -> Speed:
        model.reset()
        start = time.perf_counter()
        model.eval(prompt)
        filled = time.perf_counter()
        for step in range(steps):
            model.eval([prompt[step % len(prompt)]])
        return Speed(len(prompt) / (filled - start), steps / (time.perf_counter() - filled))

    return run
