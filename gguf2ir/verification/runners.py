"""The export's outputs on each of GenAI's backends. This runs in the worker."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import openvino as ov
from openvino._offline_transformations import paged_attention_transformation

from gguf2ir.npu.properties import SIZE_STEP, Properties, pipeline, rounded_limit
from gguf2ir.verification.backends import Backend
from gguf2ir.verification.exported import ExportedModel
from gguf2ir.verification.passages import SINGLE_STEPS, Passage

Feed = Callable[[np.ndarray, int], np.ndarray]  # (new tokens, how many came before) -> their logits
TOKENS_AT_A_TIME = 256
_NPU_STEPS = 16
_BLOCK_SIZE = 32  # tokens in a block of PagedAttention's cache, on the CPU
_CACHES = ("key_cache.", "value_cache.")
_NEARLY_ONE = 1 - 2.0**-24  # the last f32 below it


def outputs(export: ExportedModel, backend: Backend, passages: Sequence[Passage]) -> list[np.ndarray]:
    """The logits, embeddings or scores of each passage."""
    if backend.name == "pipeline":
        return (_pipeline_scores if export.task == "rerank" else _pipeline_embeddings)(export, backend, passages)
    model = ov.Core().read_model(export.model_path)
    if not export.generates:
        request = compiled(model, backend).create_infer_request()
        return [_pooled(request, passage, export) for passage in passages]
    # Other text runs first, so that a recurrent state which is not reset spoils every passage, even the first.
    earlier = [Passage((passages[0].rows[0][::-1].copy(),), 1)] if has_recurrent_state(model) else []
    if backend.name == "npu":
        return _static_logits(model, backend, [*earlier, *passages], export.npu_properties)[len(earlier) :]
    longest = max(passage.size for passage in passages)
    feed = _paged_feed(model, backend, longest) if backend.name == "pa" else _feed(compiled(model, backend))
    return [_logits(feed, passage, _cuts(passage.size)) for passage in (*earlier, *passages)][len(earlier) :]


def continuation(export: ExportedModel, backend: Backend, prompt: np.ndarray, count: int) -> np.ndarray:
    """The `count` tokens that `LLMPipeline` writes greedily."""
    import openvino_genai as genai

    if backend.name == "npu":
        properties: dict[str, Any] = {"MAX_PROMPT_LEN": rounded_limit(len(prompt)), "MIN_RESPONSE_LEN": SIZE_STEP}
        properties |= export.npu_properties
    else:  # Left to itself, GenAI falls back to SDPA without a word.
        properties = {"ATTENTION_BACKEND": backend.name.upper()}
    pipeline = genai.LLMPipeline(export.folder, backend.plugin, **backend.properties | properties)
    config = genai.GenerationConfig(max_new_tokens=count, ignore_eos=True)
    return np.array(pipeline.generate(ov.Tensor(prompt[None].copy()), config).tokens[0], np.int64)


def has_recurrent_state(model: ov.Model) -> bool:
    return any(variable.get_info().variable_id.startswith("cache_params.") for variable in model.get_variables())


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


def compiled(model: ov.Model, backend: Backend, **more: Any) -> ov.CompiledModel:
    return ov.Core().compile_model(model, backend.plugin, backend.properties | more)


def _feed(model: ov.CompiledModel, rows: slice = slice(None)) -> Feed:
    request = model.create_infer_request()
    return lambda tokens, past: step(request, tokens, past)[0][0, rows]


def _paged_feed(model: ov.Model, backend: Backend, length: int) -> Feed:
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

    def feed(tokens: np.ndarray, past: int) -> np.ndarray:
        end = past + len(tokens)
        blocks = -(-end // _BLOCK_SIZE)
        for table in tables if not past else ():
            table.data[...] = 0
        inputs = {
            "input_ids": tokens,
            "position_ids": range(past, end),
            "max_context_len": end,
            "past_lens": [past],
            "subsequence_begins": [0, len(tokens)],
            "block_indices": range(blocks),
            "block_indices_begins": [0, blocks],
            # Convolutions and recurrent layers read their state from one block, and write it back there.
            "la.block_indices": [0, 0],
            "la.block_indices_begins": [0, 2],
            "la.past_lens": [past],
            "la.cache_interval": [length],  # With 0, the state space kernel would write nothing back.
        }
        for name in inputs.keys() & ports.keys():
            request.set_tensor(name, ov.Tensor(np.array(inputs[name], ports[name].element_type.to_dtype())))
        return request.infer()[0][:, 0]

    return feed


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


def _static_logits(
    model: ov.Model, backend: Backend, passages: Sequence[Passage], needed: Properties
) -> list[np.ndarray]:
    """The NPU pipeline gives only the last token's logits, so fewer tokens are compared, one at a time."""
    properties = pipeline(rounded_limit(max(passage.size for passage in passages)), SIZE_STEP) | needed
    feed = _feed(compiled(model, backend, **properties), rows=slice(-1, None))
    return [_logits(feed, each, [0, *range(max(each.size - _NPU_STEPS + 1, 2), each.size + 1)]) for each in passages]


def _pooled(request: ov.InferRequest, passage: Passage, export: ExportedModel) -> np.ndarray:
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


def _pipeline_embeddings(export: ExportedModel, backend: Backend, passages: Sequence[Passage]) -> list[np.ndarray]:
    import openvino_genai as genai

    pooling = getattr(genai.TextEmbeddingPipeline.PoolingType, export.pooling or "MEAN")
    options = {"pooling_type": pooling, "normalize": False}
    is_static = backend.device.startswith("NPU")
    if is_static:
        longest = max(len(row) for passage in passages for row in passage.rows)
        options |= {"batch_size": 1, "max_length": longest, "pad_to_max_length": True}
    embed = genai.TextEmbeddingPipeline(export.folder, backend.device, **options).embed_documents
    batches = [[[text] for text in each.texts] if is_static else [list(each.texts)] for each in passages]
    return [np.concatenate(list(map(embed, each)), dtype=np.float32) for each in batches]


def _pipeline_scores(export: ExportedModel, backend: Backend, passages: Sequence[Passage]) -> list[np.ndarray]:
    import openvino_genai as genai

    pipeline = genai.TextRerankPipeline(export.folder, backend.device, top_n=max(len(each.texts) for each in passages))
    logits = []
    for passage in passages:
        ranking = sorted(pipeline.rerank(passage.query, list(passage.texts)))
        probabilities = np.clip([[score] for _, score in ranking], np.finfo(np.float32).tiny, _NEARLY_ONE)
        logits.append(np.log(probabilities / (1 - probabilities)).astype(np.float32))
    return logits
