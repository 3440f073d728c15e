"""The process that holds the compiled model."""

import os
import time

import numpy as np
import psutil
import pytest

from gguf2ir.system import worker


def fail():
    print("chatter")
    raise RuntimeError("Exception from core.cpp:1:\nThe cause.\n\n")


def test_a_failure_gives_its_cause_and_a_crash_is_survived():
    with pytest.raises(worker.RunError, match=r"The cause$"):
        worker.run(fail)
    with pytest.raises(worker.RunError, match="crashed with status 3"):
        worker.run(os._exit, 3)
    with pytest.raises(MemoryError):
        worker.run(np.empty, 2**58)


def test_it_does_not_outlive_an_interruption():
    def interrupt():
        with worker.started(time.sleep, 600):
            assert set(psutil.Process().children()) - before
            raise KeyboardInterrupt

    before = set(psutil.Process().children())
    with pytest.raises(KeyboardInterrupt):
        interrupt()
    assert set(psutil.Process().children()) <= before


def test_it_is_stopped_before_the_machine_swaps(monkeypatch):
    monkeypatch.setattr(worker, "_LEAST_FREE_BYTES", 2**60)
    with pytest.raises(MemoryError):
        worker.run(time.sleep, 600)
