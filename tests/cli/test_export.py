import json
import re
import shutil
from importlib import metadata
from pathlib import Path

import pytest

import gguf2ir
from gguf2ir.folder.manifest import read_manifest
from gguf2ir.pipeline.description import Description
from gguf2ir.weights import profile_names
from tests.support.command import refuse, succeed
from tests.support.gguf_bytes import edited, read_files, write_files
from tests.support.tiny_models import write_tiny_model

HOSTILE = '\x1b]0;title\x07\x1b[2J\r\u202e</rt_info>"&\nExported'


@pytest.fixture(autouse=True)
def empty_working_folder(tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")


@pytest.mark.parametrize(
    ("kind", "options", "call"),
    [("llama", [], "LLMPipeline"), ("bert", [], "TextEmbeddingPipeline"), ("llama", ["--tokenizer-only"], "Tokenizer")],
)
def test_the_summary_ends_with_two_lines_that_load_the_result(kind, options, call, capsys):
    source = write_tiny_model(Path("model.gguf"), kind, settings={"context_length": 1024})
    summary = succeed("export", source, "it's é 模型", *options).stdout
    code = "\n".join(summary.splitlines()[-2:])
    assert f"genai.{call}(" in code
    assert code.isascii()  # whatever the pipe's code page
    exec(code, {})
    assert capsys.readouterr().out.strip()


def test_the_summary_gives_size_and_bits_per_weight_and_progress_goes_elsewhere(tiny_gguf):
    result = succeed("export", tiny_gguf, "out")
    size, bits = re.search(r"Size +([\d.]+) MB, ([\d.]+) bits per weight", result.stdout).groups()
    assert float(size) == round(sum(map(len, read_files(Path("out")).values())) / 1e6, 1)
    assert float(bits) == 9  # int8, and an f32 scale for each 32
    assert "Loading the model" in result.stderr
    assert "Loading the model" not in result.stdout


@pytest.mark.parametrize(("device", "is_suggested"), [("NPU", True), ("CPU", False)])
def test_calibration_is_suggested_only_for_a_noticeable_loss(sample, device, is_suggested):
    summary = succeed("export", sample("Q8_0"), "out", "--device", device, "--quality", "fast").stdout
    assert ("--quality good or best" in summary) is is_suggested
    assert ("--profile npu-int8" in summary) is is_suggested


def test_json_is_the_librarys_result(tiny_gguf):
    printed = json.loads(succeed("export", tiny_gguf, "out", "--json", "--no-verify").stdout)
    assert printed == gguf2ir.export(tiny_gguf, "out", overwrite=True, verify=False).to_dict()


@pytest.mark.parametrize(
    ("options", "device", "profile"),
    [(["--device", "npu"], "NPU", "npu"), (["-d", "Gpu.1"], "GPU.1", "gpu"), (["-p", "npu-cw"], "NPU", "npu-cw")],
)
def test_device_and_profile_follow_each_other(tiny_gguf, options, device, profile):
    succeed("export", tiny_gguf, "out", "--no-verify", *options)
    manifest = read_manifest(Path("out"))
    assert (manifest["device"], manifest["profile"]) == (device, profile)


def test_the_help_lists_every_profile():
    listed = re.search(r"weights: (.*), or a TOML", " ".join(succeed("export", "--help").stdout.split()))[1]
    assert sorted(listed.replace("- ", "-").split(", ")) == sorted(profile_names())


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--device", "TPU"], "choose CPU, GPU or NPU"),
        (["--profile", "fastest"], "npu-cw"),
        (["--context-length", "0"], "positive number"),
        (["--quality", "great"], "fast, good or best"),
        (["--quality", "fast", "--dataset", __file__], "does not run the model"),
        (["--dataset", "absent.txt"], "no file 'absent.txt' for --dataset"),
        (["--chat-template", "."], "for --chat-template"),
        (["--lora", "absent.gguf:0.5"], "no LoRA adapter"),
        (["--tokenizer-only", "--quality", "best"], "writes no weights"),
    ],
)
def test_a_bad_option_is_refused_before_the_source_is_looked_for(options, cause):
    assert cause in refuse("export", "absent.gguf", "out", *options)
    assert not list(Path().iterdir())


@pytest.mark.parametrize("command", [["export", "{}", "out"], ["inspect", "{}"]])
def test_mismatched_openvino_packages(tiny_gguf, monkeypatch, command):
    version = metadata.version
    monkeypatch.setattr(metadata, "version", lambda name: "2025.1.0.0" if "tokenizers" in name else version(name))
    sentence = refuse(*(argument.format(tiny_gguf) for argument in command))
    assert re.search(r"openvino-tokenizers 2025\.1\.0\.0.*pip install", sentence)
    assert not list(Path().iterdir())


