"""The check of a large model runs it a few layers at a time."""

from dataclasses import replace

import numpy as np
import openvino as ov
import pytest

import gguf2ir
from benchmarks import published
from gguf2ir.graph import ops
from gguf2ir.runtime.export import Export
from gguf2ir.source.layers import layer_of
from gguf2ir.system.gauge import new_gauge
from gguf2ir.verification import pieces, runners
from gguf2ir.verification.backends import Backend
from gguf2ir.verification.passages import Passage
from tests.support.tiny_models import write_tiny_model
from tests.verify import faults

pytestmark = pytest.mark.usefixtures("in_process")


@pytest.fixture
def compiled(monkeypatch):
    """Makes each layer a piece, and collects what is compiled."""
    models, compile_model = [], ov.Core.compile_model

    def collect(core, model, *arguments):
        nodes = model.get_ops() if isinstance(model, ov.Model) else []
        models.append(({node.get_friendly_name() for node in nodes}, compile_model(core, model, *arguments)))
        return models[-1][1]

    monkeypatch.setattr(pieces, "_PIECE_BYTES", 0)
    monkeypatch.setattr(ov.Core, "compile_model", collect)
    return models


def unchecked(tmp_path, kind, **options):
    source = write_tiny_model(tmp_path / "tiny.gguf", kind)
    return Export.open(gguf2ir.export(source, tmp_path / "out", verify=False, **options).output)


def in_pieces(export, passages):
    with new_gauge() as gauge:
        return runners.outputs_in_pieces(export, passages, gauge)


@pytest.mark.parametrize("kind", ["gemma4", "qwen35", "deepseek2", "bert"])
def test_the_pieces_hold_one_layer_each_and_give_the_outputs_of_the_whole(tmp_path, compiled, kind):
    export, tokens = unchecked(tmp_path, kind), np.random.default_rng(0).integers(0, 256, (2, 30))
    passages = [Passage((row,), len(row)) for row in tokens]
    whole = runners.outputs(export, Backend.plain(export), passages)
    compiled.clear()
    np.testing.assert_allclose(in_pieces(export, passages), whole, atol=1e-3)
    matrices = {each["name"] for each in export.tensors}
    held = [{*map(layer_of, matrices & names)} - {None} for names, _ in compiled]
    assert list(filter(None, held)) == [{layer} for layer in sorted({*map(layer_of, matrices)} - {None})]


def test_each_piece_still_runs_only_the_chosen_experts(tmp_path, compiled):
    """Unfused, a block of experts would be expanded to floats."""

    def kernels():
        nodes = (node for _, model in compiled for node in model.get_runtime_model().get_ops())
        return sum("GatherMatmul" in node.get_rt_info()["layerType"].astype(str) for node in nodes)

    export, passages = unchecked(tmp_path, "qwen3moe"), [Passage((np.arange(30),), 30)]
    runners.outputs(export, Backend.plain(export), passages)
    of_the_whole = kernels()
    compiled.clear()
    in_pieces(export, passages)
    assert kernels() == of_the_whole > 0


@pytest.mark.parametrize("layer", [None, 0, 2, 3])
def test_a_fault_in_any_one_layer_fails_the_export(tmp_path, monkeypatch, layer):
    seen = []

    def in_one_layer(op):
        seen.append(isinstance(op, ops.Attention))
        return replace(op, scale=1.1 * op.scale) if seen[-1] and sum(seen) - 1 == layer else op

    monkeypatch.setattr(pieces, "_PIECE_BYTES", 0)
    faults.plant(monkeypatch, in_one_layer)
    source = write_tiny_model(tmp_path / "tiny.gguf", repeat=2)
    if layer is None:
        assert gguf2ir.export(source, tmp_path / "out", device="GPU", quality="fast").verification
        return
    with pytest.raises(gguf2ir.VerificationError, match="above the tolerance"):
        gguf2ir.export(source, tmp_path / "out", device="GPU", quality="fast")


@pytest.mark.parametrize("name", published.MODELS)
def test_a_published_model_is_expected_to_take_under_2_gb_a_piece(name):
    model = published.MODELS[name]
    records = [
        {
            "name": tensor,
            "bytes": int(np.prod(shape)),
            "roles": ["embedding" if "per_layer_token" in tensor else "other"],
        }
        for tensor, shape in published.tensors(model, model["layers"]).items()
    ]
    assert 1e9 < pieces.memory(records) < 2e9
