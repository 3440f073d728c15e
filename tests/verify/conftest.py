import contextlib
import shutil

import pytest

from gguf2ir.system import worker


@pytest.fixture
def in_process(monkeypatch):
    """Runs OpenVINO in the test's own process, which spares a dozen interpreter starts."""

    @contextlib.contextmanager
    def started(function, *args):
        yield lambda meanwhile=None: function(*args)

    monkeypatch.setattr(worker, "started", started)


@pytest.fixture
def folder(tiny_export, tmp_path):
    """A copy of `tiny_export` that may be damaged."""
    return shutil.copytree(tiny_export, tmp_path / "copy")
