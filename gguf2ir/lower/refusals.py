"""Nodes that make inference fail with a message. OpenVINO has no op for that."""

import numpy as np
import openvino as ov
import openvino.opset13 as opset
import openvino.opset17 as opset17

from gguf2ir.lower.tensors import Value, floats, ints, output_of, rank_of, reshape, size_along


def fail_with(node: ov.Node, message: str) -> None:
    """OpenVINO's error holds the name of the node that failed. The brackets set it off from the rest."""
    node.set_friendly_name(f"[{message}]")


def refused_if(excess: Value, message: str, value: Value, *, gpu_input: Value = None) -> Value:
    """`value`, unless the one integer in `excess` is positive. Then inference raises an error that holds `message`.

    If `excess` follows from shapes alone, a model with static shapes fails as it is loaded, or else never.
    If it follows from data, the NPU cannot compile the model. For a GPU, give any integer input as `gpu_input`.

    The error comes once `value` is computed. In a model with a cache, that must be after the last layer: GenAI keeps
    a failed prompt in its prefix cache whether or not the layers have filled it, and answers later prompts from it.
    """
    rank, element = rank_of(value), output_of(value).get_element_type()
    one_if_refused = opset.minimum(opset.maximum(reshape(excess, (1,)), ints([0])), ints([1]))
    size = opset.add(one_if_refused, ints([1]))
    corner = opset.slice(value, ints([0] * rank), ints([1] * rank), ints([1] * rank))
    if gpu_input is not None:
        size = _from_data(size, corner, gpu_input)
    # Only a Reshape is named on the GPU. Two of its sizes vary, as the plugins would replace a single one with -1.
    misfit = opset.reshape(corner, opset.maximum(size, ints([1, 0])), special_zero=False)
    # The CPU lets a Reshape pass when the same sizes come again, but not a Range that is too long for this pair.
    pair = opset.gather(reshape(opset.absolute(misfit), (-1,)), ints([0, 0]), ints(0))
    length = opset.squeeze(opset.add(size, ints([1])), ints(0))
    compared = opset.greater(opset.range(ints(0), length, ints(1), element.get_type_name()), pair)
    for node in (misfit, compared):
        fail_with(node, message)
    zero = opset.convert(opset.gather(compared, ints([0]), ints(0)), element)
    return opset.add(value, reshape(zero, (1,) * rank))


def refused_if_paged(tokens: Value, message: str, value: Value) -> Value:
    """`value`, in a model that fails with `message` as it is converted for PagedAttention. `tokens` are [B, T, ...].

    That makes T a static 1, and two lengths then differ in a branch which the plugins remove.
    """
    misfit = opset.add(opset.concat([tokens] * 2, 1), opset.concat([tokens] * 3, 1))
    fail_with(misfit, message)
    never = opset.convert(opset.reduce_max(misfit, ints(range(rank_of(tokens)))), ov.Type.f32)
    return opset.multiply(value, opset.select(ov.op.Constant(np.array(True)), floats(1, rank_of(value)), never))


def refused_before_2026_3(message: str, value: Value) -> Value:
    """`value`, in a model that older releases cannot read. They name the op that they lack, which is never run."""
    ones = floats(np.ones((1, 1, 1)))
    unknown = opset17.grouped_matmul(ones, ones)
    fail_with(unknown, message)
    return opset.multiply(value, opset.convert(opset.gather(opset.shape_of(unknown), ints(0), ints(0)), ov.Type.f32))


def _from_data(size: Value, corner: Value, integers: Value) -> Value:
    """The same size, for which the GPU must wait until `corner` is computed, and which it checks in every step.

    Or else its queued kernels would go on to read the next request's inputs, and the same request would pass when it
    came again. If a size came from `corner` by any way but a ShapeOf, the whole model would be kept in f32.
    """
    at_most_one = size_along(opset.non_zero(reshape(corner, (1,))), 1)
    first = opset.minimum(opset.gather(reshape(integers, (-1,)), ints([0]), ints(0)), ints([1]))
    return opset.maximum(opset.maximum(size, at_most_one), first)
