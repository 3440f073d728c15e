"""The short comparison with llama.cpp that ends an export."""

from collections.abc import Mapping, Sequence
from typing import cast

import numpy as np
import psutil

from gguf2ir.errors import VerificationError
from gguf2ir.llama.process import LlamaProcess
from gguf2ir.progress import Reporter
from gguf2ir.reference.images import lay_out
from gguf2ir.results import MeasuredLoss
from gguf2ir.source import GgufModel
from gguf2ir.system import worker
from gguf2ir.system.resources import SPARE_BYTES, format_bytes
from gguf2ir.verification import report, runners
from gguf2ir.verification.backends import Backend
from gguf2ir.verification.embeddings import compare_embeddings, memory_needed
from gguf2ir.verification.exported import ExportedModel
from gguf2ir.verification.metrics import Comparison, figures, mean_error, step_error
from gguf2ir.verification.passages import Passage, PassageBuilder, read_text
from gguf2ir.verification.reference import LEAST_TOLERANCE, Reference
from gguf2ir.vision.projector import Projector

_LENGTH, _PASSAGES = 64, 4
# By the fewest bits that a tensor is rounded to: an error below this needs no control run to explain it.
_USUAL_ERRORS = {4: 0.2, 8: 0.003}
_LATER = "run `gguf2ir verify` with more memory free"


def quick_check(
    model: GgufModel, llama: LlamaProcess, export: ExportedModel, reporter: Reporter, projector: Projector | None = None
) -> MeasuredLoss | None:
    """None if memory is short. A mismatch raises `VerificationError`."""
    reference = Reference(model, llama, export)
    needed = export.weight_bytes + reference.cache_bytes + SPARE_BYTES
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
