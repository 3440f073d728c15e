"""Single ops against NumPy: those that no tiny model uses, and rearrangements of every kind."""

import math
from importlib import import_module
from typing import get_args

import numpy as np
import openvino as ov
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gguf2ir.graph import build, ops
from gguf2ir.graph.nodes import Graph
from gguf2ir.lower.context import lower_op
from gguf2ir.lower.lowering import lower
from gguf2ir.source import open_gguf
from gguf2ir.weights import WeightStore, load_profile
from tests.lower.harness import EXACT, layer_types
from tests.support.tiny_architectures import EXPERTS, WIDTH
from tests.support.tiny_models import write_tiny_model

TOKENS = build.token_ids()
IDS = np.array([[1, 0, 2], [2, 2, 1]])


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


FUNCTIONS = {
    "abs": np.abs,
    "ceil": np.ceil,
    "cos": np.cos,
    "elu": lambda x: np.where(x > 0, x, np.expm1(x)),
    "exp": np.exp,
    "floor": np.floor,
    "gelu": lambda x: x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))),
    "gelu_erf": lambda x: x / 2 * (1 + np.vectorize(math.erf)(x / np.sqrt(2))),
    "gelu_quick": lambda x: x * sigmoid(1.702 * x),
    "hardsigmoid": lambda x: np.clip((x + 3) / 6, 0, 1),
    "hardswish": lambda x: x * np.clip((x + 3) / 6, 0, 1),
    "log": np.log,
    "neg": np.negative,
    "relu": lambda x: np.maximum(x, 0),
    "round": lambda x: np.trunc(x + np.copysign(0.5, x)),
    "sgn": np.sign,
    "sigmoid": sigmoid,
    "silu": lambda x: x * sigmoid(x),
    "sin": np.sin,
    "softplus": lambda x: np.logaddexp(x, 0),
    "sqr": np.square,
    "sqrt": np.sqrt,
    "step": lambda x: x > 0,
    "tanh": np.tanh,
}


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    return open_gguf(write_tiny_model(tmp_path_factory.mktemp("ops") / "model.gguf", "qwen3moe"))


def by_token(table):
    """A node whose value for token i is `table[i]`."""
    ids = build.reshape(TOKENS, (1,))
    rows = build.constant(table.reshape(len(table), -1))
    return build.reshape(
        build.apply(ops.Take(), rows, ids, shape=(1, rows.shape[1]), integer=rows.integer), table.shape[1:]
    )


def compile_node(weights, node, profile="cpu", static=False):
    store = WeightStore(weights, load_profile(profile))
    lowered = lower(Graph({"logits": build.reshape(node, (node.size,))}, "text-generation"), store)
    model = store.materialize(lowered.model)
    if static:
        model.reshape({"input_ids": [1, 1], "attention_mask": [1, 1], "position_ids": [1, 1]})
    return ov.Core().compile_model(model, "CPU", EXACT), lowered.notices


def run(compiled, ids=IDS):
    return compiled([ids, np.ones_like(ids), np.zeros_like(ids), np.int32([0])])[0]


def value_of(weights, node):
    return run(compile_node(weights, node)[0]).reshape(*IDS.shape, *node.shape)


def test_every_op_has_a_lowering():
    import_module("gguf2ir.lower.image")  # Only an export with a projector loads these rules.
    missing, computed_by_genai = lower_op.dispatch(ops.Op), [ops.ResizedTable]
    assert [op for op in ops.Op.__subclasses__() if lower_op.dispatch(op) is missing] == computed_by_genai


def test_several_inputs_and_outputs_keep_their_names(weights):
    states, looked_up = build.named_input("hidden_states", (2,)), by_token(np.arange(6.0).reshape(3, 2))
    outputs = {"logits": build.binary("add", looked_up, states), "last_hidden_state": build.unary("neg", states)}
    model = lower(Graph(outputs, "text-generation"), WeightStore(weights, load_profile("cpu"))).model
    given = np.random.default_rng(0).normal(size=(*IDS.shape, 2)).astype(np.float32)
    usual = {"input_ids": IDS, "attention_mask": np.ones_like(IDS), "position_ids": IDS, "beam_idx": np.arange(2)}
    results = ov.Core().compile_model(model, "CPU", EXACT)(usual | {"hidden_states": given})
    np.testing.assert_allclose(results["logits"], given + np.arange(6).reshape(3, 2)[IDS], rtol=1e-6)
    np.testing.assert_array_equal(results["last_hidden_state"], -given)


@pytest.mark.parametrize("function", get_args(ops.UnaryFunction))
def test_unary_functions(weights, function):
    table = np.arange(-12, 12).reshape(3, 8) / 2 + (6.5 if function in ("log", "sqrt") else 0)
    actual = value_of(weights, build.unary(function, by_token(table)))
    np.testing.assert_allclose(actual, FUNCTIONS[function](table)[IDS], rtol=1e-5, atol=1e-6)


@st.composite
def rearrangements(draw):
    shape = tuple(draw(st.lists(st.integers(1, 4), min_size=1, max_size=4)))
    index = build.places(shape)
    for axis, size in enumerate(shape):
        start = draw(st.integers(0, size - 1))
        index = index.take(range(start, draw(st.integers(start + 1, size)), draw(st.integers(1, 2))), axis)
    index = index.transpose(draw(st.permutations(range(len(shape)))))
    index = index.repeat(draw(st.integers(1, 2)), draw(st.integers(0, len(shape) - 1)))
    return shape, np.flip(index) if draw(st.booleans()) and draw(st.booleans()) else index


