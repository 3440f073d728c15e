"""Checks of a draft. A wrong one changes no answer and only slows it, so its own outputs are compared."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import openvino as ov

from gguf2ir.draft.choice import EMBEDDINGS, WITHOUT_DRAFT
from gguf2ir.draft.eagle3 import state_name
from gguf2ir.errors import UnsupportedModelError, VerificationError
from gguf2ir.folder.manifest import MODEL_NAME
from gguf2ir.llama.process import LlamaProcess
from gguf2ir.reference.drafts import Weights, head_logits, last_states, layer_inputs, mtp_states
from gguf2ir.results import DraftTrial
from gguf2ir.source import GgufModel
from gguf2ir.system import worker
from gguf2ir.verification import report, runners
from gguf2ir.verification.backends import HAS_NPU_PLUGIN, Backend
from gguf2ir.verification.exported import ExportedModel, stored_tensors
from gguf2ir.verification.inputs import Embedder
from gguf2ir.verification.metrics import FORBIDDEN, mean_error, relative_errors
from gguf2ir.verification.passages import SINGLE_STEPS, Passage, PassageBuilder, read_text
from gguf2ir.verification.reference import EXACT_TENSOR, Reference
from gguf2ir.weights.rows import Rows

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
        logits, [offsets] = worker.run(
            _head_outputs, head.export, tokens[1:], hidden_states=states / np.float32(divisor)
        )
    except worker.RunError as error:
        raise _failure(report.cannot_run(error)) from error
    ids = offsets + np.arange(len(offsets))  # as GenAI reads them
    _require_agreement(
        "the draft's logits",
        head,
        logits,
        lambda weights: head.llama.call(head_logits, weights, tokens[1:], states)[:, ids],
    )


def check_mtp(model: Exported, head: Exported) -> None:
    """The same for an MTP head. Its logits are its last states times the model's own output matrix."""
    tokens = _prompt(model)
    least_context = Reference(model.source, model.llama, model.export).least_context
    try:
        states = _require_agreement(
            "the model's last states",
            model,
            worker.run(_last_states, model.export, tokens[:-1]),
            lambda weights: model.llama.call(last_states, weights, tokens[:-1], least_context),
        )
        # As llama.cpp looks them up, so that the rounding of the model's table does not count against the head.
        table = Rows(head.source, next((name for name in head.source.tensors if "embed_tokens" in name), EMBEDDINGS))
        embeddings = np.concatenate([table.values(token, token + 1) for token in tokens[1:].tolist()])
        found, _ = worker.run(_head_outputs, head.export, tokens[1:], inputs_embeds=embeddings, hidden_states=states)
    except worker.RunError as error:
        raise _failure(report.cannot_run(error)) from error
    _require_agreement(
        "the draft's states", head, found, lambda weights: head.llama.call(mtp_states, weights, tokens[1:], states)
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


def try_drafting(model: Exported, draft: ExportedModel, backend_name: str) -> DraftTrial | None:
    """Generate with the draft in GenAI. Each token must be the one that the model alone would choose."""
    if backend_name == "npu" and not HAS_NPU_PLUGIN:
        return None
    export, backend = model.export, Backend(backend_name)
    builder = PassageBuilder(export, read_text(None, 0), model.llama.facts.vocabulary_size)
    length, count = min(_PROMPT_TOKENS, export.context_length // 2), min(_NEW_TOKENS, export.context_length // 4)
    [prompt] = builder.of_length(length, 1, as_text=export.model_name != MODEL_NAME)
    try:
        written, accepted, logits = worker.run(_drafted, export, draft, backend, prompt, count)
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
    outputs = _plain_outputs(export, model, tokens)
    return np.concatenate([outputs[1 + number][0] for number in range(len(layers))], 1)


def _last_states(export: ExportedModel, tokens: np.ndarray) -> np.ndarray:
    """The input of the output matrix, which is where GenAI takes them."""
    model = ov.Core().read_model(export.model_path)
    model.add_outputs(model.get_results()[0].input_value(0).get_node().input_value(0))
    return _plain_outputs(export, model, tokens)[1][0]


def _plain_outputs(export: ExportedModel, model: ov.Model, tokens: np.ndarray) -> Any:
    embedder, request = Embedder(export, model), runners.compiled(model, Backend("sdpa")).create_infer_request()
    return runners.step_through(request, embedder, Passage((tokens,)), 0, len(tokens))


def _head_outputs(export: ExportedModel, tokens: np.ndarray, **rows: np.ndarray) -> tuple[np.ndarray, list[np.ndarray]]:
    """The first output, for a prompt and then single tokens, and any others, which are constant."""
    request = runners.compiled(ov.Core().read_model(export.model_path), Backend("sdpa")).create_infer_request()
    parts, start = [], 0
    for end in range(max(len(tokens) - SINGLE_STEPS, 1), len(tokens) + 1):
        inputs = {name: values[None, start:end] for name, values in rows.items()}
        first, *others = runners.step(request, tokens[start:end], start, **inputs).to_tuple()
        parts.append(first[0].copy())
        start = end
    return np.concatenate(parts), others


def _drafted(
    export: ExportedModel, draft: ExportedModel, backend: Backend, prompt: Passage, count: int
) -> tuple[np.ndarray, int, np.ndarray]:
    """The tokens, how many of them the draft supplied, and the logits of the model alone before each."""
    import openvino_genai as genai

    [tokens] = prompt.rows
    own, drafts = (runners.pipeline_properties(each, backend, len(tokens)) for each in (export, draft))
    drafts.pop("ATTENTION_BACKEND", None)
    own["draft_model"] = genai.draft_model(draft.folder, backend.plugin, **drafts)
    config = genai.GenerationConfig(max_new_tokens=count, ignore_eos=True, apply_chat_template=False)
    if export.model_name == MODEL_NAME:
        result = genai.LLMPipeline(export.folder, backend.plugin, **own).generate(
            ov.Tensor(tokens[None].copy()), config
        )
        written = result.tokens[0]
    else:
        config.num_assistant_tokens, collector = 2, runners.token_collector(written := [])
        pipeline = genai.VLMPipeline(export.folder, backend.plugin, scheduler_config=genai.SchedulerConfig(), **own)
        result = pipeline.generate("".join(prompt.texts), generation_config=config, streamer=collector)
        del pipeline
    del own
    text = np.concatenate([tokens, np.array(written[:-1], np.int64)])
    logits = _plain_outputs(export, ov.Core().read_model(export.model_path), text)[0][0, -len(written) :]
    return np.array(written), result.extended_perf_metrics.get_num_accepted_tokens(), logits
