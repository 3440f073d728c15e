"""An export that stops keeps what it has finished, and the next one gives the bytes of an undisturbed one."""

import os
import shlex
import shutil
from pathlib import Path

import numpy as np
import psutil
import pytest

import gguf2ir
from gguf2ir.calibrate.journal import Journal
from gguf2ir.calibrate.remote import round_model
from gguf2ir.folder.manifest import read_manifest
from gguf2ir.pipeline.description import Description
from gguf2ir.weights import Job, Layout, Matrix, Role, quantize
from gguf2ir.weights.layout import Shift
from tests.calibrate.models import write_uneven_model
from tests.calibrate.test_imatrix import ENTRIES, write_current
from tests.support.command import invoke, succeed
from tests.support.gguf_bytes import read_files
from tests.support.tiny_architectures import HIDDEN, WIDTH
from tests.support.tiny_models import write_tiny_model
from tests.weights.test_lora import pairs, write_adapter

OUT, WORK = Path("out"), Path(".out.gguf2ir-work")


@pytest.fixture(autouse=True)
def working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def export(source, folder=OUT, **options):
    """The stages that it went through."""
    seen = []
    gguf2ir.export(source, folder, progress=seen.append, **{"profile": "npu", "verify": False} | options)
    return {progress.stage for progress in seen}


def interrupt(source, stage="Calibrating", share=0.6, **options):
    def press_ctrl_c(progress):
        if progress.stage.startswith(stage) and progress.done >= share * (progress.total or 0):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt) as caught:
        gguf2ir.export(source, OUT, progress=press_ctrl_c, **{"profile": "npu", "verify": False} | options)
    assert f"is kept in {WORK.resolve()}" in caught.value.__notes__[0]
    assert not OUT.exists()


def assert_as_undisturbed(source, **options):
    assert not WORK.exists()
    export(source, "undisturbed", **options)
    assert read_files(OUT) == read_files(Path("undisturbed"))


@pytest.mark.parametrize(("kind", "quality"), [("gpt-oss", "good"), ("llama", "best")])
def test_a_calibration_resumes_even_if_a_kept_file_is_damaged(dataset, kind, quality):
    source, options = write_uneven_model(Path("model.gguf"), kind), {"quality": quality, "dataset": dataset}
    interrupt(source, **options)
    [damaged] = WORK.rglob("1.zip")
    content = damaged.read_bytes()
    damaged.write_bytes(content[:500] + bytes(100) + content[600:])
    assert {"Resuming", "Calibrating"} <= export(source, **options)
    assert_as_undisturbed(source, **options)


@pytest.mark.parametrize("layout", [Layout("i4", 32), Layout("u4", 32, Shift.zero_point), Layout("i8", 64)], ids=str)
def test_the_journal_gives_back_what_it_took(layout):
    quantized = quantize(np.random.default_rng(0).standard_normal((8, 64), np.float32), layout)
    jobs, journal = [Job("a", Matrix("a", Role.other), frozenset(), (10, 64), layout)], Journal(Path())
    results = journal.recording(0, jobs, [(jobs[0], 2, quantized)])
    next(results)
    assert not journal.holds(0)
    assert not list(results)
    [(job, start, found)] = journal.read(0, jobs)
    assert (journal.holds(0), job, start) == (True, jobs[0], 2)
    np.testing.assert_equal(vars(found), vars(quantized))


