"""The export in GenAI's own pipelines. This runs in the worker."""

from collections.abc import Sequence

import numpy as np
import openvino as ov
import openvino_genai as genai

from gguf2ir.verification.export import Export
from gguf2ir.verification.passages import Passage
from gguf2ir.verification.setups import Setup

_NEARLY_ONE = 1 - 2.0**-24  # the last f32 below it


def continuation(export: Export, setup: Setup, prompt: np.ndarray, count: int) -> np.ndarray:
    """The `count` tokens that follow greedily."""
    properties = setup.properties | setup.limits(len(prompt))
    if setup.backend != "npu":  # Left to itself, GenAI falls back without a word.
        properties["ATTENTION_BACKEND"] = setup.backend.upper()
    pipeline = genai.LLMPipeline(export.folder, setup.plugin, **properties)
    config = genai.GenerationConfig(max_new_tokens=count, ignore_eos=True)
    return np.array(pipeline.generate(ov.Tensor(prompt[None].copy()), config).tokens[0], np.int64)


def encoded(export: Export, setup: Setup, passages: Sequence[Passage]) -> list[np.ndarray]:
    """From texts to embeddings or scores, through the tokenizer and the pipeline's own padding and pooling."""
    return (_scores if export.task == "rerank" else _embeddings)(export, setup, passages)


def _embeddings(export: Export, setup: Setup, passages: Sequence[Passage]) -> list[np.ndarray]:
    pooling = getattr(genai.TextEmbeddingPipeline.PoolingType, export.pooling or "MEAN")
    options = {"pooling_type": pooling, "normalize": False}
    is_static = setup.device.startswith("NPU")
    if is_static:
        longest = max(len(row) for passage in passages for row in passage.rows)
        options |= {"batch_size": 1, "max_length": longest, "pad_to_max_length": True}
    embed = genai.TextEmbeddingPipeline(export.folder, setup.device, **options).embed_documents
    batches = [[[text] for text in each.texts] if is_static else [list(each.texts)] for each in passages]
    return [np.concatenate(list(map(embed, each)), dtype=np.float32) for each in batches]


def _scores(export: Export, setup: Setup, passages: Sequence[Passage]) -> list[np.ndarray]:
    pipeline = genai.TextRerankPipeline(export.folder, setup.device, top_n=max(len(each.texts) for each in passages))
    logits = []
    for passage in passages:
        ranking = sorted(pipeline.rerank(passage.query, list(passage.texts)))
        probabilities = np.clip([[score] for _, score in ranking], np.finfo(np.float32).tiny, _NEARLY_ONE)
        logits.append(np.log(probabilities / (1 - probabilities)).astype(np.float32))
    return logits
