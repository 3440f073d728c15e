"""How matrices are picked, shared and written."""

import tracemalloc

import numpy as np
import openvino as ov
import openvino.opset13 as ops
import pytest

from gguf2ir.errors import SourceError
from gguf2ir.source import open_gguf
from gguf2ir.weights import Matrix, Quantized, Role, WeightStore, load_profile
from tests.weights.files import (
    IN_F32,
    core,
    ggml_dequantize,
    ggml_quantize,
    noise,
    relative_error,
    sample,
    save,
    save_linear,
    stacked,
    store_of,
    weights_of,
    write_gguf,
)


def test_rows_are_picked_and_ordered(tmp_path):
    data, expected = sample("Q4_K", (64, 512))
    rows = tuple(range(63, 30, -1))
    actual = weights_of(save_linear(store_of(tmp_path, "Q4_K", (64, 512), data), tmp_path, rows=rows))
    assert relative_error(actual, expected[list(rows)]) < 0.001


def two_stacks(folder, first, second):
    tensors = {"w": (first[0], (2, 32, 256), first[1]), "v": (second[0], (2, 32, 256), second[1])}
    return WeightStore(open_gguf(write_gguf(folder / "w.gguf", tensors)), load_profile("cpu"))


@pytest.mark.parametrize("types", [("Q4_K", "Q4_K"), ("MXFP4", "MXFP4"), ("F16", "F16"), ("Q4_0", "Q6_K")])
def test_two_stacks_are_interleaved(tmp_path, types):
    halves = [(name, ggml_quantize(noise(2, 32, 256, seed=seed), name)) for seed, name in enumerate(types)]
    actual = stacked(two_stacks(tmp_path, *halves), tmp_path, second="v")
    for start, (name, data) in enumerate(halves):
        assert relative_error(actual[:, start::2], ggml_dequantize(data, name).reshape(2, 32, 256)) < 0.001


def test_the_damaged_one_of_two_stacks_is_named(tmp_path):
    sound, damaged = noise(2, 32, 256).astype(np.float16), noise(2, 32, 256).astype(np.float16)
    damaged[1, 3, 3] = np.nan
    with pytest.raises(SourceError, match="Tensor v holds NaN"):
        stacked(two_stacks(tmp_path, ("F16", sound), ("F16", damaged)), tmp_path, second="v")


@pytest.mark.parametrize("profile", ["cpu", "cpu-fast", "gpu", "npu"])
@pytest.mark.parametrize("type_name", ["Q4_K", "Q6_K", "MXFP4"])
def test_a_tied_embedding_is_stored_once(tmp_path, profile, type_name):
    store = store_of(tmp_path, type_name, (32, 512), sample(type_name)[0], profile)
    ids = ops.parameter([1, -1], np.int64, name="ids")
    rows = store.lookup(ids.output(0), Matrix("w", Role.embedding))
    path = save(store, [rows, store.linear(rows, Matrix("w", Role.head), "head")], [ids], tmp_path)
    (tensor,) = store.plan().tensors
    assert tensor.roles == ("embedding", "head")
    assert path.with_suffix(".bin").stat().st_size < tensor.bytes + 256
    embedded, logits = core().compile_model(path, "CPU", IN_F32)(np.arange(32)[None]).to_tuple()
    assert relative_error(logits[0], embedded[0] @ embedded[0].T) < 0.001


@pytest.mark.parametrize("profile", ["cpu", "gpu", "npu", "npu-fp16"])
@pytest.mark.parametrize("type_name", ["Q4_0", "Q4_K", "Q6_K", "MXFP4", "F16"])
def test_rows_that_are_picked_before_they_are_decompressed_are_the_same(tmp_path, profile, type_name):
    store = store_of(tmp_path, type_name, (32, 512), ggml_quantize(noise(32, 512), type_name), profile)
    assert_both_lookups_agree(store, tmp_path)


def test_also_if_f16_turns_out_not_to_hold_the_scales(tmp_path):
    store = store_of(tmp_path, "F32", (32, 512), noise(32, 512) * np.float32(1e-12), "npu")
    assert_both_lookups_agree(store, tmp_path)
    assert "f32" in store.plan().tensors[0].layout


