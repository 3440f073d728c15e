"""Piped text is UTF-8, though Python on Windows would take the code page."""

import re
import subprocess
import sys

import pytest
from click.testing import CliRunner

from gguf2ir.cli import main

TEXT = "é 模型"


@pytest.fixture
def run(monkeypatch):
    monkeypatch.delenv("PYTHONIOENCODING", raising=False)

    def run(*arguments, piped=None):
        return CliRunner(charset="cp1252").invoke(main, list(map(str, arguments)), piped, catch_exceptions=False)

    return run


def test_output_is_utf8_unless_the_user_names_an_encoding(run, monkeypatch):
    assert TEXT.encode() in run("inspect", TEXT).stderr_bytes
    monkeypatch.setenv("PYTHONIOENCODING", "cp1252")
    assert TEXT.encode("cp1252", "backslashreplace") in run("inspect", TEXT).stderr_bytes


def test_a_piped_prompt_is_read_as_utf8_or_refused(run, tiny_export):
    chat = ("chat", tiny_export, "--max-new-tokens", "1", "--stats")
    results = run(*chat, "--prompt", TEXT), run(*chat, piped=f"{TEXT}\r\n".encode("utf-8-sig"))
    given, piped = (re.search(r"Prompt: (\d+) tokens", result.stderr)[1] for result in results)
    assert piped == given
    refused = run(*chat, piped=TEXT.encode("utf-16"))
    assert refused.exit_code == 1
    assert "Error: The input is not UTF-8" in refused.stderr


def test_a_reader_that_has_gone_ends_the_command_quietly(tiny_export):
    after_the_reader = "import sys; sys.stdin.read(); from gguf2ir.cli import main; main()"
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", after_the_reader, "inspect", tiny_export], **pipes) as command:
        command.stdout.close()
        command.stdin.close()
        assert b"Error" not in command.stderr.read()
    assert command.returncode == 1
