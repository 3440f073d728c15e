"""The check at the end of an export."""

from types import SimpleNamespace

import numpy as np
import psutil
import pytest

import gguf2ir
from gguf2ir.folder.manifest import read_manifest
from gguf2ir.system import worker
from tests.graph.test_f16_range import LARGE_HIDDEN_LAYER
from tests.support.command import refuse, succeed
from tests.support.tiny_architectures import WIDTH
from tests.support.tiny_models import VOCABULARY, write_tiny_model
from tests.verify import faults

pytestmark = pytest.mark.usefixtures("in_process")


def test_the_loss_is_printed_and_recorded(tiny_gguf, tiny_export, tmp_path):
    exact = read_manifest(tiny_export)["verification"]
    assert (exact["kl_divergence"], exact["top1_agreement"], exact["tokens"]) == (0, 1, 64)
    assert exact["summary"].startswith("none: it picks llama.cpp's next token 100% of the time")
    assert (
        "slight: it picks llama.cpp's next token"
        in succeed("export", tiny_gguf, tmp_path, "-d", "NPU", "--quality", "fast").stdout
    )


@pytest.mark.parametrize(
    ("kind", "file_type", "profile", "fault"),
    [
        ("llama", "Q4_K_M", "cpu", faults.slightly_wrong_rotation),
        ("qwen3moe", "Q4_K_M", "cpu", faults.wrong_rotation),
        ("gemma3", "Q8_0", "cpu", faults.dropped_window),
        ("llama", "F16", "gpu", faults.wrong_rotation),
        ("llama", "Q8_0", "npu", faults.wrong_rotation),
        ("llama", "Q8_0", "npu", faults.slightly_wrong_rotation),
    ],
)
def test_a_fault_fails_the_export(tmp_path, monkeypatch, kind, file_type, profile, fault):
    source = write_tiny_model(tmp_path / "tiny.gguf", kind, file_type)
    faults.plant(monkeypatch, fault)
    assert "above the tolerance of" in refuse("export", source, tmp_path / "out", "-p", profile)
    assert list(tmp_path.iterdir()) == [source]


def test_outputs_that_are_not_finite_fail_it_unless_the_check_is_off(tiny_gguf, tmp_path, monkeypatch):
    faults.plant(monkeypatch, faults.overflow)
    with pytest.raises(gguf2ir.VerificationError, match="its outputs are not finite"):
        gguf2ir.export(tiny_gguf, tmp_path / "out", device="NPU", quality="fast")
    assert gguf2ir.export(tiny_gguf, tmp_path / "out", verify=False).verification is None


def test_a_damaged_source_gets_the_blame(tmp_path):
    source = write_tiny_model(tmp_path / "tiny.gguf", tensors={"output_norm.weight": np.full(WIDTH, np.nan, "f4")})
    assert "the file is damaged" in refuse("export", source, tmp_path / "out")


def test_a_profile_that_ruins_the_model_is_refused(tmp_path):
    head = np.random.default_rng(0).normal(size=(VOCABULARY, WIDTH)).astype("f4")  # for sharp predictions
    source = write_tiny_model(tmp_path / "tiny.gguf", tensors={"output.weight": head})
    command = "export", source, tmp_path / "out", "--profile", "npu-cw", "--quality", "fast"
    assert "this profile ruins the model" in refuse(*command)
    assert not (tmp_path / "out").exists()
    succeed(*command, "--no-verify")
    [problem] = gguf2ir.verify(source, tmp_path / "out", device="CPU", tokens=64).problems
    assert "this profile ruins the model" in problem


def test_activations_beyond_f16_are_refused_for_a_gpu_unless_they_are_scaled(tmp_path, monkeypatch):
    source = write_tiny_model(tmp_path / "tiny.gguf", tensors=LARGE_HIDDEN_LAYER)
    scaled = gguf2ir.export(source, tmp_path / "scaled", device="GPU")
    assert not any("range of f16" in x for x in scaled.notices)
    assert all(
        layer["error"] <= layer["limit"]
        for layer in gguf2ir.verify(source, scaled.output, tokens=32, layers=True).layers
    )
    monkeypatch.setattr("gguf2ir.parts.language.fit_activations", lambda *arguments: {})
    assert "beyond the range of f16" in refuse("export", source, tmp_path / "gpu", "--device", "GPU")


def test_an_export_whose_check_would_not_fit_is_refused_before_it_is_written(tiny_gguf, tmp_path, monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=2**28, total=2**34))
    stages = []
    with pytest.raises(gguf2ir.OptionError, match=r"takes .* of memory, and 268.4 MB is free; .*--no-verify"):
        gguf2ir.export(tiny_gguf, tmp_path / "out", progress=lambda progress: stages.append(progress.stage))
    assert not any("weights" in stage for stage in stages)


def test_an_export_is_not_published_if_memory_runs_out_in_the_check(tiny_gguf, tmp_path, monkeypatch):
    def run_out(*arguments):
        raise MemoryError

    monkeypatch.setattr(worker, "started", run_out)
    assert "Memory ran out" in refuse("export", tiny_gguf, tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("context_length", [256, 1024])
def test_llama_cpp_takes_the_longrope_factors_that_the_export_has(tmp_path, context_length):
    source = write_tiny_model(tmp_path / "tiny.gguf", "phi3")
    assert gguf2ir.export(source, tmp_path / "out", context_length=context_length).verification["kl_divergence"] == 0
