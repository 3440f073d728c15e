"""Exports on OpenVINO's GPU plugin, with its own fusions and f16 kernels, by way of the stand-in in `gpu-run`."""

import pytest

import gguf2ir
from tests.devices import gpu_ops, gpu_runs
from tests.devices.gpu_plugin import on_gpu, why_unavailable
from tests.devices.gpu_trial import Trial, regret
from tests.graph.test_f16_range import LARGE_HIDDEN_LAYER, LIKE_GEMMA_3
from tests.lower.harness import Pair, tokens
from tests.support.tiny_models import write_tiny_model


@pytest.fixture(autouse=True)
def _stand_in():
    if reason := why_unavailable():
        pytest.skip(f"OpenVINO's GPU plugin cannot run here: {reason}")


def assert_right(trial, requests):
    answers = on_gpu(requests, trial.model, trial.rows)
    assert {request: error for request, error in trial.errors(answers).items() if error > trial.limit} == {}
    return answers


@pytest.mark.parametrize(
    ("kind", "unfused"),
    [("llama", []), ("gpt-oss", ["attention"]), ("qwen35", []), ("granitehybrid", ["loop"]), ("lfm2", [])],
    ids=["dense", "windowed experts with sinks", "delta net", "Mamba 2", "convolution"],
)
def test_first_answers_and_those_after_a_reset(tmp_path, kind, unfused):
    trial = Trial.prepare(write_tiny_model(tmp_path / "model.gguf", kind))
    assert trial.unfused(assert_right(trial, gpu_runs.stateful)) == unfused
    if trial.pages:
        assert trial.unfused(assert_right(trial, gpu_runs.paged)) == []


def test_int4_with_zero_points(tmp_path):
    assert_right(Trial.prepare(write_tiny_model(tmp_path / "model.gguf", "qwen3moe"), int4=True), gpu_runs.paged)


def test_activations_beyond_f16(tmp_path):
    """Large norms alone would prove nothing: the plugin gets that case right by itself."""
    trial = Trial.prepare(
        write_tiny_model(tmp_path / "model.gguf", "gemma3", tensors=LIKE_GEMMA_3 | LARGE_HIDDEN_LAYER)
    )
    assert_right(trial, gpu_runs.stateful)
    assert_right(trial, gpu_runs.paged)


def test_llm_pipeline_with_4_bits_and_a_prompt_long_enough_for_the_int8_kernels(tmp_path):
    source = write_tiny_model(tmp_path / "model.gguf", "llama", "Q4_0")
    folder, prompt = gguf2ir.export(source, tmp_path / "out", device="GPU", verify=False).output, tokens(250)
    for answer in on_gpu(gpu_runs.greedy_tokens, folder, [prompt, prompt], 4):  # The second finds its prefix cached.
        assert regret(Pair(source, folder, None, []), prompt, answer) < 0.1


def test_weighted_norms_and_small_products(tmp_path):
    assert gpu_ops.wrong_on_gpu(tmp_path) == []
