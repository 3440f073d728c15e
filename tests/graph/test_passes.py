"""Each pass fires, and leaves a near miss alone. That the numbers agree is tested against llama.cpp in tests/lower."""

import numpy as np

from gguf2ir.graph import build, ops
from gguf2ir.graph.nodes import Graph
from gguf2ir.graph.passes import run_passes
from tests.graph.test_build import embedded


def after_passes(output):
    graph = Graph({"logits": output}, "text-generation")
    run_passes(graph)
    return graph


def ops_of(graph, kind):
    return [node.op for node in graph.nodes() if isinstance(node.op, kind)]


def attention(queries, keys):
    rope = ops.Rope((1.0, 0.1), magnitude=1, offset=0, interleaved=True)
    queries, keys = (build.apply(rope, build.reshape(x, (2, 4))) for x in (queries, keys))
    return build.apply(ops.Attention(1, ops.Mask()), queries, build.apply(ops.KeyValues(), keys, embedded(2, 4)))


def projection(name):
    return build.apply(ops.Linear(ops.Rows(name)), embedded(8))


def test_interleaved_rope_becomes_half_split_by_reordering_rows():
    graph = after_passes(attention(projection("q"), projection("k")))
    assert [op.matrix.order for op in ops_of(graph, ops.Linear)] == [(0, 2, 1, 3, 4, 6, 5, 7)] * 2
    assert [op.interleaved for op in ops_of(graph, ops.Rope)] == [False, False]
    assert not ops_of(graph, ops.Rearrange)


def test_rows_that_something_else_reads_keep_their_order():
    queries = projection("q")
    graph = after_passes(build.binary("add", build.reshape(attention(queries, projection("k")), (8,)), queries))
    assert {op.matrix.tensor: op.matrix.order is None for op in ops_of(graph, ops.Linear)} == {"q": True, "k": False}
    assert len(ops_of(graph, ops.Rearrange)) == 1


def mixture(activation):
    x, ids = embedded(8), build.apply(ops.TopK(), embedded(4), shape=(2,), integer=True)
    gate, up = (build.apply(ops.ExpertLinear(ops.Rows(name), 4), x, ids, shape=(2, 16)) for name in ("gate", "up"))
    down = build.apply(ops.ExpertLinear(ops.Rows("down"), 4), build.apply(activation, gate, up), ids, shape=(2, 8))
    weighted = build.binary("mul", down, embedded(2, 1))
    return build.binary("add", *(build.rearrange(weighted, slot) for slot in build.places((2, 8))))


def test_a_mixture_with_its_weights_and_its_sum_is_one_node():
    graph = after_passes(mixture(ops.Gated("silu")))
    assert isinstance(graph.output.op, ops.Experts)
    assert graph.output.op.summed
    assert not ops_of(graph, ops.ExpertLinear)


def test_a_mixture_with_an_unknown_activation_is_left_alone():
    graph = after_passes(mixture(ops.Gated("tanh")))
    assert (len(ops_of(graph, ops.ExpertLinear)), ops_of(graph, ops.Experts)) == (3, [])


def test_a_scale_on_the_logits_moves_before_the_head_and_into_its_bias():
    logits = build.binary("add", projection("head"), build.constant(np.ones(8)))
    product, bias = after_passes(build.affine(logits, 0.25)).output.inputs
    assert product.inputs[0].op == ops.Affine(0.25)
    assert bias.op.values.tolist() == [0.25] * 8


def test_a_cap_on_the_logits_stays():
    capped = build.affine(build.unary("tanh", projection("head")), 30)
    assert after_passes(capped).output.op == ops.Affine(30)
