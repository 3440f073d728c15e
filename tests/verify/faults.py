"""Mistakes that a translation could make, planted in the graph between lifting and lowering."""

from dataclasses import replace

import numpy as np
import openvino as ov

from gguf2ir import translate
from gguf2ir.graph import ops


def wrong_rotation(op):
    """The pairs of the other convention."""
    return replace(op, interleaved=not op.interleaved) if isinstance(op, ops.Rope) else op


def slightly_wrong_rotation(op):
    """Moves the logits by less than llama.cpp's own rounding of activations does."""
    return replace(op, frequencies=tuple(1.005 * x for x in op.frequencies)) if isinstance(op, ops.Rope) else op


def dropped_window(op):
    return replace(op, mask=replace(op.mask, window=None)) if isinstance(op, ops.Attention) else op


def overflow(op):
    return replace(op, scale=np.inf) if isinstance(op, ops.Attention) else op


def plant(monkeypatch, fault, from_layer=0):
    lift = translate.lift

    def faulty_lift(*arguments):
        graph, layer = lift(*arguments), 0
        for node in graph.nodes():
            node.op = fault(node.op) if layer >= from_layer else node.op
            layer += isinstance(node.op, ops.Attention)
        return graph

    monkeypatch.setattr(translate, "lift", faulty_lift)


def edit_model(folder, change):
    path = folder / "openvino_model.xml"
    model = ov.Core().read_model(path.read_bytes(), path.with_suffix(".bin").read_bytes())
    change(model)
    ov.save_model(model, path, compress_to_fp16=False)
