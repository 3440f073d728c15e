"""What an EAGLE-3 head gains, by the share of tokens that it guesses, in GenAI and in llama.cpp."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path

import numpy as np
import openvino as ov
import openvino_genai as genai

import gguf2ir
from benchmarks import counting
from benchmarks.llama_drafting import HeadDrafter
from benchmarks.modes import MODES, in_mode, plugin_properties
from benchmarks.report import Row, Setup
from gguf2ir.runtime.drafting import CPU_HEAD_TOKENS

_PLOT = Path(__file__).with_suffix(".svg")
_GENAIS_TOKENS = 5  # its default
_USUAL_ACCEPTANCE, _ROUNDS = 0.7, 3

# From a prompt, a number of steps and the proposals in each, to the answer and its tokens a second.
Generate = Callable[[list[int], int, int], tuple[list[int], float]]
Speeds = dict[tuple[float, int], float]  # by acceptance and proposals
_UNDRAFTED = _USUAL_ACCEPTANCE, 0


def draft_speed(setup: Setup) -> Iterator[Row]:
    model, head = counting.write_model(setup.scratch / "model.gguf"), counting.write_head(setup.scratch / "head.gguf")
    gguf2ir.export(model, folder := setup.scratch / "export", draft=head, verify=False)
    results = {f"gguf2ir, {mode}": in_mode(mode, _in_genai, folder) for mode in MODES}
    results["llama.cpp"] = in_mode("native", _in_llama, model, head)
    yield "Run by", "Acceptance", "Proposals", "Decode", "Against no draft"
    for name, speeds in results.items():
        for (acceptance, proposals), speed in speeds.items():
            share = f"{acceptance:.0%}" if proposals else ""
            yield name, share, str(proposals), f"{speed:.1f}", f"{speed / speeds[_UNDRAFTED]:.2f}×"
    _plot(results)


def _in_genai(folder: Path) -> Speeds:
    properties = plugin_properties()
    alone = genai.LLMPipeline(folder, "CPU", **properties)
    drafted = genai.LLMPipeline(folder, "CPU", draft_model=genai.draft_model(folder / "draft", "CPU"), **properties)
    return _measure(partial(_generate, alone, drafted), sorted({2, 3, _GENAIS_TOKENS} - {CPU_HEAD_TOKENS}))


def _in_llama(model: Path, head: Path) -> Speeds:
    return _measure(HeadDrafter(model, head).generate, [])


def _generate(
    alone: genai.LLMPipeline, drafted: genai.LLMPipeline, prompt: list[int], steps: int, proposals: int
) -> tuple[list[int], float]:
    config = genai.GenerationConfig(max_new_tokens=1 + steps, ignore_eos=True, num_assistant_tokens=proposals)
    result = (drafted if proposals else alone).generate(ov.Tensor(np.array([prompt], np.int64)), config)
    metrics = result.perf_metrics
    return result.tokens[0], 1000 * steps / (metrics.get_generate_duration().mean - metrics.get_ttft().mean)


def _measure(generate: Generate, other_proposals: list[int]) -> Speeds:
    """Medians of runs in turn."""
    cases = [_UNDRAFTED, *((acceptance, CPU_HEAD_TOKENS) for acceptance in counting.ACCEPTANCES)]
    cases += [(_USUAL_ACCEPTANCE, proposals) for proposals in other_proposals]
    for proposals in {proposals for _, proposals in cases}:  # to warm up
        generate(counting.prompt_for(_USUAL_ACCEPTANCE), 8, proposals)
    speeds = defaultdict(list)
    for acceptance, proposals in cases * _ROUNDS:
        prompt = counting.prompt_for(acceptance)
        answer, speed = generate(prompt, counting.STRETCH, proposals)
        if answer != list(range(prompt[-1] + 1, prompt[-1] + 2 + counting.STRETCH)):
            raise RuntimeError(f"The model does not count, so the acceptance is not known: {answer}")
        speeds[acceptance, proposals].append(speed)
    return {case: statistics.median(each) for case, each in speeds.items()}


def _plot(results: Mapping[str, Speeds]) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for name, speeds in results.items():
        drafted = [speeds[acceptance, CPU_HEAD_TOKENS] for acceptance in counting.ACCEPTANCES]
        (line,) = axes.plot(100 * np.array(counting.ACCEPTANCES), drafted, "o-", label=name)
        axes.axhline(speeds[_UNDRAFTED], color=line.get_color(), linestyle=":")
    axes.plot([], [], "k:", label="without the head")
    axes.set(xlabel="Tokens that the head guesses, %", ylabel="Tokens a second", ylim=0)
    axes.legend(frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "gguf2ir"}):
        figure.savefig(_PLOT, metadata={"Date": None})
