"""The logits of a tiny model for one prompt, in f32 arithmetic."""

import gguf
import numpy as np

from gguf2ir.llama.process import LlamaProcess
from gguf2ir.reference.evaluation import Request, evaluate
from gguf2ir.source import open_gguf
from gguf2ir.verification.stored import StoredFile, stored_tensors
from tests.weights.files import IN_F32, core

PROMPT = np.random.default_rng(0).integers(0, 256, 24)


def llama_logits(path, adapters=()):
    with LlamaProcess([path]) as llama:
        if adapters:
            llama.load_adapters([(str(adapter), scale) for adapter, scale in adapters])
        return llama.call(evaluate, Request("text-generation", None, [PROMPT], len(PROMPT), 0, roundings={})).outputs


def openvino_logits(model):
    compiled = core().compile_model(model, "CPU", IN_F32 | {"KV_CACHE_PRECISION": "f32"})
    inputs = {"input_ids": PROMPT, "attention_mask": np.ones_like(PROMPT), "position_ids": np.arange(len(PROMPT))}
    return compiled({name: row[None] for name, row in inputs.items()} | {"beam_idx": np.zeros(1, np.int32)})[0][0]


def take_rounded_weights(source, xml, records):
    """Change an F32 file, so that llama.cpp runs it with the weights that the IR holds."""
    with open_gguf(source) as model:
        stored = stored_tensors(model, StoredFile(xml, records))
    for tensor in gguf.GGUFReader(source, "r+").tensors:
        if tensor.name in stored:
            stored[tensor.name].overwrite(0, tensor.data.reshape(-1, tensor.data.shape[-1]))
