"""What earlier releases wrote still opens. Each format version has a folder and a profile here; never remake them."""

import tarfile
from pathlib import Path

import openvino_genai as genai
import pytest

import gguf2ir
from gguf2ir.folder.manifest import list_files, read_manifest, read_stored
from tests.lower.harness import EXACT
from tests.server.harness import TOOLS, running
from tests.support.command import succeed
from tests.support.tiny_models import write_tiny_model

HERE = Path(__file__).parent
FOLDERS = {  # the tiny model and the format of each
    "manifest-1": ("llama", 1),  # from `profile-1.toml`
    "manifest-1-hybrid": ("lfm2", 1),  # from the last release that wrote manifest 1, with --paged-attention
    "manifest-2": ("llama", 2),  # for the NPU
}


def unpack(name, place):
    with tarfile.open(HERE / f"{name}.tar.xz") as archive:
        archive.extractall(place, filter="data")
    assert read_stored(place / "export")["format_version"] == FOLDERS[name][1]
    return write_tiny_model(place / "model.gguf", FOLDERS[name][0]), place / "export"


@pytest.fixture
def released(tmp_path):
    return unpack("manifest-1", tmp_path)


@pytest.mark.parametrize("name", FOLDERS)
def test_a_folder_verifies_chats_and_is_replaced_whole(name, tmp_path):
    source, folder = unpack(name, tmp_path)
    assert gguf2ir.verify(source, folder, tokens=32).problems == []
    assert succeed("chat", folder, "--device", "CPU", "--prompt", "Hello", "--max-new-tokens", "4").stdout
    gguf2ir.export(source, folder, device="CPU", overwrite=True, verify=False)
    assert [file for file in list_files(folder) if not file.endswith(".bak")] == read_manifest(folder)["files"]


@pytest.mark.parametrize("name", ["manifest-1", "manifest-1-hybrid"])
def test_a_folder_is_served(name, tmp_path):
    folder = unpack(name, tmp_path)[1]
    expected = genai.LLMPipeline(folder, "CPU", **EXACT).generate("Hello", max_new_tokens=4)
    with running(folder, EXACT) as server:
        assert server.says(max_tokens=4) == server.says(max_tokens=4, tools=TOOLS, tool_choice="none") == expected


def test_the_hybrid_of_manifest_1_still_loads_without_the_prefix_cache(tmp_path):
    summary = succeed("inspect", unpack("manifest-1-hybrid", tmp_path)[1]).stdout
    assert "scheduler_config=scheduler" in summary
    assert "--enable_prefix_caching false" in summary


def test_an_edit_to_a_folder_of_manifest_1_survives_although_nothing_shows_it(released):
    source, folder = released
    (folder / "chat_template.jinja").write_text("mine")
    gguf2ir.export(source, folder, device="CPU", overwrite=True, verify=False)
    assert (folder / "chat_template.jinja.bak").read_text() == "mine"


@pytest.mark.usefixtures("utf8_paths")
def test_a_folder_of_manifest_1_is_compiled_and_keeps_all_that_it_said(released, monkeypatch):
    folder = released[1]
    before, stored = read_manifest(folder), read_stored(folder)
    monkeypatch.setattr("gguf2ir.npu.compiling._compiler_for", lambda wanted: ("4000", {"NPUW_DEVICES": "CPU"}))
    pipeline = genai.LLMPipeline(folder, "NPU", **gguf2ir.compile(folder, max_prompt=64).properties)
    plain = genai.LLMPipeline(folder, "NPU", NPUW_DEVICES="CPU", MAX_PROMPT_LEN=64)
    assert pipeline.generate("Hello", max_new_tokens=4) == plain.generate("Hello", max_new_tokens=4)
    after = read_stored(folder)
    assert stored.keys() <= after.keys()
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
    assert any("--tokenizer-only --overwrite" in each for each in gguf2ir.verify(source, folder, tokens=32).notices)
    gguf2ir.export(source, folder, tokenizer_only=True, overwrite=True)
    after = read_manifest(folder)
    assert {key for key in before if before[key] != after[key]} <= {"tokenizer", "files", "digests"}
    assert after["files"] == [file for file in list_files(folder) if not file.endswith(".bak")]
    assert succeed("chat", folder, "--device", "CPU", "--prompt", "Hello", "--max-new-tokens", "4").stdout
