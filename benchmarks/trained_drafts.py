"""What a trained small model and prompt lookup gain on three kinds of answer, in GenAI and in llama.cpp."""

import tomllib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import openvino as ov
import openvino_genai as genai

import gguf2ir
from benchmarks.llama_drafting import SmallModelDrafter
from benchmarks.modes import in_mode, plugin_properties
from benchmarks.report import Row, Setup
from examples.sample_model import sample_gguf
from gguf2ir.runtime.drafting import GREEDY, Drafting
from gguf2ir.runtime.export import Export
from gguf2ir.runtime.recipe import LoadRecipe

_TASKS = tomllib.loads(Path(__file__).with_name("tasks.toml").read_text("utf-8"))
_STEPS = 64
_LLAMA_PROPOSALS = 3  # its default
_WAYS: dict[str, Drafting | None] = {"none": None, "the 135M": "draft", "prompt lookup": "lookup"}
Prompts = list[list[int]]


def speed(setup: Setup) -> Iterator[Row]:
    """Tokens a second for SmolLM2-1.7B in laptop mode, and the ratio to llama.cpp without a draft."""
    yield "Run by", "Draft", *(task.capitalize() for task in _TASKS)
    model, draft = sample_gguf("Q4_K_M", "1.7B"), sample_gguf("Q8_0")
    folders = [
        gguf2ir.export(model, setup.scratch / name, profile=name, draft=draft, quality="fast", verify=False).output
        for name in ("cpu", "cpu-fast")
    ]
    prompts = _prompts(genai.Tokenizer(folders[0]))
    plain, drafted = in_mode("native", _in_llama, model, draft, prompts)
    speeds = {("llama.cpp", "none"): plain, ("llama.cpp", "the 135M"): drafted}
    for folder in folders:
        for name, way in _WAYS.items():
            speeds[f"gguf2ir `{folder.name}`", name] = in_mode("laptop", _in_genai, folder, way, prompts)
    for heading, own in speeds.items():
        yield *heading, *(f"{each:.1f} ({each / peer:.2f}×)" for each, peer in zip(own, plain, strict=True))


def _prompts(tokenizer: genai.Tokenizer) -> Prompts:
    texts = (tokenizer.apply_chat_template([{"role": "user", "content": text}], True) for text in _TASKS.values())
    return [tokenizer.encode(text, add_special_tokens=False).input_ids.data[0].tolist() for text in texts]


def _in_genai(folder: Path, way: Drafting | None, prompts: Prompts) -> list[float]:
    recipe = LoadRecipe.of(Export.open(folder), "CPU", plugin_properties(), drafting=way, generation=GREEDY)
    pipeline = recipe.load()

    def generate(prompt: list[int], steps: int) -> float:
        result = pipeline.generate(ov.Tensor(np.array([prompt], np.int64)), max_new_tokens=1 + steps)
        metrics = result.perf_metrics
        return 1000 * (len(result.tokens[0]) - 1) / (metrics.get_generate_duration().mean - metrics.get_ttft().mean)

    return _measure(generate, prompts)


def _in_llama(model: Path, draft: Path, prompts: Prompts) -> list[list[float]]:
    drafter = SmallModelDrafter(model, draft)

    def generate(proposals: int, prompt: list[int], steps: int) -> float:
        return drafter.generate(prompt, steps, proposals)[1]

    return [_measure(partial(generate, proposals), prompts) for proposals in (0, _LLAMA_PROPOSALS)]


def _measure(generate: Callable[[list[int], int], float], prompts: Prompts) -> list[float]:
    generate(prompts[0][:4], 4)  # to warm up
    return [generate(prompt, _STEPS) for prompt in prompts]
