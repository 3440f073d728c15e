"""Real processes, stopped in the middle of an export."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

from tests.support.command import refuse, succeed
from tests.support.gguf_bytes import read_files

# The command, but it stops to wait once it has written the weights.
PAUSING_COMMAND = """
import signal, time
from gguf2ir.cli import main
from gguf2ir.weights import WeightStore

def save_and_wait(*arguments, save=WeightStore.save):
    save(*arguments)
    print("written", flush=True)
    for _ in range(600):
        time.sleep(0.1)

WeightStore.save = save_and_wait
signal.signal(signal.SIGINT, signal.default_int_handler)  # A test run in the background inherits that it is ignored.
main()
"""

posix_only = pytest.mark.skipif(os.name == "nt", reason="Windows cannot send these to one process")


@pytest.fixture
def paused(tiny_gguf, tmp_path):
    """An export to `tmp_path / "out"` that is half done, and the processes that it has started."""
    command = [sys.executable, "-c", PAUSING_COMMAND, "export", tiny_gguf, tmp_path / "out"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as export:
        assert export.stdout.readline() == "written\n"
        children = psutil.Process(export.pid).children(recursive=True)
        assert children
        yield export, children
        export.kill()


def wait_for_the_end(processes):
    """An orphan that nobody reaps stays a zombie, which `psutil.wait_procs` takes for alive."""
    for _ in range(200):
        processes = [each for each in psutil.wait_procs(processes, 0.05)[1] if each.status() != psutil.STATUS_ZOMBIE]
        if not processes:
            return
    raise AssertionError(f"{processes} survived")


@posix_only
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_ctrl_c_leaves_nothing(paused, tmp_path, number):
    export, children = paused
    export.send_signal(number)
    assert export.wait(30) == 130
    assert export.stderr.read().endswith("\nInterrupted.\n")
    assert not list(tmp_path.iterdir())
    wait_for_the_end(children)


def test_a_running_export_keeps_others_out_and_a_killed_one_is_cleared(paused, tiny_gguf, tiny_export, tmp_path):
    (export, children), out = paused, tmp_path / "out"
    assert "Another export" in refuse("export", tiny_gguf, out, "--overwrite")
    export.kill()
    wait_for_the_end(children)
    export.wait()
    assert not out.exists()
    assert list(tmp_path.rglob("openvino_model.bin"))
    succeed("export", tiny_gguf, out)
    assert list(tmp_path.iterdir()) == [out]
    assert read_files(out) == read_files(tiny_export)


@pytest.mark.skipif(os.name == "nt", reason="Windows has no limit on the size of a file")
def test_a_write_that_fails_halfway_leaves_nothing(tiny_gguf, tmp_path):
    limited = "import resource as r; r.setrlimit(r.RLIMIT_FSIZE, (2**19,) * 2); from gguf2ir.cli import main; main()"
    command = [sys.executable, "-c", limited, "export", tiny_gguf, tmp_path / "out"]
    export = subprocess.run(command, capture_output=True, text=True, check=False)
    assert export.returncode == 1
    assert export.stderr.splitlines()[-1].startswith("Error: Cannot write")
    assert not list(tmp_path.iterdir())
