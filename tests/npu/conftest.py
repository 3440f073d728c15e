import shutil

import pytest

import gguf2ir


@pytest.fixture(scope="session")
def npu_export(tiny_gguf, tmp_path_factory):
    """Tests must not change it."""
    folder = tmp_path_factory.mktemp("npu-export")
    return gguf2ir.export(tiny_gguf, folder, device="NPU", quality="fast", context_length=4096, verify=False).output


@pytest.fixture
def folder(npu_export, tmp_path):
    return shutil.copytree(npu_export, tmp_path / "módel")


@pytest.fixture
def cpu_as_npu(monkeypatch, tmp_path):
    """A Lunar Lake whose compiler is the CPU's: the pipeline, its blobs and its cache are the real ones."""
    on_cpu = {"NPUW_DEVICES": "CPU"}
    monkeypatch.setattr("gguf2ir.npu.compiling._compiler_for", lambda wanted: (wanted or "4000", on_cpu))
    monkeypatch.setattr("gguf2ir.npu.properties.present_platform", lambda: "4000")
    monkeypatch.setattr("gguf2ir.npu.properties.needed_by", lambda backends: on_cpu)
    monkeypatch.setattr("gguf2ir.runtime.machine.is_present", lambda device, present: True)
    monkeypatch.setattr("platformdirs.user_cache_path", lambda *arguments, **options: tmp_path / "cache")
