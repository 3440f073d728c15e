"""Calls a function in a process where OpenVINO's "GPU" device exists, by way of `gpu-run`."""

import functools
import os
import pickle
import platform
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

Result = TypeVar("Result")
_GPU_RUN = ("bash", str(Path(__file__).with_name("gpu-run")))
_CHECKOUT = Path(__file__).parents[2]


class GpuError(Exception):
    """The function raised, or its process died."""


@functools.cache
def why_unavailable() -> str | None:
    """Installs the runtime, if that has not been done."""
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        return "the stand-in for a GPU needs Linux on x86-64"
    setup = subprocess.run([*_GPU_RUN, "true"], capture_output=True, text=True, check=False)
    if setup.returncode:
        return _last_lines(setup.stderr, 1)
    return None


def on_gpu(function: Callable[..., Result], *arguments: Any, matrix_engine: bool = False) -> Result:
    """The function must be importable from the checkout, and its arguments and result must pickle."""
    with tempfile.TemporaryDirectory() as scratch:
        parcel = Path(scratch, "parcel")
        parcel.write_bytes(pickle.dumps((function, arguments)))
        command = [*_GPU_RUN, sys.executable, "-m", __name__, str(parcel)]
        environment = os.environ | {"GPU_RUN_MATRIX_ENGINE": str(int(matrix_engine))}
        run = subprocess.run(
            command, cwd=_CHECKOUT, env=environment, capture_output=True, text=True, errors="replace", check=False
        )
        if run.returncode:
            raise GpuError(f"exit status {run.returncode}: {_last_lines(run.stderr, 8)}")
        return pickle.loads(parcel.read_bytes())


def _last_lines(text: str, count: int) -> str:
    return "\n".join(text.strip().splitlines()[-count:])


def _serve(parcel: Path) -> None:
    function, arguments = pickle.loads(parcel.read_bytes())
    parcel.write_bytes(pickle.dumps(function(*arguments)))


if __name__ == "__main__":
    _serve(Path(sys.argv[1]))
