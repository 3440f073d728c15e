"""`gguf2ir serve` against llama.cpp's server, and against GenAI's pipeline with no server around it."""

import json
import random
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import httpx2 as httpx
import numpy as np
import openvino as ov
import openvino_genai as genai
import psutil

import gguf2ir
from benchmarks import servers
from benchmarks.report import Row, Setup
from examples.sample_model import sample_gguf
from gguf2ir.system.resources import format_bytes, physical_cores, private_memory

_PROMPT_TOKENS, _NEW_TOKENS, _ROUNDS = 128, 64, 5
_LLAMA, _BARE = "llama-server", "GenAI's pipeline alone"
# From a prompt for each client to the seconds until each one's first token.
_Contender = Callable[[list[list[int]]], list[float]]


def speed(setup: Setup) -> Iterator[Row]:
    yield "Clients", "Run by", "First token", "Tokens/s", f"Against {_LLAMA}", "Against the pipeline"
    source, program = sample_gguf("Q8_0", "360M"), servers.llama_server_program()
    if program is None:
        raise RuntimeError("This needs llama-server, or micromamba to install it")
    folder = gguf2ir.export(source, setup.scratch / "out", verify=False).output
    peer_options = "--parallel", "8", "--ctx-size", "4096", "--threads", str(physical_cores())
    with ExitStack() as stack:
        http = stack.enter_context(httpx.Client(trust_env=False, timeout=None))
        contenders: dict[str, _Contender] = {
            "gguf2ir serve": partial(_over_http, http, stack.enter_context(servers.ours(folder))[0]),
            _BARE: partial(_bare, _pipeline(folder)),
            _LLAMA: partial(
                _over_http, http, stack.enter_context(servers.llama_cpps(program, source, *peer_options))[0]
            ),
        }
        for clients in (1, 8):
            runs = [[_timed(each, clients) for each in contenders.values()] for _ in range(1 + _ROUNDS)]
            results = dict(zip(contenders, np.median(runs[1:], axis=0), strict=True))
            for name, (first, rate) in results.items():
                ratios = (f"{rate / results[peer][1]:.2f}×" for peer in (_LLAMA, _BARE))
                yield str(clients), name, f"{first:.2f} s", f"{rate:.1f}", *ratios


def memory(setup: Setup) -> Iterator[Row]:
    yield "Requests", "Private memory"
    folder = gguf2ir.export(sample_gguf("Q8_0"), setup.scratch / "out", context_length=2048, verify=False).output
    with servers.ours(folder) as (url, process), httpx.Client(trust_env=False, timeout=None) as http:
        for done in range(200, 1001, 200):
            for _ in range(200 // 4):
                _over_http(http, url, _prompts(4, 16), new_tokens=2)
            yield f"{done:,}", format_bytes(_memory(process))


def _memory(process: psutil.Process) -> int:
    return sum(private_memory(each.pid) for each in (process, *process.children(recursive=True)))


def _prompts(count: int, tokens: int) -> list[list[int]]:
    """No cache holds them."""
    return [random.choices(range(100, 30_000), k=tokens) for _ in range(count)]


def _timed(contender: _Contender, clients: int) -> tuple[float, float]:
    start = time.perf_counter()
    firsts = contender(_prompts(clients, _PROMPT_TOKENS))
    return statistics.mean(firsts), clients * _NEW_TOKENS / (time.perf_counter() - start)


def _over_http(http: httpx.Client, url: str, prompts: list[list[int]], new_tokens: int = _NEW_TOKENS) -> list[float]:
    def ask(prompt: list[int]) -> float:
        fields = {"prompt": prompt, "max_tokens": new_tokens, "temperature": 0, "ignore_eos": True, "stream": True}
        start = time.perf_counter()
        with http.stream("POST", f"{url}/v1/completions", json=fields) as reply:
            lines = (line for line in reply.raise_for_status().iter_lines() if line.startswith("data: {"))
            chunks = [(time.perf_counter() - start, line) for line in lines]
        if json.loads(chunks[-1][1].removeprefix("data: "))["choices"][0]["finish_reason"] != "length":
            raise RuntimeError(f"The answer ended early: {chunks[-1][1]}")
        return chunks[0][0]

    with ThreadPoolExecutor(len(prompts)) as pool:
        return list(pool.map(ask, prompts))


def _pipeline(folder: Path) -> Any:
    scheduler = genai.SchedulerConfig()
    scheduler.enable_prefix_caching, scheduler.cache_size = True, 1
    return genai.ContinuousBatchingPipeline(folder, scheduler, "CPU")


def _bare(pipeline: Any, prompts: list[list[int]]) -> list[float]:
    config, start, firsts = genai.GenerationConfig(max_new_tokens=_NEW_TOKENS, ignore_eos=True), time.perf_counter(), {}
    handles = [pipeline.add_request(n, ov.Tensor(np.array([ids], np.int64)), config) for n, ids in enumerate(prompts)]
    while pipeline.has_non_finished_requests():
        pipeline.step()
        for number, handle in enumerate(handles):
            if number not in firsts and handle.can_read() and any(x.generated_ids for x in handle.read().values()):
                firsts[number] = time.perf_counter() - start
    return list(firsts.values())
