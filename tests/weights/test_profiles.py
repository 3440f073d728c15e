"""What each profile makes of each matrix, and what it loses."""

import numpy as np
import pytest

from gguf2ir.source import open_gguf
from gguf2ir.weights import Role, Rows, load_profile, profile_for_device, profile_names
from gguf2ir.weights.layout import Use, choose
from tests.weights.files import (
    WEIGHT_TYPES,
    core,
    ggml_quantize,
    noise,
    plan_of,
    relative_error,
    sample,
    save_linear,
    store_of,
    weights_of,
    write_gguf,
)

ZERO_POINTS = "groups of 32, integer zero points"


def test_the_built_in_profiles_and_that_each_device_has_its_own():
    assert profile_names() == ["cpu", "cpu-fast", "gpu", "gpu-int8", "npu", "npu-cw", "npu-fp16", "npu-int8"]
    assert all(load_profile(name).device == name[:3].upper() for name in profile_names())
    assert [profile_for_device(device).name for device in ("cpu", "GPU.1", "NPU")] == ["cpu", "gpu", "npu"]


@pytest.mark.parametrize(
    ("profile", "type_name", "role", "layout"),
    [
        ("cpu", "Q4_0", "attention", "i4, groups of 32"),
        ("cpu", "Q4_K", "attention", "i4, groups of 32, offsets"),
        ("cpu", "Q4_K", "expert", "u4, groups of 32, float zero points"),
        ("cpu", "Q5_K", "attention", "i8, groups of 32, offsets"),
        ("cpu", "Q6_K", "attention", "i8, groups of 16"),
        ("cpu", "MXFP4", "attention", "f4e2m1, groups of 32"),
        ("cpu", "MXFP4", "expert", "i8, groups of 32"),
        ("cpu", "F32", "attention", "f32"),
        ("cpu", "F16", "attention", "f16"),
        ("cpu", "BF16", "attention", "bf16"),
        ("cpu-fast", "Q4_0", "attention", "i4, groups of 32"),
        ("cpu-fast", "Q4_K", "attention", "i4, groups of 64"),
        ("cpu-fast", "Q4_K", "expert", "i4, groups of 64"),
        ("cpu-fast", "Q4_K", "embedding", "i4, groups of 32, offsets"),
        ("cpu-fast", "IQ4_XS", "embedding", "i4, groups of 32"),
        ("cpu-fast", "Q6_K", "attention", "i8, one scale a row"),
        ("gpu", "Q4_0", "attention", "i4, groups of 32"),
        ("gpu", "Q4_K", "attention", f"u4, {ZERO_POINTS}"),
        ("gpu", "IQ4_XS", "attention", f"u4, {ZERO_POINTS}"),
        ("gpu", "Q5_K", "attention", f"u8, {ZERO_POINTS}"),
        ("gpu", "Q6_K", "attention", "i8, groups of 32"),
        ("gpu", "BF16", "attention", "i8, groups of 32"),
        ("gpu-int8", "Q4_K", "attention", "i8, groups of 32"),
        ("gpu-int8", "Q5_K", "expert", "i8, groups of 32"),
        ("npu", "Q4_K", "attention", "i4, groups of 128"),
        ("npu", "Q6_K", "expert", "i4, one scale a row"),
        ("npu", "Q6_K", "feed_forward", "i4, groups of 128"),
        ("npu", "Q4_0", "embedding", "i8, one scale a row"),
        ("npu", "F16", "head", "i8, one scale a row"),
        ("npu-cw", "Q8_0", "feed_forward", "i4, one scale a row"),
        ("npu-cw", "Q8_0", "head", "i8, one scale a row"),
        ("npu-fp16", "Q6_K", "feed_forward", "f16"),
        ("npu-fp16", "Q4_K", "feed_forward", "i4, groups of 128"),
        ("npu-int8", "Q8_0", "attention", "i8, one scale a row"),
        ("npu-int8", "Q8_0", "expert", "i8, one scale a row"),
        ("npu", "F32", "router", "f32"),
        ("gpu", "Q8_0", "router", "f32"),
    ],
)
def test_layout(tmp_path, profile, type_name, role, layout):
    assert plan_of(tmp_path, type_name, (32, 512), profile, Role(role)).tensors[0].layout == layout


