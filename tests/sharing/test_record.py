"""What a folder records, and making it again from that."""

import hashlib
import json
import shlex
import shutil
from pathlib import Path

import attrs
import openvino_genai as genai
import pytest

import gguf2ir
from gguf2ir.cli.export import export_command as export_options
from gguf2ir.folder.edits import text_digests
from gguf2ir.folder.manifest import list_files, read_manifest, write_json
from gguf2ir.options import Options
from gguf2ir.pipeline.description import Description
from gguf2ir.source import resolve
from gguf2ir.source.provenance import hashing
from tests.support.command import invoke, refuse, succeed
from tests.support.gguf_bytes import contents, edited, read_files, split_files, write_files
from tests.support.ollama_store import add_ollama_model

TEMPLATE = "{% for message in messages %}<<{{ message.content }}>>{% endfor %}"


def sha256(data):
    return hashlib.sha256(data).hexdigest()


def digests(source, may_read):
    with resolve(source) as model, hashing(model.provenance, may_read) as found:
        return found.result()


def described(folder):
    return json.loads(succeed("inspect", folder, "--json").stdout)


@pytest.fixture(autouse=True)
def working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def out(tiny_export):
    return shutil.copytree(tiny_export, Path("out"))


def test_the_printed_command_gives_the_same_bytes_and_no_local_folder_is_named(tiny_gguf, tmp_path, monkeypatch):
    inputs = write_files(
        tmp_path / "private", {"-a é.gguf": tiny_gguf.read_bytes(), "it's $x.jinja": TEMPLATE.encode()}
    )
    options = {"device": "GPU", "context_length": 96, "chat_template": inputs / "it's $x.jinja", "verify": False}
    folder = gguf2ir.export(inputs / "-a é.gguf", "my out", **options).output
    before, facts = read_files(folder), described(folder)
    assert facts["sha256"] == [sha256(tiny_gguf.read_bytes())]
    assert not any(b"private" in before[name] for name in ("README.md", "gguf2ir.json"))
    assert facts["command"] in succeed("inspect", folder).stdout
    shutil.rmtree(folder)
    monkeypatch.chdir(inputs)
    succeed(*shlex.split(facts["command"])[1:])
    assert read_files(folder) == before


def test_every_option_is_recorded_in_a_form_that_the_command_line_reads_back():
    write_files(Path(), {"file": b"", "auto": b""})
    given = dict.fromkeys(("imatrix", "dataset", "checkpoint", "mmproj", "chat_template"), Path("file").absolute())
    given |= {"device": "gpu", "profile": "gpu", "context_length": 7, "quality": "best", "lora": "file:2"}
    given |= {"paged_attention": True, "pooling": "cls", "max_size": "1GB", "draft": "./auto", "tokenizer": "org/repo"}
    settings = Options(**given, verify=False, overwrite=True, revision="v1").settings()
    unrecorded = {*attrs.fields_dict(Options)} - settings.keys()
    assert unrecorded == {"revision", "overwrite", "progress", "tokenizer_only"}
    manifest = {"source": {"origin": "a.gguf", "pinned_origin": None}, "settings": settings}
    words = shlex.split(Description(Path(), manifest).export_command(Path("out")))
    parsed = export_options.make_context("export", words[2:]).params
    assert Options(**{name: parsed[name] for name in parsed.keys() & attrs.fields_dict(Options)}).settings() == settings


def test_adapters_keep_their_scales_and_a_repository_its_owner(tmp_path):
    write_files(tmp_path, {"a.gguf": b"", "b.gguf": b""})
    given = {"lora": [tmp_path / "a.gguf", f"{tmp_path / 'b.gguf'}:0.5"], "tokenizer": "org/repo"}
    assert Options(**given).settings() == {"lora": ["a.gguf", "b.gguf:0.5"], "tokenizer": "org/repo"}


@pytest.mark.parametrize("has_links", [True, False])
def test_the_hub_gives_the_digests_and_the_commit(hub, tiny_gguf, monkeypatch, has_links):
    if not has_links:
        monkeypatch.setattr("huggingface_hub.file_download.are_symlinks_supported", lambda *_: False)
    parts = split_files("Q8_0/tiny-Q8_0", *contents(tiny_gguf), 2)
    hub.add("org/repo", parts, revision="v1")
    folder = gguf2ir.export("org/repo:Q8_0", "out", revision="v1", tokenizer_only=True).output
    facts, commit = described(folder), hashlib.sha1(b"v1").hexdigest()
    assert (facts["sha256"], facts["revision"]) == (list(map(sha256, parts.values())), commit)
    pinned = shlex.split(facts["command"])[2]
    assert pinned == f"org/repo@{commit}/{next(iter(parts))}"
    assert digests(pinned, may_read=False) == facts["sha256"]
    assert 'base_model: ["org/repo"]' in (folder / "README.md").read_text("utf-8")


