"""`--quality good` and `best`, from the file to the logits."""

import os

import numpy as np
import pytest

import gguf2ir
from gguf2ir.errors import SourceError
from tests.calibrate.models import MORE_SEEN, convert, losses, weights, write_uneven_model
from tests.support.tiny_architectures import EXPERTS, HIDDEN, WIDTH
from tests.support.tiny_models import write_tiny_model
from tests.weights.test_lora import pairs, write_adapter


@pytest.fixture
def long_dataset(tmp_path):
    (path := tmp_path / "long.txt").write_text(MORE_SEEN, "utf-8")
    return path


def levels(source, profile="npu", **options):
    dataset = options.pop("dataset")
    calibrated = (convert(source, profile, quality=level, dataset=dataset, **options)[0] for level in ("good", "best"))
    return convert(source, profile, quality="fast", **options)[0], *calibrated


def test_with_the_built_in_text_a_model_gets_the_same_layout_less_loss_and_the_same_bytes_again(uneven, tmp_path):
    def export(name, quality, **options):
        return gguf2ir.export(uneven, tmp_path / name, device="NPU", quality=quality, verify=False, **options).output

    seen = []
    folders = export("fast", "fast"), export("good", "good"), export("best", "best", progress=seen.append)
    fast, good, best = losses(uneven, *(folder / "openvino_model.xml" for folder in folders))
    assert good < 0.65 * fast
    assert best < 0.8 * good
    assert len({(folder / "openvino_model.xml").read_bytes() for folder in folders}) == 1
    assert len({(f / "openvino_model.bin").read_bytes() for f in (folders[1], export("again", None))}) == 1
    steps = [progress for progress in seen if progress.stage == "Calibrating"]
    done = [progress.done for progress in steps]
    assert len(set(done)) > 10
    assert done == sorted(done)
    assert done[-1] == steps[-1].total


# phi3 has fused matrices that are split, gpt-oss interleaved experts, and gemma3 a tied head and no plain residual.
@pytest.mark.parametrize(
    ("kind", "file_type", "profile"),
    [("phi3", "Q8_0", "npu-cw"), ("gpt-oss", "F32", "npu"), ("gemma3", "Q4_K_S", "gpu"), ("lfm2", "F32", "cpu-fast")],
)
def test_each_level_loses_less(tmp_path, long_dataset, kind, file_type, profile):
    # With all experts in use, no near tie in a router can decide the comparison.
    settings = {"expert_used_count": EXPERTS} if kind == "gpt-oss" else {}
    source = write_uneven_model(tmp_path / "model.gguf", kind, file_type, settings=settings)
    fast, good, best = losses(source, *levels(source, profile, dataset=long_dataset))
    assert best < good < fast


def test_calibration_sees_the_adapters(tmp_path, long_dataset):
    source = write_uneven_model(tmp_path / "model.gguf")
    adapter = write_adapter(tmp_path / "a.gguf", pairs(source, lambda name: "blk" in name), alpha=25.0)
    fast, good, best = losses(source, *levels(source, dataset=long_dataset, lora=[adapter]), lora=adapter)
    assert losses(source, convert(source, quality="fast")[0], lora=adapter)[0] > 5 * fast
    assert best < good < 0.8 * fast


@pytest.mark.parametrize("quality", ["good", "best"])
def test_experts_that_saw_no_tokens_are_rounded_plainly(tmp_path, dataset, quality):
    bias = np.where(np.arange(EXPERTS) < 4, 0, -100).astype(np.float32)
    source = write_uneven_model(tmp_path / "model.gguf", "gpt-oss", tensors={"blk.0.ffn_gate_inp.bias": bias})
    model, notices = convert(source, quality=quality, dataset=dataset)
    ours, plain = (
        np.frombuffer(weights(each)["blk.0.ffn_down_exps.weight"], np.uint8).reshape(EXPERTS, -1)
        for each in (model, convert(source, quality="fast")[0])
    )
    assert (ours == plain).all(1).tolist() == (bias < 0).tolist()
    assert "too little data for blk.0." in notices
    assert ("The dataset has only" in notices) or quality == "good"


def test_an_encoder_is_calibrated_too(tmp_path):
    source = write_tiny_model(tmp_path / "model.gguf", "bert")
    ours, plain = weights(convert(source)[0]), weights(convert(source, quality="fast")[0])
    assert ours["blk.1.ffn_down.weight"] != plain["blk.1.ffn_down.weight"]


def test_an_exact_profile_has_nothing_to_calibrate(uneven):
    assert "nothing to calibrate" in convert(uneven, "cpu", quality="best")[1]


@pytest.mark.parametrize("quality", ["good", "best"])
def test_a_damaged_tensor_is_named(tmp_path, quality):
    damaged = {"blk.0.ffn_up.weight": np.full((HIDDEN, WIDTH), np.nan, np.float32)}
    with pytest.raises(SourceError, match=r"blk\.0\.ffn_up\.weight holds NaN"):
        convert(write_tiny_model(tmp_path / "model.gguf", tensors=damaged), quality=quality)


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="Only here can a test take cores away")
@pytest.mark.parametrize("quality", ["good", "best"])
def test_the_bytes_do_not_depend_on_the_cores(uneven, dataset, quality):
    cores, on_all = os.sched_getaffinity(0), weights(convert(uneven, quality=quality, dataset=dataset)[0])
    os.sched_setaffinity(0, {min(cores)})
    try:
        assert weights(convert(uneven, quality=quality, dataset=dataset)[0]) == on_all
    finally:
        os.sched_setaffinity(0, cores)
