"""Set up the checkout's own virtual environment, `.venv`. Only the standard library is needed here."""

import os
import signal
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
_FOLDER = ROOT / ".venv"
_PYTHON = _FOLDER / ("Scripts/python.exe" if os.name == "nt" else "bin/python")


def python_with(extra: str) -> Path:
    """The interpreter of `.venv`, with gguf2ir and one of its extras installed. It is quick the second time."""
    wanted, installed = (ROOT / "pyproject.toml").read_bytes(), _FOLDER / f"installed-{extra}.toml"
    if not installed.exists() or installed.read_bytes() != wanted:
        print(f"Installing gguf2ir[{extra}] into {_FOLDER}.", flush=True)
        if not any(_FOLDER.glob("*/pip*")):
            print("If pip has to compile llama.cpp, this takes several minutes.", flush=True)
            venv.create(_FOLDER, with_pip=True, symlinks=os.name != "nt")
        run(_PYTHON, "-m", "pip", "install", "--quiet", "--editable", f".[{extra}]")
        installed.write_bytes(wanted)
    return _PYTHON


def run(*command: str | Path) -> None:
    """Run a command in the checkout. If it fails, leave with its status: it has said why, unless it crashed."""
    status = subprocess.run(command, cwd=ROOT, check=False).returncode
    if status == -signal.SIGILL:
        sys.exit(
            "This processor lacks an instruction that was used, so llama-cpp-python was most likely compiled for "
            f"another. Delete {_FOLDER}, run `pip cache remove llama_cpp_python`, and try again."
        )
    if status < 0:
        sys.exit(f"The command crashed or was stopped ({signal.strsignal(-status)}).")
    if status:
        sys.exit(status)
