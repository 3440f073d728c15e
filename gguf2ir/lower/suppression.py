"""Tokens that a model must never write. llama.cpp's sampler rules them out, and GenAI's cannot, so the graph does."""

import numpy as np
import openvino.opset13 as opset

from gguf2ir.llama.facts import SUPPRESSION
from gguf2ir.lower.tensors import Value, floats, output_of, rank_of, static_size
from gguf2ir.source import GgufModel

_AFTER_HEAD = ("Add", "Divide", "Tanh", "Multiply")


def without_suppressed(logits: Value, model: GgufModel) -> Value:
    size = static_size(logits, -1)
    is_suppressed = np.isin(np.arange(size), model.metadata.get("tokenizer.ggml.suppress_tokens", ()))
    if not is_suppressed.any() or size != len(model.metadata.get("tokenizer.ggml.tokens", ())):
        return logits
    # GenAI computes logits for a whole prompt unless they end as it expects, and the head's MatMul plus anything does.
    head = output_of(logits)
    while head.get_node().get_type_name() in _AFTER_HEAD:
        head = head.get_node().input_value(0)
    rank = rank_of(logits)
    bias = floats(is_suppressed * SUPPRESSION, rank)
    if head == output_of(logits):
        return opset.add(head, bias)
    return opset.add(head, opset.add(opset.subtract(logits, head), bias))
