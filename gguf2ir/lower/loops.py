"""A recurrence as an OpenVINO Loop."""

from collections.abc import Callable, Sequence

import numpy as np
import openvino as ov
import openvino.opset13 as opset

from gguf2ir.lower.tensors import Value, floats, ints, output_of, unsqueeze


def scan(
    step: Callable[..., tuple[Value, Value]],
    state: Value,
    sequences: Sequence[Value],
    axis: int,
    buffer_like: Value | None = None,
) -> tuple[Value, Value]:
    """Gives the last state and all outputs.

    `step(state, *slices)` gives the next state and one token's output; slices and output keep `axis`, with size 1.
    The plugins fuse only a loop that writes its outputs into a buffer, shaped as `buffer_like`, and that has this
    order of inputs and results. Unfused, such a loop copies the whole buffer at each step.
    """
    token = ov.op.Parameter(ov.Type.i32, ov.PartialShape([]))
    slices = [_parameter(sequence, single_axis=axis) for sequence in sequences]
    state_before = _parameter(state)
    state_after, output = step(state_before, *slices)
    carried = [(state_before, state, state_after)]
    if buffer_like is not None:
        buffer = _parameter(buffer_like)
        output = opset.scatter_update(buffer, unsqueeze(token, 0), output, ints(axis))
        carried.append((buffer, opset.broadcast(floats(0), opset.shape_of(buffer_like)), output))

    count = opset.convert(opset.gather(opset.shape_of(sequences[-1]), ints(axis), ints(0)), ov.Type.i32)
    loop = opset.loop(count, ov.op.Constant(np.array(True)))
    results = [ov.op.Constant(np.array([True])), state_after, output]
    loop.set_function(
        ov.Model(list(map(output_of, results)), [token, *slices, *(parameter for parameter, _, _ in carried)], "step")
    )
    for parameter, sequence in zip(slices, sequences, strict=True):
        loop.set_sliced_input(parameter, output_of(sequence), 0, 1, 1, -1, axis)
    for parameter, first, following in carried:
        loop.set_merged_input(parameter, output_of(first), output_of(following))
    loop.set_special_body_ports([0, 0])
    if buffer_like is None:
        outputs = loop.get_concatenated_slices(output_of(output), 0, 1, 1, -1, axis)
    else:
        outputs = loop.get_iter_value(output_of(output), -1)
    return loop.get_iter_value(output_of(state_after), -1), outputs


def _parameter(value: Value, single_axis: int | None = None) -> ov.op.Parameter:
    sizes = enumerate(output_of(value).get_partial_shape())
    return ov.op.Parameter(ov.Type.f32, ov.PartialShape([ov.Dimension(1) if a == single_axis else d for a, d in sizes]))