@settings(max_examples=60)
@given(rearrangements())
def test_rearrangements(weights, case):
    shape, index = case
    table = np.arange(3.0 * math.prod(shape)).reshape(3, *shape)
    actual = value_of(weights, build.rearrange(build.unary("abs", by_token(table)), index))
    np.testing.assert_array_equal(actual, table.reshape(3, -1)[:, index][IDS])


def test_short_rows_are_taken_rightly_at_static_shapes(weights):
    table, chosen = np.arange(24.0).reshape(3, 4, 2), np.array([[3, 1]] * 3)
    taken = build.apply(ops.Take(), by_token(table), by_token(chosen), shape=(2, 2))
    compiled, _ = compile_node(weights, taken, static=True)
    np.testing.assert_array_equal(run(compiled, np.array([[1]])).ravel(), table[1, [3, 1]].ravel())


ACTIVATIONS = {
    "rectifier": ops.ClampedSwish(beta=0, low=0),
    "uneven limits": ops.ClampedSwish(1, gate_limit=0.5, low=-0.3, high=0.7),
}


def mixture(weights, activation):
    """A block in which the last token chooses one expert twice, and its values."""
    x = np.random.default_rng(0).normal(size=(3, WIDTH))
    ids, shares = np.array([[0, 5], [7, 2], [3, 3]]), np.array([[0.2, 0.8]] * 3)
    names = [f"blk.0.ffn_{part}_exps.weight" for part in ("gate", "up", "down")]
    op = ops.Experts(*map(ops.Rows, names), EXPERTS, activation, summed=True)
    gate, up, down = (WeightStore(weights, load_profile("cpu")).values(name)[ids] for name in names)
    gate = np.minimum(np.einsum("tshw,tw->tsh", gate, x), activation.gate_limit)
    hidden = (
        gate * sigmoid(activation.beta * gate) * np.einsum("tshw,tw->tsh", up, x).clip(activation.low, activation.high)
    )
    return build.apply(op, *map(by_token, (x, ids, shares))), np.einsum("tswh,tsh,ts->tw", down, hidden, shares)


@pytest.mark.parametrize("activation", ACTIVATIONS.values(), ids=ACTIVATIONS)
def test_unusual_experts_are_sparse_on_the_cpu(weights, activation):
    node, expected = mixture(weights, activation)
    compiled, notices = compile_node(weights, node)
    assert (layer_types(compiled)["GatherMatmul"], notices) == (2, [])
    np.testing.assert_allclose(run(compiled), expected[IDS], atol=1e-5)


def test_unusual_experts_all_run_on_the_gpu_with_a_notice(weights):
    node, expected = mixture(weights, ACTIVATIONS["uneven limits"])
    compiled, [notice] = compile_node(weights, node, "gpu-int8")
    assert "all of them will run" in notice
    np.testing.assert_allclose(run(compiled), expected[IDS], atol=0.02)


@pytest.mark.parametrize("rows", [(WIDTH,), (2, WIDTH)], ids=["one row", "a row for each slot"])
@pytest.mark.parametrize(("profile", "is_sparse", "tolerance"), [("cpu", True, 1e-5), ("gpu-int8", False, 0.03)])
def test_a_lone_expert_product_is_sparse_on_the_cpu(weights, rows, profile, is_sparse, tolerance):
    x, ids = np.random.default_rng(0).normal(size=(3, *rows)), np.array([[0, 5], [7, 2], [3, 3]])
    name = "blk.0.ffn_up_exps.weight"
    node = build.apply(ops.ExpertLinear(ops.Rows(name), EXPERTS), by_token(x), by_token(ids), shape=(2, WIDTH))
    expected = (WeightStore(weights, load_profile("cpu")).values(name)[ids] @ x.reshape(3, -1, WIDTH, 1))[..., 0]
    compiled, notices = compile_node(weights, node, profile)
    assert (layer_types(compiled)["GatherMatmul"], len(notices)) == (is_sparse, not is_sparse)
    np.testing.assert_allclose(run(compiled), expected.reshape(3, -1)[IDS], atol=tolerance)


def test_hashes_are_exact_for_tables_of_hundreds_of_millions_of_rows(weights):
    numbers = np.random.default_rng(0).integers(0, 2**64, (3, 3), np.uint64)
    op = ops.HashedRows(sizes=(20_000_003, 2**28 - 57, 2, 16_777_259), offsets=(0, 20_000_003, 2**31 - 3, 700_000_001))
    hashes = np.bitwise_xor.accumulate(numbers, axis=1)[:, 1:].repeat(2, axis=1)
    as_bytes = by_token(numbers.view(np.uint8).reshape(3, 3, 8).astype(np.float32))
    node = build.apply(op, as_bytes, build.constant(np.zeros((3, 8))), shape=(4,), integer=True)
    np.testing.assert_array_equal(value_of(weights, node), (hashes % np.uint64(op.sizes) + np.uint64(op.offsets))[IDS])
