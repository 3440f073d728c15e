"""Tiny models that calibration can help, and how far their exports lie from llama.cpp."""

import warnings
from pathlib import Path

import numpy as np
import openvino as ov

import gguf2ir
from gguf2ir.llama.process import LlamaProcess
from gguf2ir.reference import evaluation
from gguf2ir.verification.runners import step
from tests.lower.harness import EXACT
from tests.support.tiny_architectures import ARCHITECTURES, WIDTH
from tests.support.tiny_models import write_tiny_model

_PROSE = (Path(__file__).parents[2] / "benchmarks" / "held_out.txt").read_text("utf-8")
SEEN = _PROSE[:2000]
MORE_SEEN = SEEN + _PROSE[2200:6200]  # more than `good` reads
_UNSEEN = np.frombuffer(_PROSE[2000:2200].encode(), np.uint8).astype(np.int64)  # a tiny model's ids are bytes
LOUD = np.where(np.arange(WIDTH) % 32, 0.3, 4).astype(np.float32)


def write_uneven_model(path, kind="llama", file_type="F32", **options):
    """A few columns have far larger activations than the rest, as in trained models."""
    norms = {
        f"blk.{number}.{name}.weight": LOUD
        for number, layer in enumerate(ARCHITECTURES[kind].layers)
        for name in ("attn_norm", "ffn_norm")
        if name in layer
    }
    return write_tiny_model(path, kind, file_type, tensors=norms | options.pop("tensors", {}), **options)


def convert(source, profile="npu", **options):
    """The model, and the notices."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        return gguf2ir.convert(source, profile=profile, **options), " ".join(str(each.message) for each in caught)


def weights(model):
    return {
        node.get_friendly_name(): node.get_data().tobytes()
        for node in model.get_ops()
        if node.get_type_name() == "Constant" and ".weight" in node.get_friendly_name()
    }


def losses(source, *models, lora=None):
    """For each model, the mean squared error of its logits on text that calibration has not seen."""
    with LlamaProcess([source]) as llama:
        if lora:
            llama.load_adapters([(str(lora), 1.0)])
        request = evaluation.Request("text-generation", None, [_UNSEEN], len(_UNSEEN), 256, roundings={})
        expected = llama.call(evaluation.evaluate, request).outputs
    requests = (ov.Core().compile_model(model, "CPU", EXACT).create_infer_request() for model in models)
    return [np.mean((step(request, _UNSEEN, 0)[0][0] - expected) ** 2) for request in requests]
