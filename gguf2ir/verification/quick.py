"""The short checks that end an export. They add what they find to its manifest."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from typing import cast

import numpy as np

from gguf2ir.draft.choice import WITHOUT_DRAFT
from gguf2ir.errors import VerificationError
from gguf2ir.results import MeasuredLoss
from gguf2ir.system import worker
from gguf2ir.system.gauge import new_gauge
from gguf2ir.verification import drafts, npu, report, runners
from gguf2ir.verification.driver import Check, Problem, problems_found
from gguf2ir.verification.metrics import Comparison, figures, mean_error, step_error
from gguf2ir.verification.passages import Passage
from gguf2ir.verification.reference import LEAST_TOLERANCE, Reference
from gguf2ir.verification.subject import Subject

WITHOUT_CHECKS = "pass --no-verify to export it unchecked"
_LENGTH, _PASSAGES = 64, 4
# By the fewest bits that a tensor is rounded to: an error below this needs no control run to explain it.
_USUAL_ERRORS = {4: 0.2, 8: 0.003}


class _Outputs(dict[Passage, np.ndarray]):
    """The export's, so that it runs once on a passage for both references."""

    def __init__(self, subject: Subject) -> None:
        self._export, self._reporter = subject.export, subject.source.reporter

    def add(self, passages: Sequence[Passage], reference: Reference) -> None:
        if not (new := [passage for passage in passages if passage not in self]):
            return
        for passage in new if reference.cache_bytes else ():  # Not beside the worker, as its cache is large.
            reference.expected(passage)
        with new_gauge() as gauge, worker.started(runners.outputs_in_pieces, self._export, new, gauge) as found:
            for passage in new:
                reference.expected(passage)
            self.update(zip(new, found(partial(gauge.report, self._reporter, "Running the export")), strict=True))


def export_checks(subject: Subject) -> list[Check]:
    checks = _model_checks(subject)
    if not (draft := subject.draft):
        return checks
    kind = subject.export.manifest["draft"]["kind"]
    memory = max(subject.memory_in_pieces, draft.memory)
    if kind == "model":
        own = _model_checks(draft, is_draft=True)
    else:
        compare = drafts.check_mtp if kind == "mtp" else drafts.check_eagle3
        own = [*draft.first_checks(), Check("Comparing with llama.cpp", partial(compare, subject, draft), memory)]
    own.append(Check("Generating", partial(drafts.trial, subject), subject.export.weight_bytes + draft.memory))
    return checks + [replace(each, stage=f"{each.stage} (draft)", run=partial(_of_draft, each)) for each in own]


def require_passing(subject: Subject) -> None:
    if problem := next(problems_found(export_checks(subject), subject.source.reporter, WITHOUT_CHECKS), None):
        advice = problem.advice or "to look into it, export with --no-verify and run `gguf2ir verify --layers`"
        raise VerificationError(f"The export was not kept, as {problem.cause}", advice)


def _model_checks(subject: Subject, is_draft: bool = False) -> list[Check]:
    outputs = Check("Comparing with llama.cpp", partial(_outputs, subject, is_draft), subject.memory_in_pieces)
    return [*subject.first_checks(), outputs, *npu.checks(subject)]


def _of_draft(check: Check) -> Iterator[Problem]:
    return (problem._replace(advice=WITHOUT_DRAFT) for problem in check.run())


def _outputs(subject: Subject, is_draft: bool) -> Iterator[Problem]:
    export, reference, outputs = subject.export, subject.reference, _Outputs(subject)
    texts = subject.builder.ordinary(_LENGTH * _PASSAGES, _LENGTH)[:_PASSAGES]
    kinds = list(filter(None, (texts, subject.image_passages(_PASSAGES))))
    bits = min((rounding.bits for rounding in export.roundings.values()), default=32)
    outputs.add([kind[0] for kind in kinds], reference)
    for against, kind in product(filter(None, (reference, reference.same_weights)), kinds):
        usual_error = _USUAL_ERRORS.get(bits, LEAST_TOLERANCE) if against is reference else LEAST_TOLERANCE
        if cause := _judge(kind, against, outputs, usual_error):
            yield Problem(cause)
            return
    if is_draft:  # What it loses costs only speed.
        return
    loss = figures(export.task, [reference.compare(each, outputs[each]) for each in texts if each in outputs])
    yield from subject.ruin(loss)
    for overflow in reference.overflows(export.device):
        if overflow["is_fatal"]:
            yield Problem(report.as_clause(overflow["message"]), "export it for the CPU")
        subject.source.reporter.notice(overflow["message"], code="near-overflow")
    # Rounded, so that the manifest does not depend on the order of additions.
    rounded = {name: round(value, 4) for name, value in cast(Mapping[str, float], loss).items()}
    export.manifest["verification"] = cast(MeasuredLoss, {"summary": report.describe_loss(loss), **rounded})


def _judge(passages: Sequence[Passage], reference: Reference, outputs: _Outputs, usual_error: float) -> str | None:
    """Does no more than the verdict needs: for most exports, one passage and no control run."""
    export, [first] = reference.export, _compare(passages[:1], reference, outputs)
    if not first.is_finite:
        return report.NOT_FINITE
    if max(mean_error(first.errors, export.has_experts), export.generates * step_error(first.errors)) <= usual_error:
        return None
    verdict = reference.judge([first])
    if not (verdict.problem and (export.has_experts or verdict.is_of_steps)):
        return verdict.problem
    comparisons = [first, *_compare(passages[1:], reference, outputs)]  # One passage may be unlucky.
    return reference.judge(comparisons).problem if all(each.is_finite for each in comparisons) else report.NOT_FINITE


def _compare(passages: Sequence[Passage], reference: Reference, outputs: _Outputs) -> list[Comparison]:
    outputs.add(passages, reference)
    return [reference.compare(passage, outputs[passage]) for passage in passages]
