"""The short checks that end an export: against llama.cpp, and for the NPU, in its pipeline against the plain IR."""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import cast

import numpy as np
import openvino as ov
import psutil

from gguf2ir.errors import UnsupportedModelError, VerificationError
from gguf2ir.llama.process import LlamaProcess
from gguf2ir.npu.properties import COMPRESSED_WEIGHTS, ON_THE_CPU, Properties, pipeline
from gguf2ir.progress import Reporter
from gguf2ir.reference.images import Image, lay_out
from gguf2ir.results import MeasuredLoss
from gguf2ir.source import GgufModel
from gguf2ir.system import worker
from gguf2ir.system.resources import format_bytes
from gguf2ir.verification import report, runners
from gguf2ir.verification.backends import HAS_NPU_PLUGIN, Backend
from gguf2ir.verification.embeddings import compare_embeddings, memory_needed
from gguf2ir.verification.exported import ExportedModel
from gguf2ir.verification.inputs import Embedder, image_row_width
from gguf2ir.verification.metrics import Comparison, compare, counted_errors, figures, mean_error, step_error
from gguf2ir.verification.passages import Passage, PassageBuilder, read_text
from gguf2ir.verification.reference import LEAST_TOLERANCE, Reference
from gguf2ir.vision.projector import Projector

_LENGTH, _PASSAGES = 64, 4
_SPARE_BYTES = 2**29
# By the fewest bits that a tensor is rounded to: an error below this needs no control run to explain it.
_USUAL_ERRORS = {4: 0.2, 8: 0.003}
_LATER = "run `gguf2ir verify` with more memory free"

