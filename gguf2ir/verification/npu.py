"""The closing check of an export for the NPU: the NPU pipeline runs it on the CPU, and must agree with the plain IR.

The pipeline rewrites the graph and cuts it into parts by rules that no table foresees, so only a run can tell.
"""

import math
from pathlib import Path

import numpy as np
import openvino as ov
import psutil

from gguf2ir.errors import UnsupportedModelError
from gguf2ir.npu.properties import COMPRESSED_WEIGHTS, ON_THE_CPU, Properties, pipeline
from gguf2ir.progress import Reporter
from gguf2ir.system import worker
from gguf2ir.system.resources import format_bytes
from gguf2ir.verification import runners
from gguf2ir.verification.export import Export
from gguf2ir.verification.setups import HAS_NPU_PLUGIN, Setup

_LIMIT, _PROMPT, _STEPS = 64, 41, 2
# A long prompt is read in chunks by a graph of its own. Each way of reading also tries one way of passing weights.
_READINGS: tuple[Properties, ...] = (
    {"NPUW_LLM_PREFILL_CHUNK_SIZE": 32, "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0} | COMPRESSED_WEIGHTS,
    {},
)
_PLAIN_ATTENTION: Properties = {"NPUW_LLM_PREFILL_ATTENTION_HINT": "STATIC"}
# From the least cost to the most: the last compiles the whole model as one part.
_REMEDIES: tuple[Properties, ...] = ({}, _PLAIN_ATTENTION, _PLAIN_ATTENTION | {"NPUW_ONLINE_PIPELINE": "NONE"})
_MAX_ERROR = 1e-3  # squared, over the squared logits; the pipeline's 16-bit cache and links cause about 1e-6
_BANNED = -1e4  # the logit of a token that a model may never pick lies below this
_SPARE_BYTES = 2**29


def working_properties(export: Export, needed: Properties, reporter: Reporter) -> Properties:
    """`needed`, and whatever else the pipeline needs to be right. Raises if nothing helps."""
    # The pipeline copies the weights, and on the CPU it expands one matrix at a time.
    memory = 2 * export.weight_bytes + 6 * max(math.prod(each["shape"]) for each in export.tensors) + _SPARE_BYTES
    if not HAS_NPU_PLUGIN:
        reporter.notice("The export was not tried in the NPU pipeline, which OpenVINO lacks on this system.")
        return needed
    try:
        if memory > psutil.virtual_memory().available:
            raise MemoryError
        reporter.progress("Trying the NPU pipeline")
        return _first_that_works(export, needed)
    except MemoryError:
        reporter.notice(f"The export was not tried in the NPU pipeline, which takes {format_bytes(memory)} of memory.")
        return needed


def _first_that_works(export: Export, needed: Properties) -> Properties:
    expected, faults = None, []
    for remedy in _REMEDIES:
        try:
            if expected is None:
                expected = worker.run(_logits, export.model_path, "CPU", [Setup("sdpa").properties])[0]
            readings = [pipeline(_LIMIT, _LIMIT) | ON_THE_CPU | each | needed | remedy for each in _READINGS]
            error = max(
                _error(export, expected, got) for got in worker.run(_logits, export.model_path, "NPU", readings)
            )
        except worker.RunError as failure:
            faults.append(f"cannot run it ({failure})")
            continue
        if error <= _MAX_ERROR:
            return needed | remedy
        faults.append(f"changes its logits by {math.sqrt(error):.0%}")
    raise UnsupportedModelError(
        f"This model cannot be exported for the NPU, as OpenVINO's NPU pipeline {faults[0]}; "
        "export it with --device GPU or --device CPU."
    )


def _logits(model_path: Path, device: str, settings: list[Properties]) -> list[np.ndarray]:
    """After a prompt and after each of a few more tokens, once for each setting. This runs in the worker."""
    core, tokens = ov.Core(), np.random.default_rng(0).integers(0, 256, _PROMPT + _STEPS)
    ends, results = range(_PROMPT, len(tokens) + 1), []
    for properties in settings:
        request = core.compile_model(core.read_model(model_path), device, properties).create_infer_request()
        spans = zip([0, *ends], ends, strict=False)
        results.append(np.array([runners.step(request, tokens[a:b], a)[0][0, -1] for a, b in spans]))
        del request
    return results


def _error(export: Export, expected: np.ndarray, got: np.ndarray) -> float:
    allowed = (expected > _BANNED).all(0)
    errors = np.nan_to_num(((expected - got)[:, allowed] ** 2).sum(1) / (expected[:, allowed] ** 2).sum(1), nan=np.inf)
    # A near tie between two experts may fall the other way for one token.
    has_experts = any("expert" in each["roles"] for each in export.tensors)
    return float(np.median(errors) if has_experts else errors.max())
