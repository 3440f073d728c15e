"""Fixtures and settings that all tests share."""

import functools
import locale
import os
from pathlib import Path

import pytest
from hypothesis import settings

import gguf2ir
from gguf2ir.folder.held_files import require_movable
from gguf2ir.folder.staging import Staging
from gguf2ir.system.code_page import use_utf8_in_libraries

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# Files that download nothing and take seconds, from every stage of an export.
QUICK = (
    "calibrate/test_rounding.py", "graph/test_build.py", "graph/test_passes.py", "lift/test_geometry.py",
    "lift/test_refusals.py", "lower/test_ops.py", "released/test_released.py",
    "source/test_header.py", "source/test_local.py", "tokenizer/test_rewriting.py", "verify/test_metrics.py",
    "weights/test_bits.py", "weights/test_types.py", "test_imports.py",
)  # fmt: skip


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="Run only the test files that take seconds.")
    parser.addoption("--thorough", action="store_true", help="Also run the slow cases that are marked so.")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("thorough"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("thorough")])
        items[:] = [item for item in items if not item.get_closest_marker("thorough")]


def pytest_ignore_collect(collection_path, config):
    if config.getoption("quick") and collection_path.name.startswith("test_"):
        return collection_path not in [Path(__file__).parent / name for name in QUICK]
    return None


@pytest.fixture(scope="session", autouse=os.name == "nt")
def nothing_is_open_in_a_folder_that_is_published():
    """Windows does not rename a folder in which a file is open or mapped. Wine does, and refuses only the file."""

    def publish(staging, publish=Staging.publish):
        for path in staging.folder.rglob("*.*"):
            require_movable(path)
        publish(staging)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Staging, "publish", publish)
        yield


@pytest.fixture(scope="session", autouse=True)
def the_users_store_is_out_of_reach(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GGUF2IR_STORE", str(tmp_path_factory.mktemp("store")))
        yield


@pytest.fixture
def utf8_paths():
    """What docs/install.md asks of a program that loads a blob, for one test."""
    before = locale.setlocale(locale.LC_CTYPE)
    use_utf8_in_libraries()
    yield
    locale.setlocale(locale.LC_CTYPE, before)


@pytest.fixture(scope="session")
def sample():
    """`sample("Q4_0")` is the path of SmolLM2-135M-Instruct in that file type. It is downloaded on first use."""
    from examples.sample_model import sample_gguf

    return sample_gguf


@pytest.fixture(scope="session")
def tiny_gguf(tmp_path_factory):
    """A two-layer Llama with noise for weights. Tests must not change it."""
    from tests.support.tiny_models import write_tiny_model

    return write_tiny_model(tmp_path_factory.mktemp("tiny") / "tiny.gguf", file_type="Q8_0")


@pytest.fixture(scope="session")
def tiny_export(tiny_gguf, tmp_path_factory):
    """The folder that `tiny_gguf` gives for the CPU. Tests must not change it."""
    return gguf2ir.export(tiny_gguf, tmp_path_factory.mktemp("tiny-export")).output


@pytest.fixture(scope="session")
def exported(sample, tmp_path_factory):
    """`exported("Q4_0", "NPU")` is a folder with the sample exported for that device. Tests must not change it."""

    @functools.cache
    def export(file_type, device):
        folder = tmp_path_factory.mktemp(f"{file_type}-{device}")
        return gguf2ir.export(sample(file_type), folder, device=device, quality="fast").output

    return lambda file_type="Q8_0", device="CPU": export(file_type, device)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A mock Hub with an empty cache and no token, for this process and for those that it starts."""
    from huggingface_hub import constants, hf_api

    from tests.support.mock_hub import MockHub

    server, home = MockHub(), tmp_path / "huggingface"
    settings = {"HF_HUB_CACHE": str(home / "hub"), "HF_TOKEN_PATH": str(home / "token")}
    for name, value in (settings | {"HF_ENDPOINT": server.url, "HF_HUB_OFFLINE": "0", "NO_PROXY": "127.0.0.1"}).items():
        monkeypatch.setenv(name, value)
    for name in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"):
        monkeypatch.delenv(name, raising=False)
    # huggingface_hub has read its environment already.
    template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
    settings |= {"ENDPOINT": server.url, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_OFFLINE": False}
    for name, value in settings.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setattr(hf_api.api, "endpoint", server.url)
    yield server
    server.stop()
