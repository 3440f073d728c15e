"""Graphs of a few ops that the GPU plugin miscomputes, unless they are lowered with care."""

import numpy as np
import openvino as ov

from gguf2ir.graph import build, ops
from gguf2ir.graph.nodes import Graph
from gguf2ir.lower.lowering import lower
from gguf2ir.source import open_gguf
from gguf2ir.weights import WeightStore, load_profile
from tests.devices import gpu_runs
from tests.devices.gpu_plugin import on_gpu
from tests.devices.gpu_trial import MAX_ERROR
from tests.lower.harness import EXACT, errors
from tests.lower.test_ops import by_token, run
from tests.support.tiny_architectures import WIDTH
from tests.support.tiny_models import write_tiny_model


def _graphs():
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
    flat = build.reshape(mean, (WIDTH,))
    product = build.apply(ops.Linear(ops.Rows("blk.1.ffn_up.weight")), flat, shape=(WIDTH,))
    gated = build.binary("mul", product, build.unary("sigmoid", gate))
    return {
        "a gate from a product with one row": build.binary("add", flat, gated),
        "a weight for each group": build.binary("mul", norm(2, 64), build.constant(noise(2, 64))),
        "the weight first": build.binary("mul", build.constant(noise(2, 64)), norm(2, 64)),
        "a number for each group": build.binary("mul", norm(2, 64), build.constant(noise(2, 1))),
        "one norm for all groups": build.binary("mul", norm(1, 64), build.constant(noise(2, 64))),
        "a product with a constant": build.apply(ops.MatMul(), row, build.constant(noise(8, WIDTH)), shape=(1, 8)),
        "a product of rank 4": build.apply(
            ops.Linear(ops.Rows("blk.0.attn_k.weight", tuple(range(64)))), row, shape=(1, 64)
        ),
    }


def wrong_on_gpu(folder, names=()):
    """Of the named graphs, or of all."""
    cases = {name: node for name, node in _graphs().items() if name in names or not names}
    joined = build.concat([build.reshape(node, (node.size,)) for node in cases.values()], 0)
    with open_gguf(write_tiny_model(folder / "model.gguf")) as source:
        store = WeightStore(source, load_profile("cpu").for_device("GPU"))
        model = store.materialize(lower(Graph({"logits": joined}, "text-generation"), store).model)
    ov.save_model(model, folder / "model.xml", compress_to_fp16=False)
    rows = np.random.default_rng(0).integers(0, 3, (2, 20))
    expected = run(ov.Core().compile_model(model, "CPU", EXACT), rows)
    ends, wrong = np.cumsum([node.size for node in cases.values()])[:-1], set()
    for number, actual in on_gpu(gpu_runs.stateful, folder / "model.xml", rows).logits.values():
        pieces = zip(cases, np.split(expected[number, : len(actual)], ends, 1), np.split(actual, ends, 1), strict=True)
        wrong |= {name for name, *pair in pieces if not errors(*pair).max() < MAX_ERROR}
    return sorted(wrong)
