import json
from pathlib import Path

import openvino_genai as genai
import pytest

import gguf2ir
from gguf2ir.folder.manifest import list_files, read_manifest
from gguf2ir.npu import compiling
from gguf2ir.npu.properties import parse_platform
from tests.support.command import refuse, succeed


@pytest.mark.parametrize(
    ("name", "platform"),
    [
        ("3720", "3720"),
        ("NPU4000", "4000"),
        ("lunar-lake", "4000"),
        ("Arrow Lake", "3720"),
        ("pantherlake", "5010"),
        ("Intel(R) Core(TM) Ultra 7 155H", "3720"),
        ("Intel® Core™ Ultra 7 Processor 258V", "4000"),
        ("Core Ultra 9 285K", "3720"),
        ("Core Ultra X7 358H", "5010"),
        ("226v", "4000"),
    ],
)
def test_a_platform_by_number_family_or_processor(name, platform):
    assert parse_platform(name) == platform


@pytest.mark.parametrize("name", ["", "4001", "Core i7-1365U", "Ryzen AI 7 350", "Core 7 150U"])
def test_a_processor_without_that_npu_is_refused(name):
    with pytest.raises(gguf2ir.OptionError, match="Lunar Lake"):
        parse_platform(name)


@pytest.mark.parametrize(
    ("present", "has_own", "wanted", "compiler"),
    [("4000", True, None, "PLUGIN"), ("4000", False, "4000", "DRIVER"), (None, True, "5010", "PLUGIN")],
)
def test_the_wheels_compiler_comes_before_the_drivers(monkeypatch, present, has_own, wanted, compiler):
    monkeypatch.setattr("gguf2ir.npu.properties.present_platform", lambda: present)
    monkeypatch.setattr(compiling, "has_own_compiler", lambda: has_own)
    platform, properties = compiling._compiler_for(wanted)
    assert (platform, properties["NPU_COMPILER_TYPE"]) == (wanted or present, compiler)


@pytest.mark.parametrize(
    ("present", "has_own", "options", "cause"),
    [
        (None, False, ["--platform", "4000"], "no NPU compiler of its own, and finds no NPU driver"),
        ("3720", False, ["--platform", "4000"], "compiles only for 3720"),
        (None, True, [], "--platform"),
        ("4000", True, ["--max-prompt", "0"], "from 1 to 4,096"),
        ("4000", True, ["--max-prompt", "4097"], "from 1 to 4,096"),
    ],
)
def test_what_is_missing_is_named(monkeypatch, npu_export, present, has_own, options, cause):
    monkeypatch.setattr("gguf2ir.npu.properties.present_platform", lambda: present)
    monkeypatch.setattr(compiling, "has_own_compiler", lambda: has_own)
    assert cause in refuse("compile", npu_export, *options)


def test_a_folder_that_is_not_for_the_npu(tiny_export, tmp_path):
    assert "export with --device NPU" in refuse("compile", tiny_export)
    assert "not a gguf2ir export" in refuse("compile", tmp_path / "nothing")


@pytest.mark.usefixtures("cpu_as_npu")
def test_the_printed_python_loads_the_blob_and_answers_as_the_ir_does(folder, capsys):
    printed = succeed("compile", folder, "--max-prompt", "100").stdout
    assert "up to 128 tokens" in printed
    assert "BLOB_PATH" in printed
    exec(printed.split("\n\n")[-1].replace('?"))', '?", max_new_tokens=8))'))
    plain = genai.LLMPipeline(folder, "NPU", NPUW_DEVICES="CPU", MAX_PROMPT_LEN=128)
    assert capsys.readouterr().out == f"{plain.generate('What is the capital of France?', max_new_tokens=8)}\n"


@pytest.mark.usefixtures("cpu_as_npu")
def test_a_blob_that_a_virus_scanner_holds_for_a_moment(folder, monkeypatch):
    replace, scanned = Path.replace, set()

    def after_the_scan(source, target):
        if source not in scanned:
            scanned.add(source)
            raise PermissionError
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", after_the_scan)
    assert gguf2ir.compile(folder, max_prompt=64).blob.is_file()
    assert len(scanned) == 2


@pytest.mark.usefixtures("cpu_as_npu")
def test_a_new_export_removes_the_old_ones_blobs(folder, tiny_gguf):
    reports = []
    gguf2ir.compile(folder, max_prompt=64, progress=reports.append)
    assert "Lunar Lake" in reports[0].stage
    result = json.loads(succeed("compile", folder, "--platform", "3720", "--max-prompt", "64", "--json").stdout)
    assert (result["platform"], result["max_prompt"]) == ("3720", 64)
    assert read_manifest(folder)["files"] == list_files(folder)
    assert len(list(folder.glob("*.blob"))) == 2
    gguf2ir.export(tiny_gguf, folder, device="NPU", quality="fast", overwrite=True, verify=False)
    assert not list(folder.glob("*.blob"))


@pytest.mark.usefixtures("cpu_as_npu")
def test_a_failure_leaves_the_folder_as_it_was(folder):
    (folder / "openvino_model.bin").write_bytes(b"cut")
    before = list_files(folder.parent), read_manifest(folder)
    assert "cannot compile" in refuse("compile", folder)
    assert (list_files(folder.parent), read_manifest(folder)) == before