@pytest.fixture(scope="module")
def stopped(tmp_path_factory, dataset):
    """A folder with the inputs and the work of an export that was stopped as its check began."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("stopped"))
        source = write_uneven_model(Path("model.gguf"))
        write_adapter(Path("a.gguf"), pairs(source, lambda name: "ffn_up" in name), alpha=25.0)
        shutil.copy(dataset, "text.txt")
        interrupt(source, "Comparing", verify=True, **INPUTS)
    return folder


INPUTS = {"lora": "a.gguf", "dataset": "text.txt"}


def rewrite_source():
    before = Path("model.gguf").stat()
    write_uneven_model(Path("model.gguf"), seed=1)
    os.utime("model.gguf", ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize(
    ("change", "options"),
    [
        (rewrite_source, {}),
        (
            lambda: write_adapter(Path("a.gguf"), pairs(Path("model.gguf"), lambda name: "ffn_up" in name), alpha=5.0),
            {},
        ),
        (lambda: Path("text.txt").write_text("Other words, over and over. " * 20), {}),
        (lambda: write_current(Path("imatrix.gguf"), ENTRIES), {}),
        (None, {"lora": "a.gguf:0.5"}),
        (None, {"profile": "npu-cw"}),
        (None, {"quality": "best"}),
    ],
    ids=["source", "adapter", "dataset", "imatrix", "scale", "profile", "quality"],
)
def test_work_is_not_taken_for_other_inputs(stopped, change, options):
    shutil.copytree(stopped, Path(), dirs_exist_ok=True)
    if change:
        change()
    with pytest.raises(KeyboardInterrupt):
        gguf2ir.export("model.gguf", OUT, progress=stop_at_removal, **{"profile": "npu"} | INPUTS | options)
    assert not list(WORK.rglob("weights.*"))


def stop_at_removal(progress):
    assert progress.stage not in ("Resuming", "Calibrating")
    if progress.stage.startswith("The calibration that was kept is of another"):
        raise KeyboardInterrupt


def test_work_that_another_export_does_not_use_goes_when_that_is_published(stopped):
    shutil.copytree(stopped, Path(), dirs_exist_ok=True)
    export("model.gguf", quality="fast")
    assert not WORK.exists()


@pytest.mark.parametrize("is_damaged", [False, True])
def test_work_outlives_a_refused_command_and_serves_for_another_context(stopped, is_damaged):
    shutil.copytree(stopped, Path(), dirs_exist_ok=True)
    assert "is kept in" in invoke(["export", "mistyped.gguf", OUT], None).stderr
    if is_damaged:
        with next(WORK.rglob("weights.bin")).open("r+b") as file:
            file.write(bytes(64))
    stages = export("model.gguf", context_length=64, **INPUTS)
    assert ("Calibrating" in stages, "Resuming" in stages) == (False, is_damaged)
    assert_as_undisturbed("model.gguf", context_length=64, **INPUTS)


def test_an_export_whose_llama_cpp_is_killed_in_the_check_is_finished_by_the_same_command(monkeypatch):
    faint = np.random.default_rng(0).standard_normal((HIDDEN, WIDTH), np.float32) * 1e-8  # It needs f32 scales.
    source, others = write_tiny_model(Path("model.gguf"), tensors={"blk.0.ffn_up.weight": faint}), children()

    def kill(progress):
        if progress.stage.startswith("Comparing"):
            for child in children() - others:
                child.kill()

    with pytest.raises(gguf2ir.Gguf2irError, match=r"llama\.cpp"):
        gguf2ir.export(source, OUT, profile="gpu", progress=kill)
    assert not OUT.exists()
    assert any("taken over" in stage for stage in export(source, profile="gpu", verify=True))
    assert "f16 cannot hold" in " ".join(read_manifest(OUT)["notices"])
    assert_as_undisturbed(source, profile="gpu", verify=True)


def children():
    return set(psutil.Process().children())


def test_the_sensitivity_is_measured_once(uneven):
    options = {"quality": "fast", "max_size": gguf2ir.inspect(uneven, profile="npu").size_bytes + 300_000}
    interrupt(uneven, "Writing the weights", share=0, **options)
    assert "Measuring sensitivity" not in export(uneven, **options)
    assert "Measuring sensitivity" in export(uneven, "undisturbed", **options)
    assert read_files(OUT) == read_files(Path("undisturbed"))


def run_out_of_memory(*arguments):
    for item in round_model(*arguments):
        if isinstance(item, tuple) and item[0].name.startswith("blk.1."):
            raise MemoryError
        yield item


@pytest.mark.parametrize("imatrix", [None, "imatrix.gguf"])  # Either way one lies beside the source.
def test_after_a_fallback_part_of_the_way_the_command_repeats_all_bytes(uneven, monkeypatch, imatrix):
    source = shutil.copy(uneven, ".")
    write_current(Path("imatrix.gguf"), ENTRIES)
    with monkeypatch.context() as patch:
        patch.setattr("gguf2ir.calibrate.remote.round_model", run_out_of_memory)
        result = gguf2ir.export(source, OUT, profile="npu", verify=False, imatrix=imatrix)
    assert result.quality == "fast"
    assert "Memory ran out. The finished work" in " ".join(result.notices)
    succeed(*shlex.split(Description(OUT, read_manifest(OUT)).export_command(Path("again")))[1:])
    assert read_files(OUT) == read_files(Path("again"))
    assert "Resuming" in export(source, overwrite=True, imatrix=imatrix)
    assert (read_manifest(OUT)["quality"], WORK.exists()) == ("good", False)


def refusal_before_calibration(source, **options):
    seen = []
    with pytest.raises(gguf2ir.Gguf2irError) as caught:
        gguf2ir.export(source, OUT, profile="npu", progress=seen.append, **options)
    assert not any(progress.stage == "Calibrating" for progress in seen)
    assert not WORK.exists()
    return str(caught.value)


def test_a_file_of_the_users_is_met_before_calibration(uneven):
    OUT.mkdir()
    (template := OUT / "chat_template.jinja").write_text("{{ messages[0].content }}")
    assert "will not be replaced" in refusal_before_calibration(uneven, overwrite=True, chat_template=template)


def test_a_damaged_matrix_is_met_before_calibration():
    damaged = {"blk.1.ffn_down.weight": np.full((WIDTH, HIDDEN), np.nan, np.float32)}
    assert "holds NaN" in refusal_before_calibration(write_tiny_model(Path("model.gguf"), tensors=damaged))
