"""Getting llama-cpp-python without a compiler, from an index on this machine. `.ci/run` does the build itself."""

import base64
import hashlib
import io
import os
import sys
import tarfile
import threading
import tomllib
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib import metadata
from pathlib import Path

import pytest

from examples.llama_wheel import build, source
from examples.llama_wheel.prebuilt import prebuilt_wheel, runs_here
from tools import environment

PYTHON = Path(sys.executable)
WHEEL = f"llama_cpp_python-{source.VERSION}-py3-none-any.whl"
RECORD = f"llama_cpp_python-{source.VERSION}.dist-info"


class Index(BaseHTTPRequestHandler):
    def do_GET(self):
        files = self.server.files
        self.server.logins.append(self.headers["Authorization"])
        is_page = self.path == "/simple/llama-cpp-python/"
        page = "".join(f'<a href="../../files/{name}">{name}</a>' for name in files).encode()
        body = page if is_page else files[self.path.removeprefix("/files/")]
        self.send_response(200)
        self.send_header("Content-Type", "text/html" if is_page else "application/octet-stream")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def index(monkeypatch):
    """It stands for both the makers' index and pip's own, and pip knows of no other."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), Index)
    server.files, server.logins = {}, []
    server.url = f"http://127.0.0.1:{server.server_port}/simple"
    for name in [name for name in os.environ if name.startswith("PIP_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("PIP_DISABLE_PIP_VERSION_CHECK", "1")
    monkeypatch.setenv("PIP_NO_CACHE_DIR", "1")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("PIP_INDEX_URL", server.url)
    monkeypatch.setenv("GGUF2IR_WHEEL_INDEX", server.url)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def wheel_of_installed(damaged=None):
    """The installed libraries as a wheel, perhaps with one that cannot be loaded."""
    with zipfile.ZipFile(content := io.BytesIO(), "w") as wheel:
        for file in metadata.files("llama-cpp-python"):
            if file.name == "METADATA" or "/lib/" in str(file) or ".libs/" in str(file):
                wheel.writestr(str(file), b"damaged" if damaged and damaged in file.name else file.read_binary())
        wheel.writestr(f"{RECORD}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: false\nTag: py3-none-any\n")
    return content.getvalue()


def test_the_release_that_is_built_is_the_one_that_gguf2ir_needs():
    project = tomllib.loads((environment.ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    assert f"llama-cpp-python=={source.VERSION}" in project["dependencies"]


def test_a_prebuilt_wheel_that_runs_is_taken(index, tmp_path):
    index.files[WHEEL] = wheel_of_installed()
    assert prebuilt_wheel(PYTHON, tmp_path).read_bytes() == index.files[WHEEL]


def test_a_prebuilt_wheel_that_does_not_run_is_left(index, tmp_path, capsys):
    index.files[WHEEL] = wheel_of_installed(damaged="mtmd")
    assert prebuilt_wheel(PYTHON, tmp_path) is None
    assert f"{WHEEL} does not run on this machine" in capsys.readouterr().out


def test_an_index_that_cannot_be_reached_is_passed_over(index, tmp_path, capsys):
    index.shutdown()
    index.server_close()
    assert prebuilt_wheel(PYTHON, tmp_path) is None
    assert "None could be downloaded" in capsys.readouterr().out
    with pytest.raises(SystemExit, match=r"Cannot download .* check the network"):
        source.download(PYTHON)


def test_the_makers_index_can_be_turned_off(index, tmp_path, monkeypatch):
    monkeypatch.setenv("GGUF2IR_WHEEL_INDEX", "none")
    assert prebuilt_wheel(PYTHON, tmp_path) is None
    assert not index.logins


def test_an_installation_is_kept_only_if_it_is_there_and_runs(tmp_path):
    assert runs_here(PYTHON, Path(metadata.distribution("llama-cpp-python").locate_file("")))
    assert not runs_here(PYTHON, tmp_path)
    (tmp_path / RECORD).mkdir()
    assert not runs_here(PYTHON, tmp_path)


def test_the_source_comes_from_pips_index_with_its_login(index, monkeypatch):
    with pytest.raises(SystemExit, match="does not list"):
        source.download(PYTHON)
    index.files |= {"llama_cpp_python-0.1.0.tar.gz": b"older", source.ARCHIVE: b"wanted"}
    monkeypatch.setenv("PIP_INDEX_URL", index.url.replace("//", "//name:p%40ss@"))
    assert source.download(PYTHON) == b"wanted"
    assert index.logins[1:] == ["Basic " + base64.b64encode(b"name:p@ss").decode()] * 2


def test_only_the_published_source_is_unpacked_and_only_what_is_needed(tmp_path, monkeypatch):
    needed = "vendor/llama.cpp/src/llama.cpp"
    with tarfile.open(fileobj=(content := io.BytesIO()), mode="w:gz") as archive:
        for name in (needed, "vendor/llama.cpp/ui/" + "long/" * 40 + "page.svelte"):
            archive.addfile(tarfile.TarInfo(f"top/{name}"), io.BytesIO())
    with pytest.raises(SystemExit, match="not the published file"):
        source.unpack(content.getvalue(), tmp_path)
    monkeypatch.setattr(source, "SHA256", hashlib.sha256(content.getvalue()).hexdigest())
    source.unpack(content.getvalue(), tmp_path)
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == [tmp_path / needed]


@pytest.mark.parametrize("compiler", ["no-such-compiler", sys.executable], ids=["absent", "failing"])
def test_a_compiler_must_be_there_and_work(monkeypatch, compiler):
    monkeypatch.setenv("CXX", compiler)
    assert not build.has_compiler()
