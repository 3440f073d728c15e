"""The check that ends an export for the NPU: its pipeline, run on the CPU, against the plain IR."""

import math
from functools import partial
from itertools import pairwise

import numpy as np
import openvino as ov

from gguf2ir.errors import UnsupportedModelError
from gguf2ir.npu import prompts
from gguf2ir.npu.properties import COMPRESSED_WEIGHTS, ON_THE_CPU, Properties, pipeline
from gguf2ir.reference.images import Image
from gguf2ir.runtime.export import Export
from gguf2ir.system import worker
from gguf2ir.verification import abridged, runners, unchosen
from gguf2ir.verification.backends import HAS_NPU_PLUGIN, Backend, npu_pipeline_memory
from gguf2ir.verification.driver import Check, Problem
from gguf2ir.verification.inputs import Embedder, image_row_width
from gguf2ir.verification.metrics import compare, counted_errors
from gguf2ir.verification.passages import Passage
from gguf2ir.verification.readers import set_unusual_ops_apart
from gguf2ir.verification.subject import Subject

_LENGTH, _CHUNK, _PROMPT, STEPS = 64, 32, 41, 3
TOLERANCE = 1e-3  # squared; the pipeline's f16 cache and the f16 values between its parts cause about 1e-6
_OTHER_EXPERTS = 0.1  # squared; the most that is put down to other choices of experts
EXACT_PRODUCTS: Properties = {"DYNAMIC_QUANTIZATION_GROUP_SIZE": 0} | COMPRESSED_WEIGHTS
_UNROUNDED: Properties = {"NPUW_F16IC": "NO", "KV_CACHE_PRECISION": "f32"} | EXACT_PRODUCTS
_ALL_EXPERTS_RUN = "The NPU pipeline runs all of this model's experts for every token, which is right but slow."
_PLAIN_ATTENTION: Properties = {"NPUW_LLM_PREFILL_ATTENTION_HINT": "STATIC"}
# From the least cost to the most: the last compiles the whole model as one part.
_WORKAROUNDS: tuple[Properties, ...] = ({}, _PLAIN_ATTENTION, _PLAIN_ATTENTION | {"NPUW_ONLINE_PIPELINE": "NONE"})


def checks(subject: Subject) -> list[Check]:
    """The pipeline rewrites the graph and cuts it into parts, by rules that only a run can foresee."""
    export = subject.export
    if "npu" not in export.backends:
        return []
    memory = npu_pipeline_memory(abridged.tensors_kept(export.tensors))
    return [Check("Trying the NPU pipeline", partial(_find_properties, subject), memory * HAS_NPU_PLUGIN)]


def _find_properties(subject: Subject) -> list[Problem]:
    """Records the first with which the pipeline, run on the CPU, gives the plain IR's logits. Raises if none do."""
    if not HAS_NPU_PLUGIN:
        notice = "The export was not tried in the NPU pipeline, which OpenVINO lacks on this system."
        subject.source.reporter.notice(notice, code="npu-unchecked")
        return []
    export, faults = subject.export, []
    passage = _passage(export)
    [expected] = worker.run(last_logits, export, passage, "CPU", [Backend("sdpa").properties])
    for workaround in _WORKAROUNDS:
        needed = export.npu_properties | workaround
        settings = [pipeline(_LENGTH, _LENGTH) | ON_THE_CPU | each | needed for each in _prefills(export)]
        try:
            error = worst_error(export, passage, expected, settings)
            if (export.has_experts or abridged.is_narrowed(export)) and TOLERANCE < error <= _OTHER_EXPERTS:
                # In a deep model, f16 tips some near tie between experts for most tokens. A fault stays without it.
                error = worst_error(export, passage, expected, [each | _UNROUNDED for each in settings])
        except worker.RunError as failure:
            if set_unusual_ops_apart(export.model_path):
                return _find_properties(subject)
            if export.has_experts and unchosen.hide_known_routers(export.model_path):
                # Beside routed experts the pipeline cuts a model more finely, and may fail on one of the cuts.
                subject.source.reporter.notice(_ALL_EXPERTS_RUN, code="slow-graph")
                return _find_properties(subject)
            faults.append(f"cannot run it ({failure})")
            continue
        if error <= TOLERANCE:
            export.manifest["backends"]["npu"]["properties"] = needed
            if export.has_experts and worker.run(_runs_unchosen_experts, export, passage, settings[0]):
                subject.source.reporter.notice(_ALL_EXPERTS_RUN, code="slow-graph")
            return []
        faults.append(f"changes its logits by {math.sqrt(error):.0%}")
        break  # A folder cannot carry properties, so they may only mend a load that raises.
    raise UnsupportedModelError(
        f"This model cannot be exported for the NPU, as OpenVINO's NPU pipeline {faults[0]}",
        "export it with --device GPU or --device CPU",
    )


def _prefills(export: Export) -> tuple[Properties, Properties]:
    """A long prompt is read in chunks by a graph of its own. Each prefill also tries one way of passing weights."""
    chunked = {"NPUW_LLM_PREFILL_CHUNK_SIZE": _CHUNK} | EXACT_PRODUCTS
    if prompts.can_reuse(export.manifest) and export.longest_npu_prompt >= (limit := 2 * _LENGTH):
        chunked |= pipeline(limit, _LENGTH) | prompts.prefix_cache(limit, _CHUNK)
    return chunked, {}


def worst_error(export: Export, passage: Passage, expected: np.ndarray, settings: list[Properties]) -> float:
    """Of the worst token that counts, with any of the settings."""
    found = worker.run(last_logits, export, passage, "NPU", settings)
    errors = [np.nan_to_num(compare(export.task, passage, expected, each).errors, nan=1) for each in found]
    return float(max(counted_errors(each, export.has_experts).max() for each in errors))


def _passage(export: Export) -> Passage:
    """Random tokens, and for VLMPipeline a random image that lies across the end of the first chunk."""
    noise, image = np.random.default_rng(0), None
    tokens = noise.integers(0, 256, _PROMPT + STEPS)
    if export.takes_images:
        rows, columns = np.indices((3, 4)).reshape(2, -1)
        embeddings = noise.normal(size=(len(rows), worker.run(image_row_width, export))).astype(np.float32)
        image = Image(embeddings, np.array([0 * rows, rows, columns, 0 * rows]), span=4, two_way=False, start=26)
    return Passage((tokens,), image=image)


def last_logits(export: Export, passage: Passage, device: str, settings: list[Properties]) -> list[np.ndarray]:
    """Once for each setting. This runs in the worker."""
    return [_run(export, abridged.read_model(export), passage, device, properties) for properties in settings]


def _runs_unchosen_experts(export: Export, passage: Passage, properties: Properties) -> bool:
    """Although it is spelled not to. This runs in the worker."""
    if not unchosen.has_known_routers(model := abridged.read_model(export)):
        return False
    unchosen.spoil_first_experts(model)
    try:
        return not np.isfinite(_run(export, model, passage, "NPU", properties)).all()
    except RuntimeError:  # After a block that gave NaN, the next finds no expert chosen.
        return True


def _run(export: Export, model: ov.Model, passage: Passage, device: str, properties: Properties) -> np.ndarray:
    """The logits after the prompt and after each further token. The prompt is read twice, for the prefix cache."""
    prompt = passage.size - STEPS
    embedder, spans = Embedder(export, model), pairwise([0, *range(prompt, passage.size + 1)])
    request = ov.Core().compile_model(model, device, properties).create_infer_request()
    runners.step_through(request, embedder, passage, 0, prompt)
    return np.array([runners.step_through(request, embedder, passage, *span)[0][0, -1] for span in spans])
