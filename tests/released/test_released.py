"""What earlier releases wrote still opens. Each format version has a folder and a profile here; never remake them."""

import tarfile
from pathlib import Path

import openvino_genai as genai
import pytest

import gguf2ir
from gguf2ir.folder.manifest import list_files, read_manifest
from tests.support.command import succeed
from tests.support.tiny_models import write_tiny_model

HERE = Path(__file__).parent


@pytest.fixture
def released(tmp_path):
    """A tiny model, and its export with `profile-1.toml` by the release that brought manifest 1."""
    with tarfile.open(HERE / "manifest-1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    return write_tiny_model(tmp_path / "model.gguf"), tmp_path / "export"


def test_a_folder_of_manifest_1_verifies_chats_and_is_replaced_whole(released):
    source, folder = released
    assert read_manifest(folder)["format_version"] == 1
    verification = gguf2ir.verify(source, folder, tokens=32)
    assert verification.problems == []
    assert [notice for notice in verification.notices if "--tokenizer-only --overwrite" in notice]
    assert succeed("chat", folder, "--device", "CPU", "--prompt", "Hello", "--max-new-tokens", "4").stdout
    gguf2ir.export(source, folder, overwrite=True, verify=False)
    assert list_files(folder) == read_manifest(folder)["files"]


@pytest.mark.usefixtures("utf8_paths")
def test_a_folder_of_manifest_1_is_compiled_and_keeps_all_that_it_said(released, monkeypatch):
    folder = released[1]
    before = read_manifest(folder)
    monkeypatch.setattr("gguf2ir.npu.compiling._compiler_for", lambda wanted: ("4000", {"NPUW_DEVICES": "CPU"}))
    pipeline = genai.LLMPipeline(folder, "NPU", **gguf2ir.compile(folder, max_prompt=64).properties)
    plain = genai.LLMPipeline(folder, "NPU", NPUW_DEVICES="CPU", MAX_PROMPT_LEN=64)
    assert pipeline.generate("Hello", max_new_tokens=4) == plain.generate("Hello", max_new_tokens=4)
    after = read_manifest(folder)
    assert {key: after[key] for key in before} == before | {"files": sorted([*before["files"], "npu-4000-64.blob"])}


def test_a_profile_of_version_1_chooses_the_layouts_that_it_did(released):
    source, folder = released
    now = gguf2ir.inspect(source, profile=HERE / "profile-1.toml").tensors
    assert now == read_manifest(folder)["tensors"]
    assert len({tensor["layout"] for tensor in now}) == 3


def test_a_folder_of_manifest_1_is_described_and_gets_a_new_tokenizer(released):
    source, folder = released
    before = read_manifest(folder)
    text = succeed("inspect", folder).stdout
    assert f"--profile {before['profile']}.toml" in text
    assert "did not record all its options" in text
    gguf2ir.export(source, folder, tokenizer_only=True, overwrite=True)
    after = read_manifest(folder)
    assert {key for key in before if before[key] != after[key]} <= {"tokenizer", "files"}
    assert after["files"] == list_files(folder)
    assert succeed("chat", folder, "--device", "CPU", "--prompt", "Hello", "--max-new-tokens", "4").stdout
