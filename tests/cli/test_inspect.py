import json
import tempfile
from dataclasses import replace

import pytest

import gguf2ir
from gguf2ir.folder.manifest import read_manifest
from tests.support.command import refuse, succeed
from tests.support.gguf_bytes import edited
from tests.support.tiny_models import write_tiny_model


def test_it_foretells_the_export(sample, exported):
    inspection = gguf2ir.inspect(sample("Q8_0"), device="NPU")
    folder = exported("Q8_0", "NPU")
    manifest = read_manifest(folder)
    for key in ("task", "context_length", "profile", "bits_per_weight", "backends", "tensors"):
        assert getattr(inspection, key) == manifest[key]
    assert inspection.size_bytes == pytest.approx(sum(path.stat().st_size for path in folder.iterdir()), rel=0.02)
    assert inspection.parameters == 134_515_008


def test_the_text_tells_types_layouts_fall_backs_and_backends(sample):
    text = " ".join(succeed("inspect", sample("Q4_K_M"), "--device", "npu").stdout.split())
    for part in ("135 million", "30 layers", "16 Q4_K", "will export for the NPU", "64 (fallback)", "PagedAttention"):
        assert part in text


def test_json_is_the_librarys_result_and_nothing_is_written(tiny_gguf, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    assert json.loads(succeed("inspect", tiny_gguf, "--json").stdout) == gguf2ir.inspect(tiny_gguf).to_dict()
    assert not list(tmp_path.iterdir())
    assert list(tiny_gguf.parent.iterdir()) == [tiny_gguf]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [({"general.architecture": "llama9"}, "llama9"), ({"tokenizer.ggml.model": "hybriddna"}, "hybriddna")],
)
def test_a_model_that_will_not_export_is_still_described(tiny_gguf, tmp_path, changes, cause):
    (source := tmp_path / "model.gguf").write_bytes(edited(tiny_gguf, changes))
    inspection = gguf2ir.inspect(source)
    assert not inspection.exportable
    assert cause in inspection.refusal.lower()
    assert "Q8_0" in inspection.tensor_types
    assert refuse("inspect", source) == f"Error: {inspection.refusal}"


@pytest.mark.parametrize("kind", ["phi3", "qwen3moe", "granitehybrid"])
def test_a_hub_file_is_judged_by_its_header_alone(hub, tmp_path, kind):
    source = write_tiny_model(tmp_path / "model.gguf", kind)
    hub.add("org/repo", {"model.gguf": source.read_bytes()})
    assert gguf2ir.inspect("org/repo") == replace(gguf2ir.inspect(source), source="org/repo/model.gguf")
    assert not list((tmp_path / "huggingface").rglob("*.gguf"))


def test_the_npu_is_promised_only_for_layouts_that_it_loads(tmp_path):
    source = write_tiny_model(tmp_path / "model.gguf", file_type="Q4_0")
    assert gguf2ir.inspect(source, device="NPU").backends["npu"]["supported"]
    assert "Not NPU: this export is arranged for the CPU" in succeed("inspect", source).stdout
    (profile := tmp_path / "exact.toml").write_text('version = 1\ndevice = "NPU"\n', encoding="utf-8")
    assert "Not NPU: it cannot load these layouts" in succeed("inspect", source, "--profile", profile).stdout


def test_the_graph(tiny_gguf):
    assert "blk.1.ffn_down.weight" in succeed("inspect", tiny_gguf, "--graph").stdout
