"""What the checks tell while they run."""

import re

import numpy as np
import pytest

import gguf2ir
from gguf2ir.llama.process import LlamaProcess
from gguf2ir.progress import Reporter
from gguf2ir.reference.evaluation import Request, evaluate
from gguf2ir.system.gauge import new_gauge
from tests.support.tiny_models import write_tiny_model


def test_an_export_reports_its_run_in_the_worker(tiny_gguf, tmp_path):
    heard = []
    gguf2ir.export(tiny_gguf, tmp_path / "out", progress=heard.append)
    assert any(each.stage == "Running the export" and each.total == 100 for each in heard)


def test_llama_cpp_tells_the_layer_that_it_has_reached(tmp_path):
    heard = []
    with LlamaProcess([write_tiny_model(tmp_path / "tiny.gguf", repeat=2)]) as llama, new_gauge() as gauge:
        llama.call(evaluate, Request("text-generation", None, [np.arange(8)], 1, 0, {}), gauge)
        gauge.report(Reporter(heard.append), "Running")
    assert [(each.done, each.total) for each in heard] == [(75, 100)]


@pytest.mark.parametrize(("device", "more"), [("CPU", ""), ("NPU", r", and [\d.]+ MB to run the NPU pipeline .*")])
def test_verify_says_how_much_memory_it_takes_before_it_runs_anything(tiny_gguf, tmp_path, device, more):
    def until_it_runs(progress):
        if progress.stage.startswith("Checking"):
            raise KeyboardInterrupt
        stages.append(progress.stage)

    stages, result = [], gguf2ir.export(tiny_gguf, tmp_path / "out", device=device, quality="fast", verify=False)
    with pytest.raises(KeyboardInterrupt):
        gguf2ir.verify(tiny_gguf, result.output, progress=until_it_runs)
    assert re.fullmatch(rf"This takes about [\d.]+ MB of memory{more}\.", stages[-1])
