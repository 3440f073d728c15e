"""The reference is exact where ggml is not, and the control is inexact as a device is."""

from types import SimpleNamespace

import numpy as np
import openvino as ov
import pytest

from gguf2ir.llama.process import LlamaProcess
from gguf2ir.reference.evaluation import Request, evaluate
from gguf2ir.reference.rounding import F16_BITS, Arithmetic, Rounding, shorten
from gguf2ir.runtime.export import Export
from gguf2ir.verification.backends import Backend, arithmetic_of
from tests.lower.harness import errors, make_pair, tokens
from tests.support import tiny_architectures as tiny

GEMMA_3N_LAYER = (
    tiny.ARCHITECTURES["gemma3"].layers[0]
    | tiny.norms("post_norm", "altup_correct_scale", "altup_router_norm", "laurel_post_norm")
    | dict.fromkeys(("inp_gate", "proj"), (256, 256))
    | {"altup_correct_coef": (4, 4), "altup_predict_coef": (16, 4), "altup_router": (4, 256)}
    | {"laurel_l": (64, 256), "laurel_r": (256, 64)}
)
GEMMA_3N = tiny.Architecture(
    [GEMMA_3N_LAYER] * 22,  # Only layers from 20 on borrow a cache.
    {"attention.sliding_window": 8},
    tiny.norms("output_norm", "per_layer_proj_norm")
    | dict.fromkeys(("altup_proj", "altup_unembd_proj"), (3, 256, 256))
    | {"per_layer_token_embd": (tiny.VOCABULARY, 22 * 256), "per_layer_model_proj": (22 * 256, 256)},
)


def reference(llama, row, **options):
    return llama.call(evaluate, Request("text-generation", None, [row], len(row), 0, {}, **options)).outputs


def test_a_deep_gemma_3n_differs_from_llama_cpp_only_by_its_table_of_gelu(tmp_path, monkeypatch):
    monkeypatch.setitem(tiny.ARCHITECTURES, "gemma3n", GEMMA_3N)
    model, row = make_pair(tmp_path, "gemma3n"), tokens(24)
    [found], [with_table] = model.logits(row), model.expected(row)
    with LlamaProcess([model.source]) as llama:
        assert errors(reference(llama, row), found).max() < 1e-6 < errors(with_table, found).mean()


def test_shortened_numbers_are_those_of_f16_without_its_range():
    values = np.array([1 / 3, -2.0009, 1000.3, 0, -np.inf, 2.0**20 + 1], "f4")
    expected = [*values[:-1].astype("f2").tolist(), 2.0**20]
    shorten(values, F16_BITS)
    assert values.tolist() == expected


@pytest.mark.parametrize(
    "with_bits",
    [
        Arithmetic,
        lambda bits: Arithmetic(cache=Rounding(bits, 32)),
        lambda bits: Arithmetic(inputs=Rounding(bits, 32), integer_weights=frozenset({"blk.0.ffn_up.weight"})),
    ],
)
def test_each_rounding_strays_eight_times_as_far_with_three_bits_fewer(tiny_gguf, with_bits):
    with LlamaProcess([tiny_gguf]) as llama:
        row = tokens(32)
        coarse, fine = (errors(reference(llama, row), reference(llama, row, arithmetic=with_bits(n))) for n in (8, 11))
    assert (coarse.mean() / fine.mean()) ** 0.5 == pytest.approx(8, rel=0.3)


@pytest.mark.parametrize(("capabilities", "group", "least_tokens"), [([], 32, 241), (["GPU_HW_MATMUL"], 0, 0)])
def test_a_gpu_rounds_inputs_by_its_kind(tiny_export, monkeypatch, capabilities, group, least_tokens):
    properties = {"INFERENCE_PRECISION_HINT": ov.Type.f16, "OPTIMIZATION_CAPABILITIES": capabilities}
    core = SimpleNamespace(read_model=ov.Core().read_model, get_property=lambda device, name: properties[name])
    monkeypatch.setattr(ov, "Core", lambda: core)
    found = arithmetic_of(Export.open(tiny_export), Backend("sdpa", "GPU", False))
    assert (found.float_bits, found.inputs, found.least_tokens) == (10, Rounding(8, group), least_tokens)
    assert found.cache.bits == 11  # as the profile says
    assert "blk.0.attn_q.weight" in found.integer_weights
