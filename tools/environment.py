"""Set up the checkout's own virtual environment, `.venv`. Only the standard library is needed here."""

import os
import re
import signal
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

from examples.llama_wheel.build import build_wheel
from examples.llama_wheel.prebuilt import prebuilt_wheel, runs_here

ROOT = Path(__file__).resolve().parent.parent
_FOLDER = ROOT / ".venv"
_PYTHON = _FOLDER / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
_PACKAGES = "Lib/site-packages" if os.name == "nt" else "lib/python*/site-packages"


def python_with(extra: str) -> Path:
    """The interpreter of `.venv`, with gguf2ir and one of its extras installed. It is quick the second time."""
    require_supported_python()
    wanted, installed = (ROOT / "pyproject.toml").read_bytes(), _FOLDER / f"installed-{extra}.toml"
    if not installed.exists() or installed.read_bytes() != wanted:
        if not any(_FOLDER.glob("*/pip*")):
            venv.create(_FOLDER, with_pip=True, symlinks=os.name != "nt")
        _install_llama_cpp()
        print(f"Installing gguf2ir[{extra}] into {_FOLDER}.", flush=True)
        # Most modules of the dependencies are never imported, so their bytecode is left to the first import.
        run(_PYTHON, "-m", "pip", "install", "--quiet", "--no-compile", "--editable", f".[{extra}]")
        installed.write_bytes(wanted)
    return _PYTHON


def require_supported_python(version: tuple[int, int] = sys.version_info[:2]) -> None:
    """Before minutes of compiling, after which pip would only say that it finds no OpenVINO."""
    stated = re.search(r'requires-python = ">=3\.(\d+),<3\.(\d+)"', (ROOT / "pyproject.toml").read_text("utf-8"))
    assert stated
    oldest, newest = int(stated[1]), int(stated[2]) - 1
    if not (3, oldest) <= version <= (3, newest):
        sys.exit(
            f"This is Python {version[0]}.{version[1]}. gguf2ir needs 3.{oldest} to 3.{newest}, the newest for which "
            "OpenVINO has wheels; run the command with one of those."
        )


def _install_llama_cpp() -> None:
    """PyPI has only its source, which pip would need a compiler for, and would build far more of."""
    if any(runs_here(_PYTHON, packages) for packages in _FOLDER.glob(_PACKAGES)):
        return
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        wheel = prebuilt_wheel(_PYTHON, Path(scratch)) or build_wheel(_PYTHON, Path(scratch))
        run(_PYTHON, "-m", "pip", "install", "--quiet", "--force-reinstall", "--no-deps", wheel)


def run(*command: str | Path) -> None:
    """Run a command in the checkout. If it fails, leave with its status: it has said why, unless it crashed."""
    status = subprocess.run(command, cwd=ROOT, check=False).returncode
    if status == -signal.SIGILL:
        sys.exit(
            "This processor lacks an instruction that was used, so llama-cpp-python was most likely compiled for "
            f"another. Delete {_FOLDER}, set GGUF2IR_WHEEL_INDEX to none, and try again."
        )
    if status < 0:
        sys.exit(f"The command crashed or was stopped ({signal.strsignal(-status)}).")
    if status:
        sys.exit(status)
