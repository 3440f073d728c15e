"""Real processes, stopped in the middle of an export."""

import _thread
import contextlib
import os
import re
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from gguf2ir.weights.encode import encode
from tests.support.command import invoke, refuse, succeed
from tests.support.gguf_bytes import read_files

# The command, but it stops to wait once it has written the weights.
PAUSING_COMMAND = """
import signal, sys, time
from gguf2ir.cli import main
from gguf2ir.weights import WeightStore

def save_and_wait(*arguments, save=WeightStore.save):
    save(*arguments)
    print("written", flush=True)
    if sys.platform == "win32" and sys.stdin.readline():  # Ctrl-C, for every process of this Windows console
        from ctypes import windll

        windll.kernel32.SetConsoleCtrlHandler(None, False)
        windll.kernel32.GenerateConsoleCtrlEvent(signal.CTRL_C_EVENT, 0)
    for _ in range(600):
        time.sleep(0.1)

WeightStore.save = save_and_wait
signal.signal(signal.SIGINT, signal.default_int_handler)  # A test run in the background inherits that it is ignored.
if hasattr(signal, "SIGHUP"):
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
main()
"""


@pytest.fixture
def paused(tiny_gguf, tmp_path):
    """An export to `tmp_path / "out"` that is half done, and the processes that it has started."""
    command = [sys.executable, "-c", PAUSING_COMMAND, "export", tiny_gguf, tmp_path / "out"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    own_console = getattr(subprocess, "CREATE_NO_WINDOW", 0)
    with subprocess.Popen(command, **pipes, encoding="utf-8", creationflags=own_console) as export:
        assert export.stdout.readline() == "written\n"
        children = psutil.Process(export.pid).children(recursive=True)
        assert children
        yield export, children
        export.kill()


def wait_for_the_end(processes):
    """An orphan that nobody reaps stays a zombie, which `psutil.wait_procs` takes for alive."""
    for _ in range(200):
        with contextlib.suppress(psutil.NoSuchProcess):  # It ended between the two questions.
            if all(each.status() == psutil.STATUS_ZOMBIE for each in psutil.wait_procs(processes, 0.05)[1]):
                return
    raise AssertionError(f"{processes} survived")


@pytest.mark.parametrize("name", ["CTRL_C_EVENT"] if os.name == "nt" else ["SIGINT", "SIGTERM", "SIGHUP"])
def test_ctrl_c_leaves_nothing(paused, tmp_path, name):
    export, children = paused
    if os.name == "nt":
        print(file=export.stdin, flush=True)
    else:
        export.send_signal(getattr(signal, name))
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


# Ctrl-C arrives as a module is imported. An extension module passes it on as an ImportError.
INTERRUPTED_IMPORT = """
import sys
from gguf2ir.__main__ import main

class Interrupter:
    def find_spec(name, *rest, wanted=sys.argv.pop(1)):
        if name == wanted:
            if name == "openvino":
                raise ImportError("initialization failed") from KeyboardInterrupt()
            raise KeyboardInterrupt

sys.meta_path.insert(0, Interrupter)
main()
"""


@pytest.mark.parametrize("module", ["click", "dataclasses", "openvino"])
def test_ctrl_c_during_start_up(tiny_gguf, tmp_path, module):
    command = [sys.executable, "-c", INTERRUPTED_IMPORT, module, "export", tiny_gguf, tmp_path / "out"]
    export = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (export.returncode, export.stderr.splitlines()[-1]) == (130, "Interrupted.")
    assert "Traceback" not in export.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux enforces this limit")
@pytest.mark.parametrize("megabytes", [300, 500])
def test_too_little_address_space(tiny_gguf, tmp_path, megabytes):
    limited = ["sh", "-c", f'ulimit -v {megabytes * 1024} && exec "$@"', "sh", sys.executable, "-m", "gguf2ir"]
    export = subprocess.run([*limited, "export", tiny_gguf, tmp_path / "out"], capture_output=True, check=False)
    assert export.returncode == 1
    assert re.fullmatch(rb"Error: The address space is limited to .*ulimit -v.*\n", export.stderr)
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(os.name == "nt", reason="making a link takes a privilege on Windows")
@pytest.mark.parametrize("output", ["first", "first/out"])
def test_an_output_that_is_a_loop_of_links(tiny_gguf, tmp_path, output):
    (tmp_path / "first").symlink_to("second")
    (tmp_path / "second").symlink_to("first")
    assert "symbolic links" in refuse("export", tiny_gguf, tmp_path / output)
    assert len(list(tmp_path.iterdir())) == 2


# The child never lets go of the interpreter's lock, as in a template that runs for ever.
BUSY_CHILD = """
import os, re, time
from gguf2ir.system.child import Child

child = Child()
pid = child.call(os.getpid)
child.start(re.match, "(a+)+b", "a" * 99)
print(pid, flush=True)
time.sleep(600)
"""


@pytest.mark.skipif(sys.platform == "darwin", reason="macOS cannot tie a process to its parent")
def test_a_busy_child_ends_with_a_killed_parent():
    with subprocess.Popen([sys.executable, "-c", BUSY_CHILD], stdout=subprocess.PIPE) as parent:
        child = psutil.Process(int(parent.stdout.readline()))
        idle = child.cpu_times().user
        while child.cpu_times().user < idle + 0.1:
            time.sleep(0.01)
        parent.kill()
    try:
        wait_for_the_end([child])
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            child.kill()


def test_ctrl_c_stops_the_threads_that_write_weights(tiny_gguf, tmp_path, monkeypatch):
    """`interrupt_main` does not wake a thread that waits for a lock, and neither does Ctrl-C on Windows."""
    first, noticed, in_time, shutdown = threading.Lock(), threading.Event(), [], ThreadPoolExecutor.shutdown

    def slow_encode(*arguments):
        if first.acquire(blocking=False):
            time.sleep(0.5)  # The main thread has begun to wait.
            _thread.interrupt_main()
            in_time.append(noticed.wait(60))
        return encode(*arguments)

    def noticing_shutdown(pool, **options):
        if sys.exc_info()[0] is KeyboardInterrupt:
            noticed.set()
        shutdown(pool, **options)

    monkeypatch.setattr("gguf2ir.weights.writer.encode", slow_encode)
    monkeypatch.setattr(ThreadPoolExecutor, "shutdown", noticing_shutdown)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        assert invoke(["export", tiny_gguf, tmp_path / "out"], None).exit_code == 130
    finally:
        signal.signal(signal.SIGINT, handler)
    assert in_time == [True]
    assert not list(tmp_path.iterdir())
