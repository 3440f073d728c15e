"""A tiny model beside its translation, and the ways to run both."""

import json
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import openvino as ov
import openvino_genai as genai

from gguf2ir.llama.process import LlamaProcess
from gguf2ir.opened import Opened
from gguf2ir.options import ModelOptions
from gguf2ir.parts.language import LanguageModel, Translation
from gguf2ir.progress import Reporter
from gguf2ir.source import open_gguf
from gguf2ir.weights import load_profile
from tests.support.tiny_models import write_tiny_model

EXACT = {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0}
NPU_ON_CPU = {"NPUW_DEVICES": "CPU", "MAX_PROMPT_LEN": 64, "MIN_RESPONSE_LEN": 64, "INFERENCE_PRECISION_HINT": "f32"}
# Squared error over squared logits. Most of it is llama.cpp's GELU, which is a table of f16 values.
MAX_ERROR = 1e-5
# On Windows the plugin is unloaded with its last user, and the nodes of a runtime graph then crash.
_CORE = ov.Core()


@dataclass
class Pair:
    source: Path
    folder: Path
    part: LanguageModel
    notices: list[str]

    def expected(self, *rows, context=256):
        with LlamaProcess([self.source]) as llama:
            return [llama.call(_llama_logits, row, context) for row in rows]

    def compiled(self, properties=EXACT):
        return _CORE.compile_model(self.folder / "openvino_model.xml", "CPU", properties)

    def logits(self, *rows, steps=4, properties=EXACT):
        """The rows as one batch, padded on the left: a prompt, then the last tokens one at a time."""
        length = max(map(len, rows))
        ids = np.array([np.pad(row, (length - len(row), 0)) for row in rows])
        mask = np.array([np.pad(np.ones_like(row), (length - len(row), 0)) for row in rows])
        positions = np.maximum(mask.cumsum(axis=1) - 1, 0)
        request, beams = self.compiled(properties).create_infer_request(), np.arange(len(rows), dtype=np.int32)
        ends = range(length - steps, length + 1)
        pieces = []
        for start, end in zip([0, *ends], ends, strict=False):
            inputs = {
                "input_ids": ids[:, start:end],
                "attention_mask": mask[:, :end],
                "position_ids": positions[:, start:end],
            }
            pieces.append(request.infer({name: x.copy() for name, x in inputs.items()} | {"beam_idx": beams})[0])
        return [logits[-len(row) :] for logits, row in zip(np.concatenate(pieces, axis=1), rows, strict=True)]

    def pipeline(self, backend, **properties):
        if backend == "npu":
            return genai.LLMPipeline(self.folder, "NPU", **NPU_ON_CPU | properties)
        return genai.LLMPipeline(self.folder, "CPU", ATTENTION_BACKEND=backend.upper(), **EXACT)

    def regrets(self, pipeline, *prompts):
        """For each greedy token, how far its logit in llama.cpp lies below the best, in standard deviations."""
        settings = genai.GenerationConfig(max_new_tokens=12, ignore_eos=True)
        answers = [pipeline.generate(ov.Tensor(prompt[None].copy()), settings).tokens[0] for prompt in prompts]
        expected = self.expected(*map(np.append, prompts, answers))
        rows = np.concatenate([logits[-13:-1] for logits in expected])
        return (rows.max(axis=1) - rows[np.arange(len(rows)), np.ravel(answers)]) / rows.std()

    def count(self, op_type):
        return sum(isinstance(node.op, op_type) for node in self.part.graph.nodes())


def make_pair(
    folder, kind, file_type="F32", *, device="CPU", context_length=None, paged_attention=False, **model_options
):
    """Exact weights, in the graph that `device` gets."""
    source = write_tiny_model(folder / "model.gguf", kind, file_type, **model_options)
    profile, reporter = replace(load_profile("cpu"), device=device), Reporter()
    options = ModelOptions(context_length=context_length, paged_attention=paged_attention)
    with open_gguf(source) as model, LlamaProcess(model.paths) as llama:
        part = Translation.of(Opened(model, llama, reporter), options, (device, profile), False).language_model()
        part.store.save(part.lowered.model, folder / "openvino_model.xml", reporter)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": 0}), encoding="utf-8")
    return Pair(source, folder, part, reporter.notices)


def tokens(count, seed=0):
    return np.random.default_rng([count, seed]).integers(0, 256, count)


def errors(expected, actual):
    return ((expected - actual) ** 2).sum(axis=-1) / (expected**2).sum(axis=-1)


def assert_agrees(pair, *rows, context=256):
    for expected, actual in zip(pair.expected(*rows, context=context), pair.logits(*rows), strict=True):
        assert errors(expected, actual).max() < MAX_ERROR


def layer_types(compiled):
    return Counter(node.get_rt_info()["layerType"].astype(str) for node in compiled.get_runtime_model().get_ops())


def _llama_logits(session, row, context_length):
    import llama_cpp as ll

    settings = dict.fromkeys(("n_ctx", "n_batch"), max(context_length, len(row)))
    settings |= dict.fromkeys(("type_k", "type_v"), ll.GGML_TYPE_F32)
    with session.context(threads=1, flash_attn_type=ll.LLAMA_FLASH_ATTN_TYPE_DISABLED, **settings) as context:
        context.decode(row[None])
        return context.logits(len(row)).copy()
