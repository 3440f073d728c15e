"""Times OpenVINO GenAI and llama.cpp on the same prompts, each with its default settings on all cores.

Neither is imported here, so that the peak memory of a process that runs one does not include the other.
"""

import ctypes
import logging
import os
import statistics
import time
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any, TypedDict

import numpy as np

from gguf2ir import late
from gguf2ir.errors import OptionError, OutputError, SourceError
from gguf2ir.runtime.drafting import accepted_tokens
from gguf2ir.runtime.recipe import LoadRecipe
from gguf2ir.system.resources import peak_memory, physical_cores, private_memory


@dataclass(frozen=True)
class Prompt:
    """`text` and `query` give those tokens, for the pipelines that take only text."""

    tokens: list[int]
    text: str = ""
    query: str = ""


@dataclass(frozen=True)
class Speed:
    """In tokens a second."""

    prefill: float
    decode: float = 0
    accepted: float | None = None  # how many of the answer's tokens a draft supplied

    @classmethod
    def median(cls, runs: Sequence["Speed"]) -> "Speed":
        prefill, decode = statistics.median(run.prefill for run in runs), statistics.median(run.decode for run in runs)
        accepted = [run.accepted for run in runs if run.accepted is not None]
        return cls(prefill, decode, statistics.median(accepted) if accepted else None)


Engine = Callable[[Prompt, int], Speed]  # from a prompt and the number of decoding steps after it


class Measurement(TypedDict):
    """For an embedder or a reranker, the time to the first token is the time for one text."""

    engine: str
    device: str
    load_seconds: float
    cold_first_token_seconds: float  # in the first request after loading
    first_token_seconds: float
    prompt_tokens_per_second: float
    tokens_per_second: float | None  # None if the model does not generate
    accepted_tokens: float | None  # of an answer, from the draft; None without one
    peak_memory_bytes: int  # with mapped files, so weights that are repacked count twice
    private_memory_bytes: int  # after the last run, without mapped files


def measure(
    engine: str, device: str, library: str, load: Callable[[], Engine], prompts: Sequence[Prompt], steps: int
) -> Measurement:
    """For a fresh process. The first prompt warms the engine up, and the others give the medians."""
    import_module(library)
    start = time.perf_counter()
    run = load()
    seconds = time.perf_counter() - start
    cold, *warm = (run(prompt, steps) for prompt in prompts)
    speed, length = Speed.median(warm), len(prompts[0].tokens)
    return Measurement(
        engine=engine,
        device=device,
        load_seconds=seconds,
        cold_first_token_seconds=length / cold.prefill,
        first_token_seconds=length / speed.prefill,
        prompt_tokens_per_second=speed.prefill,
        tokens_per_second=speed.decode if steps else None,
        accepted_tokens=speed.accepted,
        peak_memory_bytes=peak_memory(),
        private_memory_bytes=private_memory(),
    )


def genai_engine(recipe: LoadRecipe) -> Engine:
    export = recipe.export
    return pipeline_engine(recipe.load(), export.task, export.is_split, bool(recipe.drafting))


def pipeline_engine(
    pipeline: Any, task: str = "text-generation", as_text: bool = False, drafts: bool = False
) -> Engine:
    def generate(prompt: Prompt, steps: int) -> Speed:
        config = late.genai.GenerationConfig(max_new_tokens=1 + steps, ignore_eos=True, apply_chat_template=False)
        request = prompt.text if as_text else late.ov.Tensor(np.array([prompt.tokens], np.int64))
        result = pipeline.generate(request, generation_config=config)
        metrics, accepted = result.perf_metrics, accepted_tokens(result) if drafts else None
        prefill = 1000 * metrics.get_num_input_tokens() / metrics.get_ttft().mean
        return Speed(prefill, 1000 / metrics.get_tpot().mean, accepted)

    def encode(prompt: Prompt) -> Speed:
        start, texts = time.perf_counter(), [prompt.text]
        pipeline.rerank(prompt.query, texts) if task == "rerank" else pipeline.embed_documents(texts)
        return Speed(len(prompt.tokens) / (time.perf_counter() - start))

    def run(prompt: Prompt, steps: int) -> Speed:
        try:
            return generate(prompt, steps) if steps else encode(prompt)
        except RuntimeError as error:
            raise OutputError(f"OpenVINO cannot run the model: {late.pipelines.cause_of(error)}.") from error

    return run


def llama_engine(paths: Sequence[Path], context_length: int, task: str = "text-generation") -> Engine:
    """As llama-bench runs it. Unlike `Session`, it repacks the weights, and computes only the last token's logits."""
    ll = late.llama_cpp
    logging.getLogger("llama-cpp-python").setLevel(logging.ERROR)
    ll.llama_backend_init()
    model_params, params = ll.llama_model_default_params(), ll.llama_context_default_params()
    model_params.n_gpu_layers = 0
    params.n_threads = params.n_threads_batch = physical_cores()
    params.n_ctx = params.n_batch = context_length
    params.swa_full = False
    if task != "text-generation":
        params.embeddings, params.n_ubatch = True, context_length
    if task == "rerank":
        params.pooling_type = ll.LLAMA_POOLING_TYPE_RANK
    names = (ctypes.c_char_p * len(paths))(*map(os.fsencode, paths))
    model = ll.llama_model_load_from_splits(names, len(paths), model_params)
    if not (context := model and ll.llama_init_from_model(model, params)):
        raise SourceError(f"llama.cpp cannot load the model for {context_length:,} tokens; memory may be short.")

    def feed(tokens: list[int]) -> float:
        start, array = time.perf_counter(), (ll.llama_token * len(tokens))(*tokens)
        if ll.llama_decode(context, ll.llama_batch_get_one(array, len(tokens))):
            raise OptionError("llama.cpp cannot run the prompt; give the file that the folder was exported from.")
        ll.llama_synchronize(context)
        return time.perf_counter() - start

    def run(prompt: Prompt, steps: int) -> Speed:
        if memory := ll.llama_get_memory(context):
            ll.llama_memory_clear(memory, False)
        prefill = len(prompt.tokens) / feed(prompt.tokens)
        seconds = sum(feed([token]) for token in np.resize(prompt.tokens, steps).tolist())
        return Speed(prefill, steps and steps / seconds)

    weakref.finalize(run, lambda: (ll.llama_free(context), ll.llama_model_free(model)))
    return run
