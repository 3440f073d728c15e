"""`inspect --compare`."""

import json
from types import SimpleNamespace

import numpy as np
import openvino as ov
import psutil
import pytest

import gguf2ir
from gguf2ir.runtime.memory import RUNTIME_BYTES
from gguf2ir.trace.model import TracedModel
from gguf2ir.verification.runners import step
from gguf2ir.weights import profile_names
from tests.support.command import succeed
from tests.support.tiny_models import write_tiny_model
from tests.vision.pairs import write_pair

TOKENS = 100
NUMBERS = 2 * 2 * 2 * 64  # for each token of the tiny Llama: layers, keys and values, heads, and their size


def rows_of(source, **options):
    inspection = gguf2ir.inspect(source, compare=True, context_length=TOKENS, **options)
    return {row["profile"]: row for row in inspection.profiles}


def test_one_trace_gives_each_profile_the_size_that_it_has_alone(tmp_path, monkeypatch):
    source, traces, trace = write_tiny_model(tmp_path / "tiny.gguf", "qwen3moe", "Q4_K_M"), [], TracedModel.trace_near
    monkeypatch.setattr(TracedModel, "trace_near", lambda self: traces.append(1) or trace(self))
    (own := tmp_path / "own.toml").write_text('version = 1\nextends = "cpu"\n[[rule]]\nformat = "f16"\n')
    rows = rows_of(source, profile=own)
    assert len(traces) == 1
    assert list(rows) == [*profile_names(), "own"]
    assert rows["own"]["bits_per_weight"] == pytest.approx(16, abs=0.1)  # Routers stay in f32.
    for name in ("cpu", "gpu", "npu"):
        assert rows[name]["size_bytes"] == gguf2ir.inspect(source, profile=name).size_bytes


def test_a_projector_counts_in_the_layouts_of_each_profile(tmp_path):
    pair = write_pair(tmp_path, "qwen3-vl")
    rows = rows_of(pair.model, mmproj=pair.mmproj)
    assert rows["npu"]["size_bytes"] == gguf2ir.inspect(pair.model, mmproj=pair.mmproj, profile="npu").size_bytes


def test_each_device_has_its_own_cache_and_the_free_memory_decides_what_fits(tiny_gguf, monkeypatch):
    rows = json.loads(succeed("inspect", tiny_gguf, "--compare", f"--context-length={TOKENS}", "--json").stdout)
    rows = {row["profile"]: row for row in rows["profiles"]}
    sizes = {name: rows[name]["cache_bytes"] / (TOKENS * NUMBERS) for name in ("cpu", "cpu-fast", "gpu", "npu")}
    assert sizes == {"cpu": 2, "cpu-fast": 1.25, "gpu": 2, "npu": 4}
    assert 0 < rows["cpu"]["memory_bytes"] - rows["cpu"]["cache_bytes"] - RUNTIME_BYTES < rows["cpu"]["size_bytes"]

    free = rows["cpu-fast"]["memory_bytes"] - 1
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=free))
    printed = succeed("inspect", tiny_gguf, "--compare", f"--context-length={TOKENS}").stdout
    lines = {line.split()[0]: line for line in printed.splitlines() if line}
    assert lines["cpu-fast"].endswith(f"up to {TOKENS - 1} tokens")
    assert lines["npu"].endswith("yes")
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=RUNTIME_BYTES))
    assert {(row["fits"], row["longest_context"]) for row in rows_of(tiny_gguf).values()} == {(False, 0)}


# Windows and a shared cache; MLA; recurrent layers beside attention; and no attention at all.
@pytest.mark.parametrize("kind", ["gemma4", "deepseek2", "qwen35", "mamba"])
def test_the_cache_is_what_the_states_of_the_running_model_hold(tmp_path, kind):
    source = write_tiny_model(tmp_path / "tiny.gguf", kind)
    folder = gguf2ir.export(source, tmp_path / "out", device="GPU", verify=False).output
    request = ov.Core().compile_model(folder / "openvino_model.xml", "CPU").create_infer_request()
    step(request, np.zeros(TOKENS, np.int64), 0)
    held = sum(each.state.size * (2 if each.name.startswith("past_key") else 8) for each in request.query_state())
    rows = rows_of(source)
    assert rows["gpu"]["cache_bytes"] == held
    assert rows["npu"]["obstacle"] == ("the model has no attention layer" if kind == "mamba" else None)
