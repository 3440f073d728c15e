"""Nodes that make inference fail with a message. OpenVINO has no op for that."""

import numpy as np
import openvino as ov
import openvino.opset13 as opset

from gguf2ir.lower.tensors import Value, ints, output_of, rank_of, reshape


def refused_if(excess: Value, message: str, value: Value) -> Value:
    """`value`, unless the one integer in `excess` is positive. Then inference raises an error that holds `message`.

    A Range grows too long for the constant that it is multiplied with, and the plugins name the node that fails.
    If `excess` follows from shapes alone, a model with static shapes fails as it is loaded, or else loses these nodes.
    If it follows from data, the NPU cannot compile the model.

    In a model with a cache, `value` must come after the last layer. GenAI keeps a failed prompt in its prefix cache
    whether or not the layers have filled it, and answers later prompts from it.
    """
    one_if_refused = opset.minimum(opset.maximum(reshape(excess, (1,)), ints([0])), ints([1]))
    length = opset.squeeze(opset.add(one_if_refused, ints([2])), ints(0))
    zeros = opset.multiply(opset.range(ints(0), length, ints(1), "i32"), ov.op.Constant(np.array([1, 0], np.int32)))
    zeros.set_friendly_name(message)
    zero = opset.convert(opset.reduce_sum(zeros, ints([0]), keep_dims=True), output_of(value).get_element_type())
    return opset.add(value, reshape(zero, (1,) * rank_of(value)))
