"""Outputs of the exported model, on each of the paths that GenAI takes. This runs in the worker."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import openvino as ov

from gguf2ir.npu.properties import pipeline
from gguf2ir.verification.export import Export
from gguf2ir.verification.paged import paged_feed
from gguf2ir.verification.passages import SINGLE_STEPS, Passage
from gguf2ir.verification.setups import Setup

Feed = Callable[[np.ndarray, int], np.ndarray]  # (new tokens, how many came before) -> their logits
TOKENS_AT_A_TIME = 256
_NPU_STEPS = 16


def available_devices() -> list[str]:
    return ov.Core().available_devices


def outputs(export: Export, setup: Setup, passages: Sequence[Passage]) -> list[np.ndarray]:
    model = ov.Core().read_model(export.model_path)
    if not export.generates:
        request = compiled(model, setup).create_infer_request()
        return [_pooled(request, passage, export) for passage in passages]
    # A recurrent state that is not reset must spoil the first passage too, which with experts may speak for all.
    earlier = [Passage((passages[0].rows[0][::-1].copy(),), 1)] if has_recurrent_state(model) else []
    run = _static_logits if setup.backend == "npu" else _dynamic_logits
    return run(model, setup, [*earlier, *passages])[len(earlier) :]


def has_recurrent_state(model: ov.Model) -> bool:
    return any(variable.get_info().variable_id.startswith("cache_params.") for variable in model.get_variables())


def _dynamic_logits(model: ov.Model, setup: Setup, passages: Sequence[Passage]) -> list[np.ndarray]:
    if setup.backend == "pa":
        feed = paged_feed(model, setup, max(passage.size for passage in passages))
    else:
        feed = _feed(compiled(model, setup))
    return [_logits(feed, passage, _cuts(passage.size)) for passage in passages]


def step(request: ov.InferRequest, tokens: np.ndarray, past: int) -> Any:
    """Run the next tokens of one sequence."""
    if not past:
        request.reset_state()
    inputs = {
        "input_ids": tokens[None],
        "attention_mask": np.ones((1, past + len(tokens)), np.int64),
        "position_ids": np.arange(past, past + len(tokens), dtype=np.int64)[None],
        "beam_idx": np.zeros(1, np.int32),
    }
    names = {port.any_name for port in request.model_inputs}
    return request.infer({name: value for name, value in inputs.items() if name in names})


def compiled(model: ov.Model, setup: Setup, **more: Any) -> ov.CompiledModel:
    return ov.Core().compile_model(model, setup.plugin, setup.properties | more)


def _feed(model: ov.CompiledModel, rows: slice = slice(None)) -> Feed:
    request = model.create_infer_request()
    return lambda tokens, past: step(request, tokens, past)[0][0, rows]


def _cuts(length: int) -> Iterator[int]:
    """A prompt, more text on top of the cache, and then single tokens: each has kernels of its own."""
    yield from range(0, length * 2 // 3, TOKENS_AT_A_TIME)
    yield from range(length * 2 // 3, length - SINGLE_STEPS, TOKENS_AT_A_TIME)
    yield from range(max(length - SINGLE_STEPS, length * 2 // 3), length + 1)


def _logits(feed: Feed, passage: Passage, cuts: Iterable[int]) -> np.ndarray:
    [tokens], parts = passage.rows, []
    for start, end in pairwise(cuts):
        logits = feed(tokens[start:end], start)
        if (wanted := end - len(tokens) + passage.scored) > 0:
            parts.append(logits[-wanted:].copy())
    return np.concatenate(parts)


def _static_logits(model: ov.Model, setup: Setup, passages: Sequence[Passage]) -> list[np.ndarray]:
    """The NPU pipeline gives only the last token's logits, so fewer tokens are compared, one at a time."""
    limits = setup.limits(max(passage.size for passage in passages))
    properties = pipeline(limits["MAX_PROMPT_LEN"], limits["MIN_RESPONSE_LEN"])
    feed = _feed(compiled(model, setup, **properties), rows=slice(-1, None))
    return [_logits(feed, each, [0, *range(max(each.size - _NPU_STEPS + 1, 2), each.size + 1)]) for each in passages]


def _pooled(request: ov.InferRequest, passage: Passage, export: Export) -> np.ndarray:
    lengths = np.array([len(row) for row in passage.rows])
    mask = np.arange(lengths.max()) < lengths[:, None]
    ids = np.zeros(mask.shape, np.int64)
    ids[mask] = np.concatenate(passage.rows)
    result = request.infer({"input_ids": ids, "attention_mask": mask.astype(np.int64)})[0]
    if export.task == "rerank":
        return result
    states = [rows[:length] for rows, length in zip(result, lengths, strict=True)]
    place = {"CLS": slice(1), "LAST_TOKEN": slice(-1, None)}.get(export.pooling or "", slice(None))
    return np.array([rows[place].mean(0) for rows in states])