def assert_both_lookups_agree(store, folder):
    ids = ops.parameter([-1, -1], np.int64, name="ids")
    lookups = [store.lookup(ids.output(0), Matrix("w", Role.embedding), on_device=each) for each in (False, True)]
    compiled = core().compile_model(save(store, lookups, [ids], folder), "CPU", IN_F32)
    usual, picked = compiled(np.arange(32)[::-1].reshape(2, 16).copy()).to_tuple()
    assert relative_error(picked, usual) < 0.001


@pytest.mark.parametrize(("profile", "scales"), [("cpu", "f32"), ("gpu", "f16")])
def test_the_cpu_gets_scales_that_it_need_not_convert_in_memory(tmp_path, profile, scales):
    store = store_of(tmp_path, "Q4_K", (64, 512), sample("Q4_K", (64, 512))[0], profile)
    store.linear(ops.parameter([1, 512], np.float32).output(0), Matrix("w", Role.attention), "product")
    types = {each.get_friendly_name(): each.get_element_type().get_type_name() for each in store.placeholders}
    assert types["w/scales"] == scales
    assert types["w/shifts"] != "f32"


def test_a_matrix_that_the_model_does_not_use_is_left_out(tmp_path):
    store = store_of(tmp_path, "Q4_K", (64, 512), sample("Q4_K", (64, 512))[0])
    unused = ops.parameter([1, 1, 512], np.float32)
    store.linear(unused.output(0), Matrix("w", Role.attention, tuple(range(32))), "unused")
    assert len(core().read_model(save_linear(store, tmp_path)).inputs) == 1
    assert [tensor.shape for tensor in store.plan().tensors] == [(64, 512)]


def test_the_model_in_memory_is_the_saved_one(tmp_path):
    store = store_of(tmp_path, "Q4_K", (32, 512), sample("Q4_K")[0], "gpu")
    x = ops.parameter([-1, -1, 512], np.float32, name="x")
    outputs = [store.linear(x.output(0), Matrix("w", Role.attention), "projection")]
    in_memory = store.materialize(ov.Model(outputs, [x, *store.placeholders]))
    np.testing.assert_array_equal(weights_of(in_memory), weights_of(save(store, outputs, [x], tmp_path)))


@pytest.mark.parametrize("profile", ["cpu", "gpu", "npu"])
def test_the_bytes_do_not_depend_on_the_run_or_the_number_of_cores(tmp_path, monkeypatch, profile):
    data, written = np.tile(sample("Q4_K")[0], 161), []
    for cores in (1, 5):
        monkeypatch.setattr("gguf2ir.weights.writer.usable_cores", lambda cores=cores: cores)
        (folder := tmp_path / str(cores)).mkdir()
        path = save_linear(store_of(folder, "Q4_K", (161 * 32, 512), data, profile), folder)
        written.append((path.read_bytes(), path.with_suffix(".bin").read_bytes()))
    assert written[0] == written[1]


@pytest.mark.parametrize("profile", ["cpu", "npu"])
def test_a_large_tensor_is_never_held_whole(tmp_path, monkeypatch, profile):
    monkeypatch.setattr("gguf2ir.weights.writer.usable_cores", lambda: 2)
    store = store_of(tmp_path, "Q6_K", (4096 * 32, 512), np.tile(sample("Q6_K")[0], 4096), profile)
    tracemalloc.start()
    save_linear(store, tmp_path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < store.plan().total_bytes * 0.6


def test_calibrated_rows_replace_plain_rounding_and_the_rest_follow(tmp_path):
    values = noise(64, 256)

    def calibration(jobs):
        (job,) = jobs
        np.testing.assert_array_equal(job.read(store.model).values(0, 64), values)
        yield job, 10, Quantized(np.full((4, 256), -3, np.int8), np.full((4, 2), 0.5, np.float32))

    store = store_of(tmp_path, "F32", values.shape, values, "npu")
    actual = weights_of(save_linear(store, tmp_path, calibration=calibration))
    assert (actual[10:14] == -1.5).all()
    others = np.r_[:10, 14:64]
    assert relative_error(actual[others], values[others]) < 0.12


def test_small_tensors_come_whole_and_integers_stay_integers(tmp_path):
    table = np.arange(24, dtype=np.int32).reshape(4, 6) + 2**24
    assert (store_of(tmp_path, "I32", table.shape, table).values("w") == table).all()
    data, expected = sample("Q5_0")
    (folder := tmp_path / "floats").mkdir()
    np.testing.assert_array_equal(store_of(folder, "Q5_0", expected.shape, data).values("w"), expected)
