"""The groups in which the CPU rounds activations fit the matrices."""

import numpy as np
import openvino.opset13 as ops
import pytest

from gguf2ir.source import open_gguf
from gguf2ir.weights import Matrix, Role, WeightStore, load_profile
from tests.weights.files import core, relative_error, sample, save, write_gguf

OPTION = "DYNAMIC_QUANTIZATION_GROUP_SIZE"


def compiled(folder, profile, type_names, role=Role.feed_forward):
    tensors = {f"w{index}": (name, (32, 512), sample(name)[0]) for index, name in enumerate(type_names)}
    store = WeightStore(open_gguf(write_gguf(folder / "w.gguf", tensors)), load_profile(profile))
    x = ops.parameter([-1, -1, 512], np.float32, name="x")
    path = save(store, [store.linear(x.output(0), Matrix(name, role), name) for name in tensors], [x], folder)
    return core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})


@pytest.mark.parametrize(
    ("profile", "type_names", "group"),
    [
        ("cpu", ["Q6_K"], 16),
        ("cpu", ["Q3_K", "Q2_K", "Q4_K"], 16),
        ("cpu", ["Q6_K", *["Q4_K"] * 3], 32),
        ("cpu", ["TQ2_0"], 32),
        ("cpu", ["F16"], 32),
        ("cpu-fast", ["Q4_K", "Q6_K"], 64),
        ("cpu-fast", ["Q4_0", "Q6_K"], 32),
        ("npu", ["Q8_0"], 32),
    ],
)
def test_the_plugin_takes_the_group_that_suits_most_weights(tmp_path, profile, type_names, group):
    model, x = compiled(tmp_path, profile, type_names), np.random.default_rng(0).standard_normal((1, 3, 512), "f4")
    assert model.get_property(OPTION) == group
    for name, found in zip(type_names, model(x).to_tuple(), strict=True):
        assert relative_error(found, x @ sample(name)[1].T) < (0.015 if profile == "cpu" else 0.14)


def test_an_image_encoder_keeps_the_plugins_group(tmp_path):
    assert compiled(tmp_path, "cpu-fast", ["F16"], Role.encoder).get_property(OPTION) == 32


@pytest.mark.parametrize("group", [0, 32])
def test_a_profiles_own_group_stands(tmp_path, group):
    profile = tmp_path / "own.toml"
    profile.write_text(f'version = 1\nextends = "cpu-fast"\n[runtime_options]\n{OPTION} = {group}')
    assert compiled(tmp_path, profile, ["Q4_K"]).get_property(OPTION) == group
