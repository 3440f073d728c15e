"""Setting apart an op that has more readers than the ops that are like it."""

import numpy as np
import openvino as ov
import openvino.opset13 as opset

from gguf2ir.verification.readers import set_unusual_ops_apart


def chain(path, tapped):
    """Four like ops in a row, of which the `tapped` ones are also added to the result."""
    x = opset.parameter([-1, -1, 8], np.float32)
    steps = [x]
    for _ in range(4):
        steps.append(opset.sin(steps[-1]))
    total = steps[-1]
    for place in tapped:
        total = opset.add(total, steps[place])
    ov.save_model(ov.Model([total], [x]), path, compress_to_fp16=False)
    return path


def run(path):
    inputs = np.linspace(-3, 3, 16, dtype=np.float32).reshape(1, 2, 8)
    return ov.compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(inputs)[0]


def test_the_unusual_op_gets_one_reader_and_the_values_stay(tmp_path):
    path = chain(tmp_path / "model.xml", tapped=[2])
    expected = run(path)
    assert set_unusual_ops_apart(path)
    model = ov.Core().read_model(path)
    sines = [node for node in model.get_ordered_ops() if node.get_type_name() == "Sin"]
    assert [len(node.output(0).get_target_inputs()) for node in sines] == [1, 1, 1, 1]
    np.testing.assert_array_equal(run(path), expected)
    assert not set_unusual_ops_apart(path)


def test_a_regular_model_is_left_as_it_is(tmp_path):
    path = chain(tmp_path / "model.xml", tapped=[])
    before = path.read_bytes()
    assert not set_unusual_ops_apart(path)
    assert path.read_bytes() == before
