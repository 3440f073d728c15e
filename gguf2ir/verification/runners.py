"""The export's outputs on each of GenAI's backends. This runs in the worker."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import openvino as ov
from openvino._offline_transformations import paged_attention_transformation

from gguf2ir import late
from gguf2ir.npu.properties import SIZE_STEP, pipeline, rounded_limit
from gguf2ir.reference.images import cuts_outside
from gguf2ir.runtime.drafting import accepted_tokens
from gguf2ir.runtime.export import Export
from gguf2ir.runtime.recipe import LoadRecipe
from gguf2ir.system.gauge import Gauge
from gguf2ir.verification import pieces, pooled
from gguf2ir.verification.backends import Backend
from gguf2ir.verification.inputs import Embedder
from gguf2ir.verification.passages import SINGLE_STEPS, Passage

Feed = Callable[[Passage, int, int], np.ndarray]  # the logits of its tokens from one place up to another
TOKENS_AT_A_TIME = 256
_NPU_STEPS = 16
_BLOCK_SIZE = 32  # tokens in a block of PagedAttention's cache, on the CPU
_CACHES = ("key_cache.", "value_cache.")


def outputs(export: Export, backend: Backend, passages: Sequence[Passage]) -> list[np.ndarray]:
    """The logits, embeddings or scores of each passage."""
    if not export.generates:
        return pooled.outputs(export, backend, passages)
    model = ov.Core().read_model(export.model_path)
    earlier = _earlier(model, passages)
    embedder, longest = Embedder(export, model), max(passage.size for passage in passages)
    if backend.name == "npu":
        properties = pipeline(rounded_limit(longest), SIZE_STEP) | export.npu_properties
        return _static_logits(compiled(model, backend, **properties), embedder, [*earlier, *passages])[len(earlier) :]
    is_paged = backend.name == "pa"
    feed = _paged_feed(model, embedder, backend, longest) if is_paged else _feed(compiled(model, backend), embedder)
    return [_logits(feed, passage, _cuts(passage.size)) for passage in (*earlier, *passages)][len(earlier) :]


def outputs_in_pieces(export: Export, passages: Sequence[Passage], gauge: Gauge) -> list[np.ndarray]:
    """The same for the plain backend, in the memory of a few layers."""
    if not export.generates:
        return pooled.outputs_in_pieces(export, passages, gauge)
    model = ov.Core().read_model(export.model_path)
    embedder, every = Embedder(export, model), [*_earlier(model, passages), *passages]
    calls = [call(embedder, each, *span) for each in every for span in _spans(each, _cuts(each.size))]
    results = pieces.results(model, export.tensors, calls, gauge.set)
    return [_logits(lambda *_: next(results)[0][0], each, _cuts(each.size)) for each in every][-len(passages) :]


def _earlier(model: ov.Model, passages: Sequence[Passage]) -> list[Passage]:
    """Other text to run first, so that a recurrent state which is not reset spoils every passage, even the first."""
    return [Passage((passages[0].rows[0][::-1].copy(),), 1)] if has_recurrent_state(model) else []


def written(
    recipe: LoadRecipe, prompt: Passage, count: int, pixels: np.ndarray | None = None
) -> tuple[np.ndarray, int]:
    """The `count` tokens that GenAI's pipeline writes greedily, and how many of them a draft supplied."""
    tokens: list[int] = []

    class Collector(late.genai.StreamerBase):  # VLMPipeline returns only text.
        def write(self, token: int | list[int]) -> Any:
            tokens.extend(np.ravel(token))
            return late.genai.StreamingStatus.RUNNING

        def end(self) -> None:
            pass

    config = late.genai.GenerationConfig(max_new_tokens=count, ignore_eos=True, apply_chat_template=False)
    if recipe.export.is_split:
        images = [] if pixels is None else [ov.Tensor(pixels)]
        result = recipe.load().generate(prompt.prompt, images=images, generation_config=config, streamer=Collector())
    else:
        result = recipe.load().generate(ov.Tensor(prompt.rows[0][None].copy()), config)
        tokens = result.tokens[0]
    return np.array(tokens, np.int64), accepted_tokens(result) if recipe.drafting else 0


def has_recurrent_state(model: ov.Model) -> bool:
    return any(variable.get_info().variable_id.startswith("cache_params.") for variable in model.get_variables())


