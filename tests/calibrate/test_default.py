"""An export for the NPU calibrates unasked, and never fails for that."""

import os
import re
import shutil
from pathlib import Path

import pytest

import gguf2ir
from gguf2ir.errors import OptionError, UnsupportedModelError
from tests.calibrate.models import convert, losses, weights
from tests.calibrate.test_imatrix import ENTRIES, write_current
from tests.support.command import succeed
from tests.support.tiny_models import write_tiny_model

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def plain(uneven):
    return convert(uneven, quality="fast")[0]


def test_the_built_in_text_shares_no_phrase_with_the_texts_that_measure_loss():
    def phrases(path):
        words = re.findall(r"[^\W\d_]+", path.read_text("utf-8").lower())
        return {tuple(words[start : start + 7]) for start in range(len(words) - 6)}

    ours = phrases(ROOT / "gguf2ir" / "calibrate" / "passages.toml")
    assert len(ours) > 4000
    for path in (ROOT / "benchmarks" / "held_out.txt", ROOT / "gguf2ir" / "verification" / "sample.txt"):
        assert not ours & phrases(path)


@pytest.mark.parametrize("profile", ["npu-int8", "gpu"])
def test_other_layouts_are_not_calibrated_unasked(uneven, tmp_path, profile):
    assert gguf2ir.export(uneven, tmp_path, profile=profile, verify=False).quality == "fast"


def test_the_head_is_calibrated_although_it_has_8_bits(uneven, plain):
    ours, fast = weights(convert(uneven)[0]), weights(plain)
    assert ours["output.weight"] != fast["output.weight"]
    assert ours["token_embd.weight"] == fast["token_embd.weight"]


def test_with_too_little_memory_it_is_the_fast_export(uneven, plain, tmp_path, monkeypatch):
    monkeypatch.setattr("gguf2ir.calibrate.calibrator.free_memory", lambda: 10**8)
    model, notices = convert(uneven)
    assert weights(model) == weights(plain)
    assert "of free memory" in notices
    assert gguf2ir.export(uneven, tmp_path, device="NPU", verify=False).quality == "fast"
    assert "--quality fast" in succeed("inspect", tmp_path).stdout.partition("Repeat")[2].splitlines()[0]


def refuse(*arguments):
    raise UnsupportedModelError("The graph changes", "use --quality fast")


def crash(*arguments):
    os._exit(3)


def test_only_a_calibration_that_was_asked_for_fails_the_export(uneven, plain, monkeypatch):
    monkeypatch.setattr("gguf2ir.calibrate.remote.round_model", refuse)
    model, notices = convert(uneven)
    assert weights(model) == weights(plain)
    assert "as at --quality fast. The graph changes." in notices
    with pytest.raises(UnsupportedModelError, match="graph changes"):
        convert(uneven, quality="good")


def test_the_export_and_its_check_outlive_a_crash_in_calibration(uneven, tmp_path, monkeypatch):
    monkeypatch.setattr("gguf2ir.calibrate.remote.round_model", crash)
    result = gguf2ir.export(uneven, tmp_path, device="NPU")
    assert (result.quality, result.verification["tokens"] > 0) == ("fast", True)


def test_an_importance_matrix_beside_the_source_is_used_if_it_fits(uneven, plain, tmp_path):
    source, (alone, _) = shutil.copy(uneven, tmp_path), convert(uneven)
    write_current(tmp_path / "imatrix.gguf", ENTRIES)
    helped, notices = convert(source)
    assert "used the importance matrix imatrix.gguf" in notices
    assert weights(helped) != weights(alone)
    ours, fast = losses(uneven, helped, plain)
    assert ours < 0.65 * fast

    write_current(tmp_path / "imatrix.gguf", {"blk.9.ssm_in.weight": next(iter(ENTRIES.values()))})
    model, notices = convert(source)
    assert "imatrix.gguf was not used" in notices
    assert weights(model) == weights(alone)


def test_the_time_is_announced_before_the_work(uneven, monkeypatch):
    monkeypatch.setattr("gguf2ir.calibrate.levels._MOMENT_OPERATIONS", 0)
    monkeypatch.setattr("gguf2ir.calibrate.levels._operations_a_second", lambda: 1e6)
    seen = []
    convert(uneven, progress=lambda progress: seen.append(progress.stage))
    assert re.match(r"Calibration will take about \d+ minutes", seen[seen.index("Calibrating") - 1])


def test_fast_takes_no_dataset(uneven, dataset):
    with pytest.raises(OptionError, match="leave out --dataset"):
        convert(uneven, quality="fast", dataset=dataset)


def test_the_q8_0_file_of_the_same_model_is_suggested_by_name(tmp_path):
    for name in ("one-Q4_0", "one-Q8_0", "another-Q8_0"):
        write_tiny_model(tmp_path / f"{name}.gguf", file_type=name[-4:])
    assert "same size: take one-Q8_0.gguf." in " ".join(
        gguf2ir.inspect(tmp_path / "one-Q4_0.gguf", device="NPU").notices
    )


def test_a_file_in_mxfp4_is_advised_int8_and_no_other_file(tmp_path):
    source = write_tiny_model(tmp_path / "m-MXFP4.gguf", "gpt-oss", "MXFP4_MOE")
    write_tiny_model(tmp_path / "m-Q8_0.gguf", "gpt-oss", "Q8_0")
    int4, int8 = (" ".join(gguf2ir.inspect(source, profile=name).notices) for name in ("npu", "npu-int8"))
    assert "--profile npu-int8 keeps them" in int4
    assert "Q8_0" not in int4 + int8
    assert "MXFP4" not in int8


def test_a_repository_gives_its_importance_matrix_and_the_name_of_its_q8_0_file(hub, tmp_path):
    files = {"m-Q8_0.gguf": b"", "m-Q4_0.gguf": write_tiny_model(tmp_path / "m.gguf", file_type="Q4_0").read_bytes()}
    write_current(tmp_path / "imatrix.gguf", ENTRIES)
    hub.add("org/m", files | {"m-imatrix.gguf": (tmp_path / "imatrix.gguf").read_bytes()})
    notices = convert("org/m:Q4_0")[1]
    assert "used the importance matrix m-imatrix.gguf" in notices
    assert "take org/m/m-Q8_0.gguf." in notices


def test_a_draft_is_calibrated_where_its_model_is(uneven, tmp_path):
    options = {"device": "NPU", "draft": shutil.copy(uneven, tmp_path), "verify": False}
    folders = (gguf2ir.export(uneven, tmp_path / str(q), quality=q, **options).output for q in (None, "fast"))
    ours, fast = losses(uneven, *(folder / "draft" / "openvino_model.xml" for folder in folders))
    assert ours < 0.65 * fast
