"""The wheel that llama-cpp-python's makers publish. Theirs for Windows is compiled for the machine that built it."""

import os
import subprocess
import zipfile
from pathlib import Path

from examples.llama_wheel.source import VERSION

_MAKERS_INDEX = "https://abetlen.github.io/llama-cpp-python/whl/cpu"


def prebuilt_wheel(python: Path, scratch: Path) -> Path | None:
    """A wheel in `scratch` that runs here, from the makers' index or from where pip is set to look."""
    index, folder = os.environ.get("GGUF2IR_WHEEL_INDEX") or _MAKERS_INDEX, scratch / "prebuilt"
    print("Looking for a prebuilt llama-cpp-python.", flush=True)
    options = ["--no-deps", "--only-binary=:all:", "--dest", str(folder)]
    options += ["--retries=0", "--timeout=10"]  # Many machines reach only a mirror of PyPI.
    options += ["--no-index"] if index == "none" else ["--index-url", index]
    download = [str(python), "-m", "pip", "download", *options, f"llama-cpp-python=={VERSION}"]
    if subprocess.run(download, capture_output=True, check=False).returncode:
        print("None could be downloaded for this system.", flush=True)
        return None
    wheel = next(folder.glob("*.whl"))
    with zipfile.ZipFile(wheel) as files:
        files.extractall(folder)
    if not runs_here(python, folder):
        print(f"{wheel.name} does not run on this machine.", flush=True)
        return None
    return wheel


def runs_here(python: Path, packages: Path) -> bool:
    """Whether this folder of packages holds the right release of llama-cpp-python, and it works."""
    if not (packages / f"llama_cpp_python-{VERSION}.dist-info").is_dir():
        return False
    trial = [python, Path(__file__).with_name("trial.py"), packages / "llama_cpp/lib"]
    return subprocess.run(trial, capture_output=True, check=False).returncode == 0
