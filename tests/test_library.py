"""The public API, as a program uses it."""

import json
import subprocess
import sys
from inspect import signature

import numpy as np
import openvino as ov
import psutil
import pytest

import gguf2ir
from gguf2ir.folder.manifest import read_manifest
from tests.lower.harness import layer_types
from tests.support.gguf_bytes import LLAMA, contents, edited, gguf_bytes
from tests.support.ollama_store import add_ollama_model
from tests.support.tiny_models import write_tiny_model

TARGET = "blk.0.attn_q.weight"
EXACTLY = {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0}


def logits(model):
    ids = np.arange(5, 12)[None]
    feed = {"input_ids": ids, "attention_mask": ids * 0 + 1, "position_ids": ids - 5, "beam_idx": np.zeros(1, "i4")}
    return ov.Core().compile_model(model, "CPU", EXACTLY)(feed)["logits"]


def test_every_public_name_is_there_and_importing_loads_nothing_heavy():
    script = (
        "import json, sys, gguf2ir, gguf2ir.cli; [getattr(gguf2ir, name) for name in gguf2ir.__all__];"
        "print(json.dumps(list(sys.modules)))"
    )
    modules = json.loads(subprocess.check_output([sys.executable, "-c", script]))
    assert not {"openvino", "llama_cpp", "transformers", "huggingface_hub", "torch"} & set(modules)


def test_progress_counts_up_to_its_total_and_nothing_is_printed_or_left_open(tiny_gguf, tmp_path, capfd):
    (source := tmp_path / "model.gguf").write_bytes(tiny_gguf.read_bytes())
    reports = []
    result = gguf2ir.export(source, tmp_path / "out", progress=reports.append)
    writing = [report for report in reports if "weights" in report.stage]
    assert [report.done for report in writing] == sorted(report.done for report in writing)
    assert writing[-1].done == writing[-1].total > 0
    assert (result.output, result.task, result.device) == (tmp_path / "out", "text-generation", "CPU")
    assert capfd.readouterr() == ("", "")
    process = psutil.Process()
    assert not [each.path for each in (*process.memory_maps(), *process.open_files()) if str(tmp_path) in each.path]


def test_a_progress_callback_can_cancel(tiny_gguf, tmp_path):
    class CancelledError(Exception):
        pass

    def cancel(progress):
        if progress.done:
            raise CancelledError

    with pytest.raises(CancelledError):
        gguf2ir.export(tiny_gguf, tmp_path / "out", progress=cancel)
    assert not list(tmp_path.iterdir())


def test_convert_gives_the_exported_model_and_needs_no_file_afterwards(tiny_gguf, tiny_export, tmp_path):
    (source := tmp_path / "model.gguf").write_bytes(tiny_gguf.read_bytes())
    model = gguf2ir.convert(source)
    source.write_bytes(b"")
    np.testing.assert_array_equal(logits(model), logits(tiny_export / "openvino_model.xml"))


def test_a_converted_model_is_not_rounded_by_saving_it(tmp_path):
    model = gguf2ir.convert(source := write_tiny_model(tmp_path / "floats.gguf"))
    ov.save_model(model, tmp_path / "saved.xml")
    exported = gguf2ir.export(source, tmp_path / "out", verify=False).output / "openvino_model.xml"
    np.testing.assert_array_equal(logits(tmp_path / "saved.xml"), logits(exported))
    core = ov.Core()
    assert layer_types(core.compile_model(model, "CPU")) == layer_types(core.compile_model(exported, "CPU"))


def test_the_options_are_in_each_signature_and_another_is_refused(tiny_gguf):
    assert signature(gguf2ir.export).parameters["max_size"].annotation == int | str | None
    assert {*signature(gguf2ir.export).parameters} - {*signature(gguf2ir.inspect).parameters} == {"output"}
    with pytest.raises(TypeError, match="mmproj"):
        gguf2ir.convert(source=tiny_gguf, mmproj="auto")


def test_convert_issues_notices_as_warnings(tiny_gguf):
    with pytest.warns(UserWarning, match="made for the NPU"):
        gguf2ir.convert(tiny_gguf, device="CPU", profile="npu", quality="fast")


@pytest.mark.parametrize("way", ["one", "several", "ollama"])
def test_adapters_are_merged(tmp_path, monkeypatch, way):
    base = write_tiny_model(tmp_path / "base.gguf")
    a, b = (np.random.default_rng(0).normal(0, 0.1, shape).astype("f4") for shape in ((4, 256), (256, 4)))
    kind = {"general.type": "adapter", "adapter.type": "lora"}
    (adapter := tmp_path / "a.gguf").write_bytes(
        gguf_bytes(LLAMA | kind, {f"{TARGET}.lora_a": a, f"{TARGET}.lora_b": b})
    )
    weights = np.frombuffer(contents(base)[1][TARGET][2], "f4").reshape(256, 256)
    (tmp_path / "merged.gguf").write_bytes(edited(base, tensors={TARGET: weights + b @ a}))
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path))
    add_ollama_model(
        tmp_path, "registry.ollama.ai/library/tuned/latest", model=base.read_bytes(), adapter=adapter.read_bytes()
    )
    source, lora, scales = {
        "one": (base, adapter, [1]),
        "several": (base, [f"{adapter}:1.5", f"{adapter}:-0.5"], [1.5, -0.5]),
        "ollama": ("ollama:tuned", None, [1]),
    }[way]

    out = gguf2ir.export(source, tmp_path / "out", lora=lora).output
    expected = logits(gguf2ir.convert(tmp_path / "merged.gguf"))
    np.testing.assert_allclose(logits(out / "openvino_model.xml"), expected, atol=1e-4)
    assert [each["scale"] for each in read_manifest(out)["adapters"]] == scales
