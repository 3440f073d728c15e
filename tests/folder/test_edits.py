"""`--overwrite` loses nothing that the user has edited or measured."""

import shutil

import pytest

import gguf2ir
from gguf2ir.folder.manifest import read_manifest
from tests.support.command import succeed
from tests.support.gguf_bytes import read_files

TEMPLATE = b"{% for message in messages %}<<{{ message.content }}>>{% endfor %}"
STOPS = b'{"eos_token_id": [10]}'


@pytest.fixture
def edited(tiny_export, tmp_path):
    folder = shutil.copytree(tiny_export, tmp_path / "out")
    (folder / "chat_template.jinja").write_bytes(TEMPLATE)
    (folder / "generation_config.json").write_bytes(STOPS)
    return folder


@pytest.mark.parametrize("tokenizer_only", [False, True])
def test_edits_stay_in_place_where_the_export_would_write_what_it_did(edited, tiny_gguf, tokenizer_only):
    for _ in range(2):
        result = gguf2ir.export(tiny_gguf, edited, overwrite=True, tokenizer_only=tokenizer_only, verify=False)
        files = read_files(edited)
        assert (files["chat_template.jinja"], files["generation_config.json"]) == (TEMPLATE, STOPS)
        assert result.notice_codes.count("edit-kept") == 2
        assert sorted(files) == read_manifest(edited)["files"]


def test_an_edit_that_may_not_fit_is_put_aside_and_no_earlier_copy_is_replaced(edited, tiny_gguf):
    (edited / "generation_config.json.bak").write_bytes(b"older")
    notices = gguf2ir.export(tiny_gguf, edited, overwrite=True, context_length=64, verify=False).notices
    files = read_files(edited)
    assert b'"max_length": 64' in files["generation_config.json"]
    assert (files["generation_config.json.bak"], files["generation_config.json.bak1"]) == (b"older", STOPS)
    assert any("generation_config.json.bak1" in notice for notice in notices)


def test_the_folders_own_template_can_be_given_again_and_is_not_lost_without_it(edited, tiny_gguf):
    succeed(
        "export", tiny_gguf, edited, "--overwrite", "--no-verify", "--chat-template", edited / "chat_template.jinja"
    )
    supplied = (edited / "chat_template.jinja").read_bytes()
    assert b"<<" in supplied
    gguf2ir.export(tiny_gguf, edited, overwrite=True, verify=False)
    assert b"<<" not in (edited / "chat_template.jinja").read_bytes()
    assert supplied in read_files(edited).values()


def test_a_measured_profile_outlives_the_exports_that_take_it_from_the_manifest(tiny_gguf, tmp_path):
    options = {"quality": "fast", "verify": False, "overwrite": True}
    gguf2ir.export(tiny_gguf, tmp_path, max_size="1GB", **options)
    chosen, weights = read_manifest(tmp_path)["chosen_profile"], read_files(tmp_path)["openvino_model.bin"]
    for _ in range(2):
        gguf2ir.export(tiny_gguf, tmp_path, profile=tmp_path / "gguf2ir.json", **options)
    assert read_manifest(tmp_path)["chosen_profile"] == chosen
    assert read_files(tmp_path)["openvino_model.bin"] == weights
    assert f"--profile {tmp_path.as_posix()}/gguf2ir.json" in succeed("inspect", tmp_path).stdout.replace('"', "")
