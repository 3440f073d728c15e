"""Checks of a draft. A wrong one changes no answer and only slows it, so its own outputs are compared."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import openvino as ov

from gguf2ir.draft.choice import WITHOUT_DRAFT
from gguf2ir.draft.eagle3 import state_name
from gguf2ir.errors import UnsupportedModelError, VerificationError
from gguf2ir.graph.ops import HIDDEN_STATES
from gguf2ir.llama.process import LlamaProcess
from gguf2ir.reference.drafts import Weights, head_logits, layer_inputs
from gguf2ir.results import DraftTrial
from gguf2ir.source import GgufModel
from gguf2ir.system import worker
from gguf2ir.verification import report, runners
from gguf2ir.verification.backends import Backend
from gguf2ir.verification.exported import ExportedModel, stored_tensors
from gguf2ir.verification.metrics import FORBIDDEN, mean_error, relative_errors
from gguf2ir.verification.passages import SINGLE_STEPS, PassageBuilder, read_text
from gguf2ir.verification.reference import EXACT_TENSOR, Reference

_PROMPT_TOKENS, _NEW_TOKENS = 32, 24
_NEAR_TIE = 0.05  # of the logits' spread. Several tokens at once are summed in another order than one alone.


@dataclass(frozen=True)
class Exported:
    """A model or its draft: the file, llama.cpp with that file, and what was written."""

    source: GgufModel
    llama: LlamaProcess
    export: ExportedModel


def check_eagle3(model: Exported, head: Exported, layers: Sequence[int], divisor: float) -> None:
    """The states that GenAI will take from the model, and the head's logits for them, against llama.cpp's."""
    tokens = _prompt(model)
    least_context = Reference(model.source, model.llama, model.export).least_context
    try:
        found = worker.run(_states, model.export, tokens[:-1], layers) * divisor
        states = _require_agreement(
            "the model's hidden states",
            model,
            found,
            lambda weights: model.llama.call(layer_inputs, weights, tokens[:-1], layers, least_context),
        )
        logits, ids = worker.run(_head_logits, head.export, tokens[1:], states / np.float32(divisor))
    except worker.RunError as error:
        raise _failure(report.cannot_run(error)) from error
    _require_agreement(
        "the draft's logits",
        head,
        logits,
        lambda weights: head.llama.call(head_logits, weights, tokens[1:], states)[:, ids],
    )


def _require_agreement(
    subject: str, part: Exported, found: np.ndarray, evaluate: Callable[[Weights], np.ndarray]
) -> np.ndarray:
    """Returns llama.cpp's values. It is given the export's weights, so that their rounding cannot hide a fault."""
    reference, export = Reference(part.source, part.llama, part.export), part.export
    if mismatched := reference.mismatched_tensors():
        raise _failure(report.describe_tensors(mismatched))
    same = stored_tensors(part.source, export) or {}
    roundings = dict.fromkeys(part.source.tensors, EXACT_TENSOR) | ({} if same else export.roundings)
    expected = evaluate(({}, same))
    with np.errstate(all="ignore"):
        tolerance = reference.tolerance_from(relative_errors(expected, evaluate((roundings, same))))
        error = mean_error(relative_errors(expected, found), export.has_experts)
    if not np.isfinite(error):
        raise _failure(f"{subject} are not finite")
    if error > tolerance:
        raise _failure(
            f"{subject} differ from llama.cpp's by {report.percent(error**0.5)}, "
            f"above the tolerance of {report.percent(tolerance**0.5)}"
        )
    return expected


def try_drafting(model: Exported, draft: ExportedModel, backend: Backend) -> DraftTrial:
    """Generate with the draft in `LLMPipeline`. Each token must be the one that the model alone would choose."""
    prompt = _prompt(model)[: model.export.context_length // 2]
    count = min(_NEW_TOKENS, model.export.context_length // 4)
    try:
        written, accepted, logits = worker.run(_drafted, model.export, draft, backend, prompt, count)
    except worker.RunError as error:
        raise UnsupportedModelError(f"GenAI cannot run this model with a draft ({error}); {WITHOUT_DRAFT}.") from error
    shortfalls = logits.max(1) - logits[np.arange(len(written)), written]
    misses = ~(shortfalls <= _NEAR_TIE * logits.std(1, where=logits > FORBIDDEN))
    if misses.mean() > 0.25 * model.export.has_experts:  # A near tie between two experts may fall either way.
        raise _failure(f"GenAI writes another text with the draft than without it ({backend})")
    return DraftTrial(tokens=len(written), accepted_tokens=accepted)


def _prompt(model: Exported) -> np.ndarray:
    builder = PassageBuilder(model.export, read_text(None, 0), model.llama.facts.vocabulary_size)
    return builder.ordinary(4 * _PROMPT_TOKENS, _PROMPT_TOKENS)[0].rows[0]


def _failure(cause: str) -> VerificationError:
    return VerificationError(f"The export was not kept, as {cause}; {WITHOUT_DRAFT}.")


def _states(export: ExportedModel, tokens: np.ndarray, layers: Sequence[int]) -> np.ndarray:
    """This and the functions below run in the worker."""
    model = ov.Core().read_model(export.model_path)
    nodes = {node.get_friendly_name(): node for node in model.get_ops()}
    model.add_outputs([nodes[state_name(layer)].output(0) for layer in layers])
    outputs = runners.step(runners.compiled(model, Backend("sdpa")).create_infer_request(), tokens, 0)
    return np.concatenate([outputs[1 + number][0] for number in range(len(layers))], 1)


def _head_logits(export: ExportedModel, tokens: np.ndarray, states: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For a prompt and then single tokens. Also gives the id that GenAI will take each logit for."""
    request = runners.compiled(ov.Core().read_model(export.model_path), Backend("sdpa")).create_infer_request()
    parts, start = [], 0
    for end in range(max(len(tokens) - SINGLE_STEPS, 1), len(tokens) + 1):
        outputs = runners.step(request, tokens[start:end], start, **{HIDDEN_STATES: states[None, start:end]})
        parts.append(outputs["logits"][0].copy())
        start = end
    return np.concatenate(parts), outputs["d2t"] + np.arange(len(outputs["d2t"]))


def _drafted(
    export: ExportedModel, draft: ExportedModel, backend: Backend, prompt: np.ndarray, count: int
) -> tuple[np.ndarray, int, np.ndarray]:
    """The tokens, how many of them the draft supplied, and the logits of the model alone before each."""
    import openvino_genai as genai

    own, drafts = (runners.pipeline_properties(each, backend, len(prompt)) for each in (export, draft))
    drafts.pop("ATTENTION_BACKEND", None)
    drafter = genai.draft_model(draft.folder, backend.plugin, **drafts)
    pipeline = genai.LLMPipeline(export.folder, backend.plugin, draft_model=drafter, **own)
    result = pipeline.generate(
        ov.Tensor(prompt[None].copy()), genai.GenerationConfig(max_new_tokens=count, ignore_eos=True)
    )
    written, accepted = np.array(result.tokens[0], np.int64), result.extended_perf_metrics.get_num_accepted_tokens()
    del pipeline, drafter
    request = runners.compiled(ov.Core().read_model(export.model_path), Backend("sdpa")).create_infer_request()
    logits = runners.step(request, np.concatenate([prompt, written[:-1]]), 0)[0][0, -len(written) :]
    return written, accepted, logits
