"""The whole way on Windows, by the commands that a user types. `tests/devices/windows-tests` runs this under Wine."""

import shutil
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "win32", reason="This needs Windows Python")

LONG = 180  # characters: about the most that works unless long paths are enabled


def command(*arguments, piped=""):
    words = [sys.executable, "-m", "gguf2ir", *arguments]
    done = subprocess.run(words, input=piped, capture_output=True, encoding="utf-8", check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_from_a_gguf_to_an_answer_and_a_blob_in_a_long_path_beyond_the_code_page(sample, tmp_path):
    (place := tmp_path / "modèles 模型 ".ljust(LONG - len(f"{tmp_path}//out"), "x")).mkdir()
    source, out = shutil.copy(sample("Q8_0"), place / "é 模型.gguf"), place / "out"
    assert f"Exported the model to {out}\n" in command("export", source, out, "--device", "NPU", "--quality", "fast")
    assert "Paris" in command("chat", out, "--device", "CPU", piped="What is the capital of France?\n")
    command("compile", out, "--platform", "Lunar Lake", "--max-prompt", "128")
    assert b"\x7fELF" in (out / "npu-4000-128.blob").read_bytes()  # the NPU's programs are ELF files
    assert sorted(path.name for path in place.iterdir()) == ["out", "é 模型.gguf"]
