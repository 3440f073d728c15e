"""For a model that the user saves with `openvino.save_model`."""

import numpy as np
import openvino as ov
import openvino.opset13 as ops


def keep_precision_when_saved(model: ov.Model) -> None:
    """That function rounds all constants to f16, unless it finds a compressed one. So the smallest becomes one."""
    floats = [
        x for x in model.get_ordered_ops() if x.get_type_name() == "Constant" and x.get_element_type() == ov.Type.f32
    ]
    smallest = min(floats, key=lambda constant: constant.get_byte_size())
    readers = smallest.output(0).get_target_inputs()
    same = ops.multiply(ops.convert(ops.constant(np.ones(smallest.shape, np.uint8)), "f32"), smallest)
    for reader in readers:
        reader.replace_source_output(same.output(0))
