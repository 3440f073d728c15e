"""A name that begins with a tilde, as `~old.gguf` does, is a name like any other."""

import ntpath
import os
from pathlib import Path

import pytest

import gguf2ir
from gguf2ir.system.arguments import existing_file, user_path
from gguf2ir.weights import load_profile, parse_adapter
from tests.support.gguf_bytes import write_files


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """With Windows' rule on every system: `~name` is the folder beside the user's own, whether or not that exists."""
    home = tmp_path / "users" / "me"
    home.mkdir(parents=True)
    monkeypatch.setenv("USERPROFILE", str(home))
    monkeypatch.setenv("USERNAME", "me")
    monkeypatch.setattr(os.path, "expanduser", ntpath.expanduser)
    monkeypatch.chdir(tmp_path)
    return home


def test_only_a_home_folder_that_exists_is_expanded(home):
    assert user_path("~") == home
    assert user_path("~/a.gguf") == user_path("~me/a.gguf") == home / "a.gguf"
    assert user_path("~new") == Path("~new")
    Path("~me").mkdir()
    assert user_path("~me/a.gguf") == Path("~me/a.gguf")


def test_the_files_of_options(tmp_path):
    profile = Path(__file__).with_name("released") / "profile-1.toml"
    write_files(tmp_path, {"~old.gguf": b"", "~old.toml": profile.read_bytes()})
    assert existing_file("~old.gguf", "--imatrix") == Path("~old.gguf")
    assert parse_adapter("~old.gguf").path == parse_adapter("~old.gguf:2").path == tmp_path / "~old.gguf"
    assert load_profile("~old.toml").device == load_profile(profile).device


def test_the_source_and_the_output(tmp_path, tiny_gguf):
    write_files(tmp_path, {"~old.gguf": tiny_gguf.read_bytes()})
    assert gguf2ir.export("~old.gguf", "~out", tokenizer_only=True).output == tmp_path.resolve() / "~out"
    with pytest.raises(gguf2ir.OutputError, match="holds only a tokenizer"):
        gguf2ir.verify("~old.gguf", "~out", report="~report.html")