def test_disk_space_is_checked_before_the_weights_are_written(tiny_gguf, tiny_export, monkeypatch):
    usage, stages = shutil.disk_usage("."), set()
    needed = sum(map(len, read_files(tiny_export).values()))
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=needed - 1))
    with pytest.raises(gguf2ir.OutputError, match=r"needs .* has .* free"):
        gguf2ir.export(tiny_gguf, "out", progress=lambda progress: stages.add(progress.stage))
    assert stages == {"Loading the model", "Translating the graph"}
    assert not list(Path().iterdir())


def test_overwrite_spares_the_source_and_other_files_inside_the_output(tiny_gguf):
    own = {"tiny.gguf": tiny_gguf.read_bytes(), "notes.txt": b"mine"}
    out = write_files(Path("out"), own)
    assert "--overwrite" in refuse("export", out / "tiny.gguf", out)
    succeed("export", out / "tiny.gguf", out, "--overwrite", "--device", "NPU", "--no-verify")
    succeed("export", out, out, "--overwrite", "--device", "CPU")
    assert read_files(out) == read_files(gguf2ir.export(tiny_gguf, "whole", device="CPU").output) | own


def test_a_failed_overwrite_leaves_the_old_export(tiny_gguf, tiny_export):
    out = shutil.copytree(tiny_export, Path("out"))
    Path("bad.gguf").write_bytes(edited(tiny_gguf, {"llama.block_count": 3}))
    assert "llama.cpp cannot load" in refuse("export", "bad.gguf", out, "--overwrite")
    assert "another file" in refuse("export", "bad.gguf", out, "--overwrite", "--tokenizer-only")
    assert read_files(out) == read_files(tiny_export)


def test_a_models_text_stays_text(tiny_gguf):
    Path("model.gguf").write_bytes(edited(tiny_gguf, {"general.name": HOSTILE}))
    Path("new.gguf").write_bytes(edited(tiny_gguf, {"general.architecture": HOSTILE}))
    shown = [succeed("export", "model.gguf", "out").output, succeed("inspect", "model.gguf").output]
    for text in (*shown, refuse("export", "new.gguf", "other")):
        assert r"\x1b[2J" in text
        assert all(line.isprintable() for line in text.split("\n"))
        assert text.count("\nExported") <= 1
    assert read_manifest(Path("out"))["source"]["name"] == HOSTILE
    succeed("chat", "out", "--prompt", "Hello", "--max-new-tokens", "1")


def test_text_files_as_windows_editors_save_them(tiny_gguf):
    files = {
        "profile.toml": 'version = 1\ndevice = "NPU"\n\n[[rule]]\nformat = "int4"\ngroup_size = 64\n',
        "template.jinja": "{% for message in messages %}\n{{ message.content }} é\n\n{% endfor %}\n",
        "dataset.jsonl": '{"text": "The café opens at nine, and serves tea until six."}\n\n"Nobody stays late."\n',
    }
    for folder, encoding, newline in (("clean", "utf-8", "\n"), ("windows", "utf-8-sig", "\r\n")):
        write_files(Path(folder), {name: text.replace("\n", newline).encode(encoding) for name, text in files.items()})
        options = zip(("--profile", "--chat-template", "--dataset"), files, strict=True)
        succeed(
            "export", tiny_gguf, f"{folder}/out", "--no-verify", *(f"{key}={folder}/{name}" for key, name in options)
        )
    assert read_files(Path("windows/out")) == read_files(Path("clean/out"))


@pytest.mark.parametrize(
    ("source", "options", "folder"),
    [
        ("a/My model-00002-of-00003.gguf", [], "My-model-ov"),
        ("org/Model-GGUF:Q4_K_M", ["-d", "npu"], "Model-Q4_K_M-ov-npu"),
        ("https://huggingface.co/org/repo/blob/main/m-Q8_0.gguf?download=true", ["-d", "auto"], "m-Q8_0-ov"),
        ("ollama:llama3.2:1b", ["-p", "npu-int8"], "llama3.2-1b-ov-npu-int8"),
        (".", [], "work-ov"),
    ],
)
def test_the_default_output_is_named_for_the_source_and_is_never_overwritten(hub, source, options, folder):
    write_files(Path(), {f"{folder}/mine": b"", "a/mine": b""})
    assert f"{folder} is not empty" in refuse("export", source, *options)


def test_the_summary_has_a_dozen_lines_at_most_and_the_next_commands(tiny_gguf):
    assert (
        "  Next       gguf2ir chat tiny-ov\n             gguf2ir serve tiny-ov\n" in succeed("export", tiny_gguf).stdout
    )
    manifest = read_manifest(Path("tiny-ov"))
    notes = [f"Remark {number}." for number in range(20)]
    for count in range(20):
        told = {"notices": notes[:count], "notice_codes": ["layout"] * count}
        result = Description(Path("tiny-ov"), manifest | told).result(1)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(gguf2ir, "export", lambda *arguments, result=result, **options: result)
            summary = succeed("export", tiny_gguf).stdout
        more = re.search(r"gguf2ir inspect tiny-ov +# (\d+) more note", summary)
        assert len(summary.splitlines()) <= 12
        assert summary.count("  Note ") + int(more[1] if more else 0) == count
