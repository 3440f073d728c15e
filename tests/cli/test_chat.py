import shutil

import pytest

import gguf2ir
from tests.support.command import refuse, succeed

BRIEFLY = ("--max-new-tokens", "4")


def test_a_conversation_remembers_until_it_is_cleared(exported):
    question = "What is my name?"
    typed = f"My name is Ada. Say hello.\r\n\r\n{question}\r\n/clear\r\n{question}\r\n/exit\r\nNever read.\r\n"
    answers = succeed("chat", exported(), "--max-new-tokens", "12", typed=typed).stdout.strip().splitlines()
    assert "Ada" in answers[-2]
    assert "Ada" not in answers[-1]


def test_the_system_prompt_reaches_the_model(exported):
    options = ("--system", "Your name is Quill.", "--prompt", "What is your name?", "--max-new-tokens", "12")
    assert "Quill" in succeed("chat", exported(), *options).stdout


def test_a_missing_device_is_replaced_unless_it_was_asked_for(tiny_gguf, tmp_path):
    gguf2ir.export(tiny_gguf, tmp_path, device="GPU.7", verify=False)
    assert "runs on the CPU" in succeed("chat", tmp_path, "--prompt", "Hello", *BRIEFLY).stderr
    assert "finds no GPU.7" in refuse("chat", tmp_path, "--prompt", "Hello", "--device", "gpu.7")


@pytest.mark.parametrize(
    ("options", "cause"), [(["--prompt", " "], "prompt is empty"), (["--property", "KEY"], "write KEY=VALUE")]
)
def test_a_bad_option(tiny_export, options, cause):
    assert cause in refuse("chat", tiny_export, *options)


def test_a_folder_that_cannot_chat(tiny_gguf, tiny_export, tmp_path):
    assert "not a gguf2ir export" in refuse("chat", tiny_gguf)
    gguf2ir.export(tiny_gguf, tmp_path / "tokenizer", tokenizer_only=True)
    assert "only a tokenizer" in refuse("chat", tmp_path / "tokenizer")
    (shutil.copytree(tiny_export, tmp_path / "damaged") / "openvino_model.bin").write_bytes(b"cut")
    assert "cannot load" in refuse("chat", tmp_path / "damaged")
