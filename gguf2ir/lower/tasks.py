"""A graph's output, in the shape that its task's pipeline reads."""

import openvino.opset13 as opset

from gguf2ir.lower.inputs import Inputs
from gguf2ir.lower.rules.matrices import pooled
from gguf2ir.lower.tensors import Value, ints, reshape, unsqueeze
from gguf2ir.results import Task


def for_task(output: Value, task: Task, inputs: Inputs) -> Value:
    if task == "rerank":
        return reshape(output, (0, 1))
    if task == "embedding":  # The pipeline takes slot 0 for the first token, even if it pads on the left.
        is_padding = unsqueeze(opset.equal(inputs.attention_mask, ints([[0]])), 2)
        return opset.select(is_padding, pooled(output, "CLS", inputs), output)
    return output
