"""Exports on OpenVINO's GPU plugin, with its own fusions and f16 kernels, by way of the stand-in in `gpu-run`."""

from dataclasses import replace

import numpy as np
import openvino as ov
import pytest

import gguf2ir
from gguf2ir.graph import build, ops
from gguf2ir.graph.nodes import Graph
from gguf2ir.lower.lowering import lower
from gguf2ir.source import open_gguf
from gguf2ir.weights import WeightStore, load_profile
from tests.devices import gpu_runs
from tests.devices.gpu_plugin import GpuError, on_gpu, why_unavailable
from tests.devices.gpu_trial import MAX_ERROR, Trial
from tests.graph.test_f16_range import LARGE_HIDDEN_LAYER, LIKE_GEMMA_3
from tests.lower.harness import EXACT, Pair, errors, tokens
from tests.lower.test_ops import by_token, run
from tests.support.tiny_architectures import WIDTH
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
        [logits] = Pair(source, folder, None, []).expected(np.append(prompt, answer))
        regrets = logits[-5:-1].max(axis=1) - logits[np.arange(-5, -1), answer]
        assert regrets.max() < 0.1 * logits.std()


def test_a_matrix_engine_fuses_experts_whose_tensors_differ_in_type(tmp_path, monkeypatch):
    """Q4_K_M has Q6_K in some down projections."""
    source, path = write_tiny_model(tmp_path / "model.gguf", "qwen3moe", "Q4_K_M"), tmp_path / "model.xml"
    with pytest.warns(UserWarning, match="ffn_down_exps.* one layout for all matrices of an expert"):
        ov.save_model(gguf2ir.convert(source, device="GPU"), path, compress_to_fp16=False)
    assert on_gpu(gpu_runs.unsupported, path, True, matrix_engine=True) == []

    # That the fusion takes this form shows in its refusal of mixed layouts.
    monkeypatch.setattr("gguf2ir.weights.layout._form", lambda rule: None)
    ov.save_model(gguf2ir.convert(source, device="GPU"), path, compress_to_fp16=False)
    with pytest.raises(GpuError, match="MOECompressed"):
        on_gpu(gpu_runs.unsupported, path, True, matrix_engine=True)


def test_weighted_norms_and_small_products(tmp_path):
    random = np.random.default_rng(0)

    def noise(*shape):
        return random.normal(size=shape).astype(np.float32)

    def norm(*shape):
        return build.apply(ops.Normalize("rms", 1e-5), by_token(noise(3, *shape)))

    row = by_token(noise(3, 1, WIDTH))
    mean = build.apply(
        ops.Affine(0.25), build.apply(ops.Reduce("sum", 0), by_token(noise(3, 4, WIDTH)), shape=(1, WIDTH))
    )
    gate = build.reshape(build.apply(ops.MatMul(), mean, build.constant(noise(1, WIDTH) / 8), shape=(1, 1)), (1,))
    gated = build.apply(
        ops.Linear(ops.Rows("blk.0.attn_v.weight", tuple(range(64)))), build.reshape(mean, (WIDTH,)), shape=(64,)
    )
    cases = {
        "a gate from a product with one row": build.binary("mul", gated, build.unary("sigmoid", gate)),
        "a weight for each group": build.binary("mul", norm(2, 64), build.constant(noise(2, 64))),
        "the weight first": build.binary("mul", build.constant(noise(2, 64)), norm(2, 64)),
        "a number for each group": build.binary("mul", norm(2, 64), build.constant(noise(2, 1))),
        "one norm for all groups": build.binary("mul", norm(1, 64), build.constant(noise(2, 64))),
        "a product with a constant": build.apply(ops.MatMul(), row, build.constant(noise(8, WIDTH)), shape=(1, 8)),
        "a product of rank 4": build.apply(
            ops.Linear(ops.Rows("blk.0.attn_k.weight", tuple(range(64)))), row, shape=(1, 64)
        ),
    }
    joined = build.concat([build.reshape(node, (node.size,)) for node in cases.values()], 0)
    with open_gguf(write_tiny_model(tmp_path / "model.gguf")) as source:
        store = WeightStore(source, replace(load_profile("cpu"), device="GPU"))
        model = store.materialize(lower(Graph({"logits": joined}, "text-generation"), store).model)
    ov.save_model(model, tmp_path / "model.xml", compress_to_fp16=False)
    rows = random.integers(0, 3, (2, 12))
    expected = run(ov.Core().compile_model(model, "CPU", EXACT), rows)
    ends, wrong = np.cumsum([node.size for node in cases.values()])[:-1], set()
    for number, actual in on_gpu(gpu_runs.stateful, tmp_path / "model.xml", rows).logits.values():
        pieces = zip(cases, np.split(expected[number, : len(actual)], ends, 1), np.split(actual, ends, 1), strict=True)
        wrong |= {name for name, *pair in pieces if not errors(*pair).max() < MAX_ERROR}
    assert wrong == set()
