"""Nodes that stop a model from loading on a device where it could be wrong. Their names become OpenVINO's error.

Each barrier is a tensor that holds a single one. The other devices compute or remove it as they load the model, and
"AUTO" goes on to the CPU.
"""

import numpy as np
import openvino as ov
import openvino.opset14 as ops

_PREFERRED_INPUTS = ("input_ids", "inputs_embeds")  # GenAI knows the others by the nodes that read them.
_ONE = np.ones((1, 1), np.float32)
_SCALAR = np.zeros(0, np.int64)


def bar_other_devices(model: ov.Model, device: str, *, is_encoder: bool, npu_obstacle: str) -> None:
    """`npu_obstacle` says why the NPU pipeline cannot run a language model, even one that is exported for the NPU."""
    generates = bool(model.get_sinks())
    entry = min(filter(_readers, model.inputs), key=lambda port: port.names.isdisjoint(_PREFERRED_INPUTS))
    if generates and (device != "NPU" or npu_obstacle):
        message = f"This model is exported for the {device}; export with --device NPU"
        message = f"This model is not for the NPU: {npu_obstacle}" if device == "NPU" else message
        _multiply(entry, _readers(entry), _not_when_static(entry, message))
    if device == "CPU" or (device == "NPU" and is_encoder):  # Neither is scaled into the range of f16.
        _multiply(
            entry, _readers(entry), _only_on_the_cpu("This model is exported for the CPU; export with --device GPU")
        )
    elif device == "NPU" and generates:
        head, message = _head_input(model), "This model is exported for the NPU; export with --device GPU"
        states = head.get_source_output()
        _multiply(states, [head], _not_on_the_gpu_unless_static(states, message))


def _not_on_the_gpu(message: str, ones: ov.Node | np.ndarray = _ONE) -> ov.Node:
    """The GPU plugin has no Inverse, and constant folding leaves it."""
    return _named(ops.inverse(ones), message)


def _only_on_the_cpu(message: str) -> ov.Node:
    """The NPU's compiler has an Inverse, but takes only a constant for an axis."""
    axis = ops.convert(ops.reshape(_not_on_the_gpu(message), _SCALAR, False), ov.Type.i32)
    return ops.scatter_update(_ONE, np.zeros(1, np.int32), _ONE, axis)


def _not_when_static(entry: ov.Output, message: str) -> ov.Node:
    """The NPU pipeline first makes all shapes static, and then finds a misfit in a branch that is never taken."""
    flat = ops.reshape(entry, np.array([1, -1], np.int64), False)
    misfit = _named(ops.add(ops.concat([flat] * 2, 1), ops.concat([flat] * 3, 1)), message)
    never = ops.convert(ops.reduce_max(misfit, np.ones(1, np.int64), True), ov.Type.f32)
    return ops.select(np.ones((1, 1), bool), _ONE, never)


def _not_on_the_gpu_unless_static(value: ov.Output, message: str) -> ov.Node:
    """Only the shape of the Inverse is used, so the NPU's compiler folds it away."""
    first_size = np.zeros(1, np.int64), np.int64(0)
    batch = ops.gather(ops.shape_of(value), *first_size)
    inverse = _not_on_the_gpu(message, ops.broadcast(_ONE, ops.concat([batch, np.ones(2, np.int64)], 0)))
    return ops.minimum(ops.gather(ops.shape_of(inverse), *first_size), np.ones(1, np.int64))


def _head_input(model: ov.Model) -> ov.Input:
    """A place that is in none of the NPU pipeline's patterns, unlike the inputs, nor in a part that repeats."""
    node = model.results[0]
    while node.get_type_name() != "MatMul":
        node = node.input_value(0).get_node()
    return node.input(0)


def _named(node: ov.Node, message: str) -> ov.Node:
    node.set_friendly_name(f"[{message}.]")
    return node


def _readers(value: ov.Output) -> list[ov.Input]:
    return [reader for reader in value.get_target_inputs() if reader.get_node().get_type_name() != "ShapeOf"]


def _multiply(value: ov.Output, readers: list[ov.Input], one: ov.Node) -> None:
    alike = ops.reshape(one, np.ones(len(value.get_partial_shape()), np.int64), False)
    product = ops.multiply(value, ops.convert(alike, value.get_element_type()))
    for reader in readers:
        reader.replace_source_output(product.output(0))
