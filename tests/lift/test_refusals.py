"""What cannot be explained is refused by name. Faults are planted in real traces."""

from dataclasses import replace

import numpy as np
import pytest

from gguf2ir.errors import SourceError, UnsupportedModelError
from gguf2ir.lift.lifting import lift
from gguf2ir.llama.process import LlamaProcess
from gguf2ir.source import open_gguf
from gguf2ir.trace.model import FAR_POSITION, TracedModel
from gguf2ir.weights import WeightStore, load_profile
from tests.support.command import refuse
from tests.support.tiny_models import write_tiny_model


@pytest.fixture(scope="module")
def traced(tmp_path_factory):
    path = write_tiny_model(tmp_path_factory.mktemp("traced") / "model.gguf", "lfm2")
    with open_gguf(path) as model, LlamaProcess(model.paths) as llama:
        yield TracedModel.of(model, llama, WeightStore(model, load_profile("cpu")).values, None)


def lift_changed(traced, change):
    def record(probes):
        traces = traced.record(probes)
        for trace in traces:
            change(trace)
        return traces

    return lift(replace(traced, record=record))


def find(trace, op):
    return next(index for index, tensor in enumerate(trace.tensors) if tensor.op == op)


def rename(trace, op, new_op):
    index = find(trace, op)
    trace.tensors[index] = trace.tensors[index]._replace(op=new_op)


def test_an_unknown_op(traced):
    with pytest.raises(UnsupportedModelError, match=r"op NEWFANGLED 'ffn_swiglu-0': gguf2ir has no rule"):
        lift_changed(traced, lambda trace: rename(trace, "SWIGLU", "NEWFANGLED"))


def test_a_graph_that_changes_with_the_length(traced):
    def change(trace):
        if len(trace.probe.tokens) > 12:
            rename(trace, "SWIGLU", "GEGLU")

    with pytest.raises(UnsupportedModelError, match=r"op GEGLU: llama.cpp builds another graph"):
        lift_changed(traced, change)


def test_a_window_that_the_metadata_does_not_mention(traced):
    def hide_the_far_token(trace):
        if trace.probe.start == FAR_POSITION:
            index = trace.tensors[find(trace, "FLASH_ATTN_EXT")].sources[3]
            trace.inputs[index] = trace.inputs[index].copy()
            trace.inputs[index][..., 0] = -np.inf

    with pytest.raises(UnsupportedModelError, match=r"input '\w*mask': it is neither a causal"):
        lift_changed(traced, hide_the_far_token)


def test_positions_that_wrap_around(traced):
    def wrap(trace):
        index = trace.tensors[find(trace, "ROPE")].sources[1]
        trace.inputs[index] = trace.inputs[index] % 65536

    with pytest.raises(UnsupportedModelError, match="input 'inp_pos': gguf2ir cannot tell"):
        lift_changed(traced, wrap)


def test_a_state_that_is_not_written_back(traced):
    def drop_copies(trace):
        for index, tensor in enumerate(trace.tensors):
            if tensor.op == "CPY":
                trace.tensors[index] = tensor._replace(base=None)

    with pytest.raises(UnsupportedModelError, match=r"op SSM_CONV .*next state is not stored"):
        lift_changed(traced, drop_copies)


def test_llama_cpp_stopping_at_far_positions(traced):
    def stop(trace):
        if trace.probe.start:
            raise SourceError("llama.cpp stopped")

    with pytest.raises(UnsupportedModelError, match="traced beyond the first few"):
        lift_changed(traced, stop)


def test_a_rotation_wider_than_its_head(tmp_path):
    source = write_tiny_model(
        tmp_path / "model.gguf",
        "phi3",
        settings={"rope.dimension_count": 66},
        tensors=dict.fromkeys(("rope_factors_long.weight", "rope_factors_short.weight")),
    )
    assert "rotate 66 dimensions of a head that has 64" in refuse("export", source, tmp_path / "out")


def test_a_model_that_is_not_causal(tmp_path):
    source = write_tiny_model(tmp_path / "model.gguf", settings={"attention.causal": False})
    assert "not causal" in refuse("export", source, tmp_path / "out")
    assert not (tmp_path / "out").exists()
