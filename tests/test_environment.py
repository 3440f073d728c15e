"""The README's two commands say why a step failed, even one that dies without a word."""

import os
import sys

import pytest

from tools.environment import require_supported_python, run


def test_a_failed_step_passes_on_its_status():
    with pytest.raises(SystemExit) as stopped:
        run(sys.executable, "-c", "raise SystemExit(3)")
    assert stopped.value.code == 3


@pytest.mark.skipif(os.name == "nt", reason="On Windows, ctypes turns a crash into an exception.")
@pytest.mark.parametrize(("name", "advice"), [("SIGILL", "compiled for another. Delete"), ("SIGKILL", "Killed")])
def test_a_step_that_dies_is_explained(name, advice):
    with pytest.raises(SystemExit, match=advice):
        run(sys.executable, "-c", f"import signal; signal.raise_signal(signal.{name})")


@pytest.mark.parametrize("version", [(3, 10), (3, 15)])
def test_a_python_without_openvino_is_refused_in_words(version):
    require_supported_python((3, 14))
    with pytest.raises(SystemExit, match=rf"This is Python 3.{version[1]}\. gguf2ir needs 3.11 to 3.14"):
        require_supported_python(version)