def step(request: ov.InferRequest, tokens: np.ndarray, past: int, **embedded: np.ndarray) -> Any:
    """Run the next tokens of one sequence."""
    if not past:
        request.reset_state()
    inputs = {
        "input_ids": tokens[None],
        "attention_mask": np.ones((1, past + len(tokens)), np.int64),
        "position_ids": np.arange(past, past + len(tokens), dtype=np.int64)[None],
        "beam_idx": np.zeros(1, np.int32),
        **embedded,
    }
    names = {port.any_name for port in request.model_inputs}
    return request.infer({name: value for name, value in inputs.items() if name in names})


def step_through(request: ov.InferRequest, embedder: Embedder, passage: Passage, start: int, end: int) -> Any:
    return call(embedder, passage, start, end)(request)


def call(embedder: Embedder, passage: Passage, start: int, end: int) -> pieces.Call:
    return partial(step, tokens=passage.rows[0][start:end], past=start, **embedder.stateful(passage, start, end))


def compiled(model: ov.Model, backend: Backend, **more: Any) -> ov.CompiledModel:
    return ov.Core().compile_model(model, backend.plugin, backend.properties | more)


def _feed(model: ov.CompiledModel, embedder: Embedder, rows: slice = slice(None)) -> Feed:
    request = model.create_infer_request()
    return lambda passage, start, end: step_through(request, embedder, passage, start, end)[0][0, rows]


def _paged_feed(model: ov.Model, embedder: Embedder, backend: Backend, length: int) -> Feed:
    """GenAI's pipeline shows no logits, so this does its scheduler's work for one sequence of up to `length` tokens."""
    paged_attention_transformation(model)
    request = compiled(model, backend).create_infer_request()
    ports = {port.any_name: port for port in request.model_inputs}
    tables = []
    for name, port in ports.items():
        if name.startswith(_CACHES) or "_state_table." in name:
            blocks = -(-length // _BLOCK_SIZE) if name.startswith(_CACHES) else 1
            tables.append(ov.Tensor(port.element_type, [blocks, *(x.get_length() for x in port.partial_shape[1:])]))
            request.set_tensor(name, tables[-1])

    def feed(passage: Passage, past: int, end: int) -> np.ndarray:
        blocks = -(-end // _BLOCK_SIZE)
        for table in tables if not past else ():
            table.data[...] = 0
        inputs = {
            "input_ids": passage.rows[0][past:end],
            "position_ids": range(past, end),
            **embedder.paged(passage, past, end),
            "max_context_len": end,
            "past_lens": [past],
            "subsequence_begins": [0, end - past],
            "block_indices": range(blocks),
            "block_indices_begins": [0, blocks],
            # Convolutions and recurrent layers read their state from one block, and write it back there.
            "la.block_indices": [0, 0],
            "la.block_indices_begins": [0, 2],
            "la.past_lens": [past],
            "la.cache_interval": [length],  # With 0, the state space kernel would write nothing back.
        }
        for name in inputs.keys() & ports.keys():
            request.set_tensor(name, ov.Tensor(np.array(inputs[name], ports[name].element_type.to_dtype(), order="C")))
        return request.infer()[0][:, 0]

    return feed


def _cuts(length: int) -> Iterator[int]:
    """A prompt, more text on top of the cache, and then single tokens: each has kernels of its own."""
    yield from range(0, length * 2 // 3, TOKENS_AT_A_TIME)
    yield from range(length * 2 // 3, length - SINGLE_STEPS, TOKENS_AT_A_TIME)
    yield from range(max(length - SINGLE_STEPS, length * 2 // 3), length + 1)


def _spans(passage: Passage, cuts: Iterable[int]) -> Iterator[tuple[int, int]]:
    return pairwise(cuts_outside(passage.image, cuts))


def _logits(feed: Feed, passage: Passage, cuts: Iterable[int]) -> np.ndarray:
    parts = []
    for start, end in _spans(passage, cuts):
        logits = feed(passage, start, end)
        if (wanted := end - passage.size + passage.scored) > 0:
            parts.append(logits[-wanted:].copy())
    return np.concatenate(parts)


def _static_logits(model: ov.CompiledModel, embedder: Embedder, passages: Sequence[Passage]) -> list[np.ndarray]:
    """The NPU pipeline gives only the last token's logits, so fewer tokens are compared, one at a time."""
    feed = _feed(model, embedder, rows=slice(-1, None))
    return [_logits(feed, each, [0, *range(max(each.size - _NPU_STEPS + 1, 2), each.size + 1)]) for each in passages]
