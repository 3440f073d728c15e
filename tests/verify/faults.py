"""Mistakes that a translation could make, planted in the graph between lifting and lowering."""

from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import openvino as ov
import openvino.opset13 as opset

from gguf2ir.graph import ops
from gguf2ir.lift import lifting
from tests.support.tiny_architectures import EXPERTS


def wrong_rotation(op):
    """The pairs of the other convention."""
    return replace(op, interleaved=not op.interleaved) if isinstance(op, ops.Rope) else op


def slightly_wrong_rotation(op):
    """Moves the logits by less than llama.cpp's own rounding of activations does."""
    return replace(op, frequencies=tuple(1.005 * x for x in op.frequencies)) if isinstance(op, ops.Rope) else op


def dropped_window(op):
    return replace(op, mask=replace(op.mask, window=None)) if isinstance(op, ops.Attention) else op


def wrong_norm(op):
    return replace(op, kind="layer") if isinstance(op, ops.Normalize) else op


def window_off_by_one(op):
    is_windowed = isinstance(op, ops.Attention) and op.mask.window
    return replace(op, mask=replace(op.mask, window=op.mask.window + 1)) if is_windowed else op


def wrong_base(op):
    """20,000 for 10,000."""
    return replace(op, frequencies=tuple(x**1.075 for x in op.frequencies)) if isinstance(op, ops.Rope) else op


def swapped_experts(op):
    """The router takes the first two for each other."""
    if isinstance(op, ops.Linear) and "ffn_gate_inp" in op.matrix.tensor:
        return ops.Linear(op.matrix.pick(np.array([1, 0, *range(2, EXPERTS)])))
    return op


def overflow(op):
    return replace(op, scale=np.inf) if isinstance(op, ops.Attention) else op


def plant(monkeypatch, fault, from_layer=0):
    lift = lifting.lift

    def faulty_lift(*arguments):
        graph, layer = lift(*arguments), 0
        for node in graph.nodes():
            node.op = fault(node.op) if layer >= from_layer else node.op
            layer += isinstance(node.op, ops.Attention)
        return graph

    monkeypatch.setattr("gguf2ir.parts.language.lift", faulty_lift)


def edit_model(folder, change):
    path = folder / "openvino_model.xml"
    model = ov.Core().read_model(path.read_bytes(), path.with_suffix(".bin").read_bytes())
    change(model)
    ov.save_model(model, path, compress_to_fp16=False)


def reset_states_after_each_call(model):
    for assign in model.get_sinks():
        if assign.get_variable_id().startswith("cache_params."):
            state = assign.input_value(0)
            zero = np.zeros((1,) * len(state.get_partial_shape()), "f4")
            assign.input(0).replace_source_output(opset.multiply(state, zero).output(0))


def swap_stored_experts(folder, tensor):
    """The codes of a stack's first two matrices trade places in the file."""
    [data] = ElementTree.parse(folder / "openvino_model.xml").iterfind(f"layers/layer[@name='{tensor}']/data")
    file = np.memmap(folder / "openvino_model.bin", np.uint8, "r+")
    matrices = file[int(data.get("offset")) :][: int(data.get("size"))].reshape(EXPERTS, -1)
    matrices[[0, 1]] = matrices[[1, 0]]
    file.flush()
