"""The outputs of an embedder or a reranker. This runs in the worker."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import openvino as ov

from gguf2ir.npu.properties import DEFAULT_PROMPT
from gguf2ir.runtime.export import Export
from gguf2ir.runtime.recipe import LoadRecipe
from gguf2ir.system.gauge import Gauge
from gguf2ir.verification import pieces
from gguf2ir.verification.backends import Backend
from gguf2ir.verification.passages import Passage

_NEARLY_ONE = 1 - 2.0**-24  # the last f32 below it


def outputs(export: Export, backend: Backend, passages: Sequence[Passage]) -> list[np.ndarray]:
    """The embeddings or scores of each passage."""
    if backend.name == "pipeline":
        return (_pipeline_scores if export.task == "rerank" else _pipeline_embeddings)(export, backend, passages)
    request = ov.Core().compile_model(export.model_path, backend.plugin, backend.properties).create_infer_request()
    return [_pooled(_run(passage, request)[0], passage, export) for passage in passages]


def outputs_in_pieces(export: Export, passages: Sequence[Passage], gauge: Gauge) -> list[np.ndarray]:
    calls = [partial(_run, passage) for passage in passages]
    results = pieces.results(ov.Core().read_model(export.model_path), export.tensors, calls, gauge.set)
    return [_pooled(each[0], passage, export) for each, passage in zip(results, passages, strict=True)]


def _run(passage: Passage, request: ov.InferRequest, **carried: np.ndarray) -> Any:
    lengths = np.array([len(row) for row in passage.rows])
    mask = np.arange(lengths.max()) < lengths[:, None]
    ids = np.zeros(mask.shape, np.int64)
    ids[mask] = np.concatenate(passage.rows)
    inputs = {"input_ids": ids, "attention_mask": mask.astype(np.int64), **carried}
    return request.infer({port.any_name: inputs[port.any_name] for port in request.model_inputs})


def _pooled(result: np.ndarray, passage: Passage, export: Export) -> np.ndarray:
    if export.task == "rerank":
        return result
    # Each position holds the pooled vector, except in a folder from release 0.1.0.
    states = [rows[: len(tokens)] for rows, tokens in zip(result, passage.rows, strict=True)]
    place = {"CLS": slice(1), "LAST_TOKEN": slice(-1, None)}.get(export.pooling or "", slice(None))
    return np.array([rows[place].mean(0) for rows in states])


def _pipeline_embeddings(export: Export, backend: Backend, passages: Sequence[Passage]) -> list[np.ndarray]:
    is_npu, properties = backend.device == "NPU", dict[str, object](normalize=False)
    if is_npu and (longest := max(len(row) for each in passages for row in each.rows)) > DEFAULT_PROMPT:
        properties["MAX_PROMPT_LEN"] = longest
    embed = LoadRecipe.of(export, backend.device, properties).load().embed_documents
    batches = [[[text] for text in each.texts] if is_npu else [list(each.texts)] for each in passages]
    return [np.concatenate(list(map(embed, each)), dtype=np.float32) for each in batches]


def _pipeline_scores(export: Export, backend: Backend, passages: Sequence[Passage]) -> list[np.ndarray]:
    pipeline = LoadRecipe.of(export, backend.device, {"top_n": max(len(each.texts) for each in passages)}).load()
    logits = []
    for passage in passages:
        ranking = sorted(pipeline.rerank(passage.query, list(passage.texts)))
        probabilities = np.clip([[score] for _, score in ranking], np.finfo(np.float32).tiny, _NEARLY_ONE)
        logits.append(np.log(probabilities / (1 - probabilities)).astype(np.float32))
    return logits
