"""The short check at the end of every export."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import psutil

from gguf2ir.calibrate.peaks import scaled_peaks
from gguf2ir.errors import VerificationError
from gguf2ir.llama.process import LlamaProcess
from gguf2ir.progress import Reporter
from gguf2ir.source import GgufModel
from gguf2ir.system import worker
from gguf2ir.system.resources import format_bytes
from gguf2ir.verification import rules, runners, wording
from gguf2ir.verification.export import Export
from gguf2ir.verification.limits import LEAST_LIMIT, error_of_steps, judge, typical_error
from gguf2ir.verification.measures import Comparison, figures
from gguf2ir.verification.oracle import Oracle
from gguf2ir.verification.passages import Passage, Passages, read_text
from gguf2ir.verification.setups import Setup

_LENGTH, _PASSAGES = 64, 4
_SPARE_BYTES = 2**29
# By the fewest bits that a tensor is rounded to: an error below this needs no control run to explain it.
_USUAL_ERRORS = {4: 0.2, 8: 0.003}
_LATER = "run `gguf2ir verify` with more memory free"


def quick_check(model: GgufModel, llama: LlamaProcess, export: Export, reporter: Reporter) -> dict[str, Any] | None:
    """The measured loss, or None if memory is short. A mismatch raises `VerificationError`."""
    oracle = Oracle(model, llama, export)
    needed = export.weight_bytes + oracle.cache_bytes + _SPARE_BYTES
    if needed > (free := psutil.virtual_memory().available):
        reporter.notice(
            f"The export was not checked, which takes {format_bytes(needed)} of memory, "
            f"and {format_bytes(free)} is free; {_LATER}."
        )
        return None
    reporter.progress("Comparing with llama.cpp")
    try:
        comparisons = _measure(oracle)
    except MemoryError:
        reporter.notice(f"The export was not checked, as memory ran out; {_LATER}.")
        return None
    except worker.RunError as error:
        raise _failure(wording.cannot_run(error)) from error
    if oracle.lacks_twin:
        reporter.notice(wording.NO_TWIN)
    loss = figures(export.task, comparisons)
    if wording.is_ruined(loss):
        reporter.notice(wording.RUINED)
    for overflow in rules.overflows(scaled_peaks(oracle.peaks, export.activation_divisors), export.device):
        reporter.notice(overflow.message)
    # Rounded, so that the manifest does not depend on the order of additions.
    return {"summary": wording.describe_loss(loss)} | {name: round(value, 4) for name, value in loss.items()}


def _measure(oracle: Oracle) -> list[Comparison]:
    """Does no more than the verdict needs: for most exports, one passage and no control."""
    export = oracle.export
    if strange := oracle.strange_tensors():
        raise _failure(wording.describe_strange(strange))
    passages = Passages(export, read_text(None, 0), oracle.vocabulary_size)
    candidates = passages.ordinary(_LENGTH * _PASSAGES, _LENGTH)[:_PASSAGES]
    outputs: dict[Passage, np.ndarray] = {}
    bits = min((rounding.bits for rounding in export.roundings.values()), default=32)
    with_source = _agreement(candidates, oracle, outputs, _USUAL_ERRORS.get(bits, LEAST_LIMIT))
    if oracle.twin:
        _agreement(candidates, oracle.twin, outputs, LEAST_LIMIT)
    return with_source


def _agreement(
    passages: Sequence[Passage], oracle: Oracle, outputs: dict[Passage, np.ndarray], usual_error: float
) -> list[Comparison]:
    comparisons = _compare(passages[:1], oracle, outputs)
    errors = comparisons[0].errors
    error = typical_error(errors, oracle.has_experts)
    if max(error, oracle.export.generates * error_of_steps(errors)) <= usual_error:
        return comparisons
    verdict = judge(comparisons, oracle)
    if verdict.excess > 1 and (oracle.has_experts or verdict.is_of_steps):  # One passage may be unlucky.
        comparisons += _compare(passages[1:], oracle, outputs)
    if (verdict := judge(comparisons, oracle)).excess > 1:
        raise _failure(wording.describe_mismatch(verdict, with_same_weights=oracle.is_twin))
    return comparisons


def _compare(passages: Sequence[Passage], oracle: Oracle, outputs: dict[Passage, np.ndarray]) -> list[Comparison]:
    """`outputs` keeps the export's, so that it runs once on a passage, however many oracles judge it."""
    if new := [passage for passage in passages if passage not in outputs]:
        with worker.started(runners.outputs, oracle.export, Setup.plain(oracle.export), new) as found:
            for passage in new:  # while the worker compiles
                oracle.truth(passage)
            outputs.update(zip(new, found(), strict=True))
    comparisons = [oracle.compare(passage, outputs[passage]) for passage in passages]
    if not all(comparison.is_finite for comparison in comparisons):
        raise _failure(wording.NOT_FINITE)
    return comparisons


def _failure(cause: str) -> VerificationError:
    return VerificationError(
        f"The export was not kept, as {cause}; to look into it, export with --no-verify "
        "and run `gguf2ir verify --layers`."
    )