@pytest.mark.parametrize(
    ("profile", "type_name", "fields"),
    [("cpu", "Q4_K", [4, 32, True]), ("cpu-fast", "Q6_K", [8, 0, False]), ("cpu", "F32", [16, 0, False])],
)
def test_a_record_has_the_layout_as_fields(tmp_path, profile, type_name, fields):
    [record] = plan_of(tmp_path, type_name, (32, 512), profile).records()
    assert [record[key] for key in ("bits", "group", "has_offsets")] == fields


@pytest.mark.parametrize("shape", [(8, 1024), (32, 64)])
def test_small_matrices_stay_in_floating_point(tmp_path, shape):
    assert plan_of(tmp_path, "F16", shape, "npu").tensors[0].layout == "f16"


@pytest.mark.parametrize(
    ("profile", "columns", "layout", "reason"),
    [
        ("npu", 576, "i4, groups of 64", "128 does not divide rows of 576"),
        ("npu", 160, "i8, one scale a row", "128 does not divide rows of 160"),
        ("npu-cw", 160, "i8, one scale a row", "int4 needs rows that are a multiple of 64, not 160"),
        ("gpu", 144, "i8, groups of 16", "32 does not divide rows of 144"),
        ("gpu", 131, "i8, one scale a row", "32 does not divide rows of 131"),
    ],
)
def test_a_group_that_does_not_divide_falls_back_and_says_so(tmp_path, profile, columns, layout, reason):
    values = noise(33, columns)
    store = store_of(tmp_path, "F32", values.shape, values, profile)
    assert relative_error(weights_of(save_linear(store, tmp_path)), values) < (0.11 if "i4" in layout else 0.008)
    assert [text for text in store.plan().notices if "stored as" in text] == [f"w is stored as {layout}: {reason}."]


def test_experts_that_the_npu_cannot_take_as_int4_become_int8(tmp_path):
    [notice] = plan_of(tmp_path, "Q8_0", (2, 32, 160), "npu", Role.expert).notices
    assert notice.startswith("w is stored as i8, one scale a row")


@pytest.mark.parametrize(
    ("profile", "type_name", "role", "suits"),
    [
        ("npu", "Q4_K", "expert", True),
        ("cpu", "Q8_0", "expert", True),
        ("cpu", "Q5_K", "attention", True),
        ("cpu", "Q4_0", "attention", False),
        ("gpu", "Q5_K", "attention", False),
        ("cpu-fast", "Q8_0", "expert", True),
        ("cpu", "Q4_0", "expert", False),
    ],
)
def test_the_plan_knows_what_the_npu_pipeline_loads(tmp_path, profile, type_name, role, suits):
    assert plan_of(tmp_path, type_name, (32, 512), profile, Role(role)).suits_npu == suits


@pytest.mark.parametrize(("profile", "suggested"), [("npu", True), ("npu-cw", False), ("gpu", False)])
def test_one_scale_a_row_is_suggested_for_large_npu_models(tmp_path, monkeypatch, profile, suggested):
    assert not plan_of(tmp_path, "Q8_0", (32, 512), profile).notices
    monkeypatch.setattr("gguf2ir.weights.plan._NPU_GROUPS_UP_TO", 1000)
    assert any("npu-cw" in text for text in plan_of(tmp_path, "Q8_0", (32, 512), profile).notices) == suggested


@pytest.mark.parametrize(("type_name", "advised"), [("Q4_1", True), ("Q3_K", True), ("Q5_0", False), ("Q8_0", False)])
@pytest.mark.parametrize("profile", ["npu", "npu-int8"])
def test_a_larger_source_is_advised_for_the_npu(tmp_path, profile, type_name, advised):
    assert any("A Q8_0 file" in text for text in plan_of(tmp_path, type_name, (32, 512), profile).notices) == advised


@pytest.mark.parametrize("type_name", WEIGHT_TYPES)
@pytest.mark.parametrize("profile", ["cpu-fast", "gpu", "gpu-int8", "npu"])
def test_rounding_loses_no_more_than_its_bits_explain(tmp_path, profile, type_name):
    data, expected = sample(type_name)
    store = store_of(tmp_path, type_name, expected.shape, data, profile)
    error = relative_error(weights_of(save_linear(store, tmp_path)), expected)
    (tensor,) = store.plan().tensors
    # On normal noise, 16 even steps lose about 0.1 and 256 steps about 0.007.
    assert error < (0.001 if tensor.exact else 0.13 if tensor.layout[1] == "4" else 0.01)
    assert "float zero" not in tensor.layout
    assert "offsets" not in tensor.layout
    assert profile != "npu" or "zero points" not in tensor.layout


