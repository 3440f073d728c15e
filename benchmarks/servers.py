"""`gguf2ir serve` and llama.cpp's server, each as a process on a free port."""

import os
import re
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx2 as httpx
import platformdirs
import psutil

Started = tuple[str, psutil.Process]  # with its URL


def llama_server_program() -> str | None:
    """The one on PATH, or else conda-forge's, if micromamba is there to install it."""
    prefix = platformdirs.user_cache_path("gguf2ir-llama-server", appauthor=False)
    places = os.pathsep.join((os.environ["PATH"], str(prefix / "bin")))
    if not shutil.which("llama-server", path=places) and os.name != "nt" and shutil.which("micromamba"):
        channel = ("--override-channels", "--channel", "conda-forge")
        subprocess.run(["micromamba", "create", "-qy", "--prefix", prefix, *channel, "llama.cpp=*=cpu*"], check=True)
    return shutil.which("llama-server", path=places)


@contextmanager
def ours(model: Path, *options: str) -> Iterator[Started]:
    command = [sys.executable, "-m", "gguf2ir", "serve", str(model), "--port", "0", *options]
    with _running(command, subprocess.PIPE) as process:
        assert process.stdout
        if not (address := re.search(r"http://[\d.:]+", process.stdout.readline().decode())):
            raise RuntimeError("gguf2ir serve did not start")
        yield address[0], psutil.Process(process.pid)


@contextmanager
def llama_cpps(program: str, gguf: Path, *options: str) -> Iterator[Started]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    with _running([program, "-m", str(gguf), "--port", str(port), "--log-disable", *options], None) as process:
        while not _is_ready(url):
            if process.poll() is not None:
                raise RuntimeError("llama-server did not start")
            time.sleep(0.1)
        yield url, psutil.Process(process.pid)


def _is_ready(url: str) -> bool:
    with suppress(httpx.TransportError):
        return httpx.get(f"{url}/health", trust_env=False).is_success
    return False


@contextmanager
def _running(command: list[str], output: int | None) -> Iterator["subprocess.Popen[bytes]"]:
    with subprocess.Popen(command, stdout=output) as process:
        try:
            yield process
        finally:
            with suppress(psutil.NoSuchProcess):  # On Windows, the interpreter is a launcher's child.
                for each in (*psutil.Process(process.pid).children(recursive=True), process):
                    each.kill()
