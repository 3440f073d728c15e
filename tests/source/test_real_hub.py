"""The Hub itself, or a mirror of it, on a small repository that has no GGUF. Without a network these are skipped."""

import json

import pytest
from huggingface_hub import constants

from gguf2ir import SourceError
from gguf2ir.source import find_files, resolve

REPOSITORY = "sentence-transformers/all-MiniLM-L6-v2"


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    try:
        return find_files(REPOSITORY, ["config.json", "vocab.txt", "absent.json"], "--tokenizer")
    except SourceError as error:
        if any(sign in str(error) for sign in ("cannot be reached", "offline mode", "rate limit")):
            pytest.skip(str(error))
        raise


def test_files_are_listed_downloaded_at_one_commit_and_found_again_offline(files, monkeypatch):
    config, vocabulary = files
    assert json.loads(config.read_bytes())["vocab_size"] == vocabulary.read_bytes().count(b"\n") == 30522
    assert (config.parent, len(config.parent.name)) == (vocabulary.parent, 40)
    with pytest.raises(SourceError, match="holds no GGUF model"):
        resolve(REPOSITORY)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert find_files(REPOSITORY, ["config.json", "vocab.txt"], "--tokenizer") == files
