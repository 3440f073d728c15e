"""Get a wheel of llama-cpp-python: its makers' if that runs here, or else a new build. No compiler is needed."""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path

from examples.llama_wheel.build import PORTABLE, build_wheel
from examples.llama_wheel.prebuilt import prebuilt_wheel
from tools.environment import require_supported_python

parser = argparse.ArgumentParser(prog="python -m examples.llama_wheel", description=__doc__)
parser.add_argument("folder", type=Path, help="where to put the wheel")
parser.add_argument("--compile", action="store_true", help="build for this processor, even if there is a wheel")
parser.add_argument("--portable", choices=PORTABLE, help="build for any x86-64 processor with AVX2")
arguments = parser.parse_args()
require_supported_python()
try:
    arguments.folder.mkdir(parents=True, exist_ok=True)
except OSError as error:
    parser.error(f"cannot make the folder {arguments.folder} ({error.strerror})")
with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
    python = Path(sys.executable)
    found = None if arguments.compile or arguments.portable else prebuilt_wheel(python, Path(scratch))
    print(shutil.copy(found or build_wheel(python, Path(scratch), arguments.portable), arguments.folder))