_NPU_PROMPT, _NPU_STEPS = 41, 3
_NPU_TOLERANCE = 1e-3  # squared; the pipeline's f16 cache and the f16 values between its parts cause about 1e-6
# A long prompt is read in chunks by a graph of its own. Each prefill also tries one way of passing weights.
_PREFILLS: tuple[Properties, ...] = (
    {"NPUW_LLM_PREFILL_CHUNK_SIZE": 32, "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0} | COMPRESSED_WEIGHTS,
    {},
)
_PLAIN_ATTENTION: Properties = {"NPUW_LLM_PREFILL_ATTENTION_HINT": "STATIC"}
# From the least cost to the most: the last compiles the whole model as one part.
_WORKAROUNDS: tuple[Properties, ...] = ({}, _PLAIN_ATTENTION, _PLAIN_ATTENTION | {"NPUW_ONLINE_PIPELINE": "NONE"})


def quick_check(
    model: GgufModel, llama: LlamaProcess, export: ExportedModel, reporter: Reporter, projector: Projector | None = None
) -> MeasuredLoss | None:
    """None if memory is short. A mismatch raises `VerificationError`."""
    reference = Reference(model, llama, export)
    needed = export.weight_bytes + reference.cache_bytes + _SPARE_BYTES
    needed += memory_needed(projector) if projector else 0
    if needed > (free := psutil.virtual_memory().available):
        reporter.notice(
            f"The export was not checked, which takes {format_bytes(needed)} of memory, "
            f"and {format_bytes(free)} is free; {_LATER}."
        )
        return None
    reporter.progress("Comparing with llama.cpp")
    if mismatched := reference.mismatched_tensors():
        raise _failure(report.describe_tensors(mismatched))
    builder = PassageBuilder(export, read_text(None, 0), llama.facts.vocabulary_size)
    passages, outputs = builder.ordinary(_LENGTH * _PASSAGES, _LENGTH)[:_PASSAGES], dict[Passage, np.ndarray]()
    bits = min((rounding.bits for rounding in export.roundings.values()), default=32)
    try:
        kinds = [passages]
        if projector:
            reporter.progress("Comparing an image with llama.cpp")
            encoder = compare_embeddings(export.folder, projector, llama, export.encoder_tensors)
            if encoder.problem:
                raise _failure(encoder.problem)
            image = llama.call(lay_out, projector.file.paths[0], encoder.pixels, encoder.expected)
            kinds.append(builder.around_image(image, projector.contract, _PASSAGES))
        _run([kind[0] for kind in kinds], reference, outputs)
        compared = [_check(kind, reference, outputs, _USUAL_ERRORS.get(bits, LEAST_TOLERANCE)) for kind in kinds]
        loss = figures(export.task, compared[0])
        if reference.same_weights:
            for kind in kinds:
                _check(kind, reference.same_weights, outputs, LEAST_TOLERANCE)
        elif export.roundings:
            reporter.notice(report.NO_SAME_WEIGHTS)
    except MemoryError:
        reporter.notice(f"The export was not checked, as memory ran out; {_LATER}.")
        return None
    except worker.RunError as error:
        raise _failure(report.cannot_run(error)) from error
    if report.is_ruined(loss):
        reporter.notice(report.RUINED)
    reporter.notice(*(overflow["message"] for overflow in reference.overflows(export.device)))
    # Rounded, so that the manifest does not depend on the order of additions.
    rounded = {name: round(value, 4) for name, value in cast(Mapping[str, float], loss).items()}
    return cast(MeasuredLoss, {"summary": report.describe_loss(loss), **rounded})


def _check(
    passages: Sequence[Passage], reference: Reference, outputs: dict[Passage, np.ndarray], usual_error: float
) -> list[Comparison]:
    """Does no more than the verdict needs: for most exports, one passage and no control run."""
    export, comparisons = reference.export, _compare(passages[:1], reference, outputs)
    errors = comparisons[0].errors
    if max(mean_error(errors, export.has_experts), export.generates * step_error(errors)) <= usual_error:
        return comparisons
    verdict = reference.judge(comparisons)
    if verdict.problem and (export.has_experts or verdict.is_of_steps):  # One passage may be unlucky.
        comparisons += _compare(passages[1:], reference, outputs)
    if problem := reference.judge(comparisons).problem:
        raise _failure(problem)
    return comparisons


def _run(passages: Sequence[Passage], reference: Reference, outputs: dict[Passage, np.ndarray]) -> None:
    """`outputs` keeps the export's, so that it runs once on a passage for both references."""
    if new := [passage for passage in passages if passage not in outputs]:
        with worker.started(runners.outputs, reference.export, Backend.plain(reference.export), new) as found:
            for passage in new:  # while the worker compiles
                reference.expected(passage)
            outputs.update(zip(new, found(), strict=True))


def _compare(passages: Sequence[Passage], reference: Reference, outputs: dict[Passage, np.ndarray]) -> list[Comparison]:
    _run(passages, reference, outputs)
    comparisons = [reference.compare(passage, outputs[passage]) for passage in passages]
    if not all(comparison.is_finite for comparison in comparisons):
        raise _failure(report.NOT_FINITE)
    return comparisons


def _failure(cause: str) -> VerificationError:
    return VerificationError(
        f"The export was not kept, as {cause}; to look into it, export with --no-verify "
        "and run `gguf2ir verify --layers`."
    )


def npu_check(export: ExportedModel, reporter: Reporter) -> Properties:
    """The properties with which the NPU pipeline, run on the CPU, gives the plain IR's logits. Raises if none do.

    The pipeline rewrites the graph and cuts it into parts, by rules that only a run can foresee.
    """
    # The pipeline copies the weights, and on the CPU it expands one matrix at a time.
    memory = 2 * export.weight_bytes + 6 * max(math.prod(each["shape"]) for each in export.tensors) + _SPARE_BYTES
    if not HAS_NPU_PLUGIN:
        reporter.notice("The export was not tried in the NPU pipeline, which OpenVINO lacks on this system.")
        return export.npu_properties
    try:
        if memory > psutil.virtual_memory().available:
            raise MemoryError
        reporter.progress("Trying the NPU pipeline")
        return _first_workaround(export)
    except MemoryError:
        reporter.notice(f"The export was not tried in the NPU pipeline, which takes {format_bytes(memory)} of memory.")
        return export.npu_properties


def _first_workaround(export: ExportedModel) -> Properties:
    passage, expected, faults = _npu_passage(export), None, []
    for workaround in _WORKAROUNDS:
        needed = export.npu_properties | workaround
        settings = [pipeline(_LENGTH, _LENGTH) | ON_THE_CPU | each | needed for each in _PREFILLS]
        try:
            if expected is None:
                [expected] = worker.run(_last_logits, export, passage, "CPU", [Backend("sdpa").properties])
            found = worker.run(_last_logits, export, passage, "NPU", settings)
        except worker.RunError as failure:
            faults.append(f"cannot run it ({failure})")
            continue
        errors = [np.nan_to_num(compare(export.task, passage, expected, x).errors, nan=1) for x in found]
        if (error := max(counted_errors(each, export.has_experts).max() for each in errors)) <= _NPU_TOLERANCE:
            return needed
        faults.append(f"changes its logits by {math.sqrt(error):.0%}")
    raise UnsupportedModelError(
        f"This model cannot be exported for the NPU, as OpenVINO's NPU pipeline {faults[0]}; "
        "export it with --device GPU or --device CPU."
    )


def _npu_passage(export: ExportedModel) -> Passage:
    """Random tokens, and for VLMPipeline a random image that lies across the end of the first chunk."""
    noise, image = np.random.default_rng(0), None
    tokens = noise.integers(0, 256, _NPU_PROMPT + _NPU_STEPS)
    if export.takes_images:
        rows, columns = np.indices((3, 4)).reshape(2, -1)
        embeddings = noise.normal(size=(len(rows), worker.run(image_row_width, export))).astype(np.float32)
        image = Image(embeddings, np.array([0 * rows, rows, columns, 0 * rows]), span=4, two_way=False, start=26)
    return Passage((tokens,), image=image)


def _last_logits(export: ExportedModel, passage: Passage, device: str, settings: list[Properties]) -> list[np.ndarray]:
    """After the prompt and after each further token, once for each setting. This runs in the worker."""
    core, results, spans = ov.Core(), [], list(pairwise([0, *range(_NPU_PROMPT, passage.size + 1)]))
    for properties in settings:
        embedder = Embedder(export, model := core.read_model(export.model_path))
        request = core.compile_model(model, device, properties).create_infer_request()
        results.append(np.array([runners.step_through(request, embedder, passage, *span)[0][0, -1] for span in spans]))
        del request
    return results
