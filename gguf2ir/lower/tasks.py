"""A graph's output, in the shape that its task's pipeline reads."""

import openvino as ov
import openvino.opset13 as opset

from gguf2ir.lower.inputs import Inputs
from gguf2ir.lower.tensors import Value, floats, ints, repeat_to, reshape, size_along
from gguf2ir.results import Task


def for_task(output: Value, task: Task, inputs: Inputs) -> Value:
    if task == "rerank":
        return _ending_in_f32(reshape(output, (0, 1)), inputs)
    if task == "embedding":  # The pipeline pools again, as its caller says. Of equal rows, any way gives that row.
        return repeat_to(output, opset.concat([size_along(inputs.attention_mask, 0, 1), ints([1])], 0))
    return output


def _ending_in_f32(scores: Value, inputs: Inputs) -> Value:
    """Divided by one, in the form after which the GPU plugin keeps to f32.

    The pipeline appends a sigmoid, and in f16 that is 1 for every score above 8.3, so the best documents would tie.
    """
    one = opset.convert(opset.reduce_max(inputs.attention_mask, ints([1]), keep_dims=True), ov.Type.f32)
    return opset.divide(scores, opset.maximum(one, floats(1e-9, rank=2)))
