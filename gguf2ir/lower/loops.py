"""A recurrence over the tokens, as an OpenVINO Loop."""

from collections.abc import Callable, Sequence

import numpy as np
import openvino as ov
import openvino.opset13 as opset

from gguf2ir.lower.tensors import Value, floats, ints, output_of, unsqueeze

Step = Callable[..., tuple[Value, Value]]


def scan(step: Step, state: Value, sequences: Sequence[Value], axis: int, like: Value) -> tuple[Value, Value]:
    """The last state and all outputs, which have the shape of `like`.

    `step(state, *slices)` gives the next state and one token's output; slices and output keep `axis`, with size 1.
    The order of inputs and results, and the buffer for the outputs, are those that the plugins' fusions expect.
    """
    shape = opset.shape_of(like)
    buffer = opset.broadcast(floats(0), shape)
    token = ov.op.Parameter(ov.Type.i32, ov.PartialShape([]))
    slices = [_parameter(sequence, single_axis=axis) for sequence in sequences]
    state_before, buffer_before = _parameter(state), _parameter(like)
    state_after, output = step(state_before, *slices)
    buffer_after = opset.scatter_update(buffer_before, unsqueeze(token, 0), output, ints(axis))
    results = [ov.op.Constant(np.array([True])), state_after, buffer_after]

    count = opset.convert(opset.gather(shape, ints(axis), ints(0)), ov.Type.i32)
    loop = opset.loop(count, ov.op.Constant(np.array(True)))
    loop.set_function(ov.Model(results, [token, *slices, state_before, buffer_before], "step"))
    for parameter, sequence in zip(slices, sequences, strict=True):
        loop.set_sliced_input(parameter, output_of(sequence), 0, 1, 1, -1, axis)
    loop.set_merged_input(state_before, output_of(state), output_of(state_after))
    loop.set_merged_input(buffer_before, output_of(buffer), output_of(buffer_after))
    loop.set_special_body_ports([0, 0])
    outputs = loop.get_iter_value(output_of(buffer_after), -1)
    return loop.get_iter_value(output_of(state_after), -1), outputs


def _parameter(value: Value, single_axis: int | None = None) -> ov.op.Parameter:
    sizes = enumerate(output_of(value).get_partial_shape())
    return ov.op.Parameter(ov.Type.f32, ov.PartialShape([ov.Dimension(1) if a == single_axis else d for a, d in sizes]))