def test_ollama_gives_the_digest_and_a_local_file_has_to_be_read(tmp_path, tiny_gguf, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path))
    add_ollama_model(tmp_path, "registry.ollama.ai/library/tiny/1b", model=tiny_gguf.read_bytes())
    assert digests("ollama:tiny:1b", may_read=False) == [sha256(tiny_gguf.read_bytes())]
    assert digests(tiny_gguf, may_read=False) is None


def test_inspect_tells_of_missing_files_and_damage_and_prefers_a_gguf(out, tiny_gguf):
    assert invoke(["inspect", out, "--device", "NPU"], None).exit_code == 2
    (out / "openvino_model.bin").unlink()
    shutil.copy(tiny_gguf, out)
    assert "will export" in succeed("inspect", out).stdout
    assert "missing: openvino_model.bin" in succeed("inspect", out / "gguf2ir.json").stdout
    write_json(out / "gguf2ir.json", read_manifest(out) | {"backends": 3})
    assert "is damaged" in refuse("inspect", out / "gguf2ir.json")


def test_overwrite_changes_the_device_only_when_told_to(out, tiny_gguf, tiny_export):
    write_json(out / "gguf2ir.json", read_manifest(out) | {"device": "NPU", "profile": "npu"})
    assert "add --device NPU, or --device CPU" in refuse("export", tiny_gguf, out, "--overwrite")
    assert gguf2ir.export(tiny_gguf, out, overwrite=True, device="CPU", verify=False).device == "CPU"


def test_a_new_template_leaves_the_weights_in_place_and_is_not_dropped_unasked(out, tiny_gguf):
    Path("new.jinja").write_text(TEMPLATE)
    weights = (out / "openvino_model.bin").stat()
    succeed("export", tiny_gguf, out, "--tokenizer-only", "--overwrite", "--chat-template", "new.jinja")
    assert "<<Hi>>" in genai.Tokenizer(out).apply_chat_template([{"role": "user", "content": "Hi"}], True)
    assert (out / "openvino_model.bin").stat().st_mtime_ns == weights.st_mtime_ns
    assert read_files(out) == read_files(gguf2ir.export(tiny_gguf, "whole", chat_template="new.jinja").output)

    assert "with --chat-template new.jinja" in refuse("export", tiny_gguf, out, "--tokenizer-only", "--overwrite")
    result = gguf2ir.export(tiny_gguf, out, tokenizer_only=True, overwrite=True, chat_template="new.jinja")
    assert result.size_bytes == sum(map(len, read_files(out).values()))


def test_a_new_tokenizer_keeps_blobs_and_renews_the_copies_of_a_draft(out, tiny_gguf):
    added = {"npu-4000-64.blob": b"blob", "draft/openvino_model.bin": b"draft", "draft/openvino_tokenizer.bin": b"old"}
    write_files(out, added | {"additional_chat_templates/old.jinja": b"old"})
    write_json(out / "gguf2ir.json", read_manifest(out) | {"files": list_files(out), "digests": text_digests(out)})
    gguf2ir.export(tiny_gguf, out, tokenizer_only=True, overwrite=True)
    files = read_files(out)
    assert {name: files[name] for name in added} == added | {
        "draft/openvino_tokenizer.bin": files["openvino_tokenizer.bin"]
    }
    assert "additional_chat_templates/old.jinja" not in files
    assert read_manifest(out)["files"] == list_files(out)


def test_the_tokenizer_of_another_file_or_for_other_settings_is_refused(out, tiny_gguf, tiny_export):
    Path("other.gguf").write_bytes(edited(tiny_gguf, {"general.author": "another"}))
    assert "another file" in refuse("export", "other.gguf", out, "--tokenizer-only", "--overwrite")
    assert "leave out --device" in refuse("export", tiny_gguf, out, "--tokenizer-only", "--overwrite", "--device=NPU")
    assert read_files(out) == read_files(tiny_export)