@pytest.mark.parametrize("type_name", ["IQ4_XS", "IQ3_S"])
def test_cpu_fast_keeps_types_with_lookup_tables_near_their_size(tmp_path, type_name):
    assert plan_of(tmp_path, type_name, (32, 512), "cpu-fast").total_bytes < 1.3 * sample(type_name)[0].nbytes


def test_refitted_zero_points_beat_rounded_ones(tmp_path):
    data, expected = sample("Q4_K")
    actual = weights_of(save_linear(store_of(tmp_path, "Q4_K", expected.shape, data, "gpu"), tmp_path))
    original = noise(*expected.shape)
    groups = expected.reshape(-1, 32)
    steps = np.ptp(groups, axis=1, keepdims=True) / 15
    lowest = groups.min(1, keepdims=True)
    rounded = (groups - lowest + np.rint(lowest / steps) * steps).reshape(expected.shape)
    assert relative_error(actual, original) < relative_error(rounded, original)


def test_npu_scales_are_signed_so_that_the_largest_weight_is_kept(tmp_path):
    values = noise(32, 128)
    values[:, 5] = np.resize([1, -1], 32)
    actual = weights_of(save_linear(store_of(tmp_path, "F32", values.shape, values, "npu"), tmp_path))
    np.testing.assert_array_equal(actual[:, 5], values[:, 5])
    assert np.abs(actual - values).max() <= 1 / 16


@pytest.mark.parametrize(
    ("profile", "key", "value"),
    [
        ("gpu", ["runtime_options", "KV_CACHE_PRECISION"], "f16"),
        ("gpu-int8", ["runtime_options", "KV_CACHE_PRECISION"], "f16"),
        ("npu-cw", ["nncf", "weight_compression", "group_size"], "-1"),
    ],
)
def test_the_plugins_settings_are_in_the_model(tmp_path, profile, key, value):
    store = store_of(tmp_path, "Q8_0", (32, 512), ggml_quantize(noise(32, 512), "Q8_0"), profile)
    assert core().read_model(save_linear(store, tmp_path)).get_rt_info(key).astype(str) == value


@pytest.mark.parametrize(("type_name", "is_same"), [("Q8_0", True), ("Q6_K", False)])
def test_a_profile_that_changes_nothing_says_so(tmp_path, type_name, is_same):
    assert (
        any("changes nothing" in text for text in plan_of(tmp_path, type_name, (32, 512), "npu-fp16").notices)
        == is_same
    )


def test_a_profile_follows_the_device_that_it_is_used_for():
    fast = load_profile("cpu-fast")
    assert fast.for_device("cpu") is fast
    on_gpu = fast.for_device("GPU.1")
    assert (on_gpu.device, on_gpu.rules, on_gpu.runtime_options) == ("GPU", fast.rules, {"KV_CACHE_PRECISION": "f16"})
    assert load_profile("npu-cw").for_device("GPU").base.device == "GPU"


@pytest.mark.parametrize("device", ["GPU", "NPU"])
def test_only_the_cpu_gets_float_zero_points(tmp_path, device):
    [tensor] = plan_of(tmp_path, "Q4_K", (32, 512), load_profile("cpu").for_device(device), Role.expert).tensors
    assert (tensor.layout, tensor.exact) == (f"u8, {ZERO_POINTS}", False)


@pytest.mark.parametrize(("layers", "layout"), [("Q4_K", "i4, groups of 64"), ("Q6_K", "i8, one scale a row")])
def test_cpu_fast_shrinks_the_head_only_beside_layers_of_four_bits(tmp_path, layers, layout):
    types = {"output.weight": ("Q6_K", 128), "blk.0.ffn_up.weight": (layers, 64), "blk.0.attn_v.weight": ("Q6_K", 32)}
    tensors = {name: (kind, (rows, 256), sample(kind, (rows, 256))[0]) for name, (kind, rows) in types.items()}
    rows = Rows(open_gguf(write_gguf(tmp_path / "m.gguf", tensors)), "output.weight")
    assert choose(load_profile("cpu-fast"), rows, [Role.head], Use.table).layout.describe(256) == layout
