"""Checks of a draft. A wrong one changes no answer and only slows it, so its own outputs are compared."""

from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import openvino as ov

from gguf2ir.draft import eagle3
from gguf2ir.draft.choice import EMBEDDINGS
from gguf2ir.errors import OutputError
from gguf2ir.reference.drafts import Weights, head_logits, last_states, layer_inputs, mtp_states
from gguf2ir.runtime.export import Export
from gguf2ir.runtime.recipe import LoadRecipe
from gguf2ir.system import worker
from gguf2ir.verification import pieces, report, runners
from gguf2ir.verification.backends import Backend
from gguf2ir.verification.driver import Problem
from gguf2ir.verification.inputs import Embedder
from gguf2ir.verification.metrics import FORBIDDEN, mean_error, relative_errors
from gguf2ir.verification.passages import SINGLE_STEPS, Passage
from gguf2ir.verification.reference import EXACT_TENSOR
from gguf2ir.verification.stored import stored_tensors
from gguf2ir.verification.subject import Subject
from gguf2ir.weights.rows import Rows

_PROMPT_TOKENS, _NEW_TOKENS = 32, 24
_NEAR_TIE = 0.05  # of the logits' spread. Several tokens at once are summed in another order than one alone.


def check_eagle3(model: Subject, head: Subject) -> Iterator[Problem]:
    """The states that GenAI will take from the model, and the head's logits for them, against llama.cpp's."""
    tokens, context = _prompt(model), model.reference.least_context
    divisor = np.float32(head.export.activation_divisors.get(eagle3.STATES, 1))
    states = yield from _compare(
        "the model's hidden states",
        model,
        worker.run(_states, model.export, tokens[:-1], head.layers) * divisor,
        lambda weights: model.source.llama.call(layer_inputs, weights, tokens[:-1], head.layers, context),
    )
    logits, [offsets] = worker.run(_head_outputs, head.export, tokens[1:], hidden_states=states / divisor)
    ids = offsets + np.arange(len(offsets))  # as GenAI reads them
    yield from _compare(
        "the draft's logits",
        head,
        logits,
        lambda weights: head.source.llama.call(head_logits, weights, tokens[1:], states)[:, ids],
    )


def check_mtp(model: Subject, head: Subject) -> Iterator[Problem]:
    """The same for an MTP head. Its logits are its last states times the model's own output matrix."""
    tokens, context, file = _prompt(model), model.reference.least_context, head.source.model
    states = yield from _compare(
        "the model's last states",
        model,
        worker.run(_last_states, model.export, tokens[:-1]),
        lambda weights: model.source.llama.call(last_states, weights, tokens[:-1], context),
    )
    # As llama.cpp looks them up, so that the rounding of the model's table does not count against the head.
    table = Rows(file, next((name for name in file.tensors if "embed_tokens" in name), EMBEDDINGS))
    embeddings = np.concatenate([table.values(token, token + 1) for token in tokens[1:].tolist()])
    found, _ = worker.run(_head_outputs, head.export, tokens[1:], inputs_embeds=embeddings, hidden_states=states)
    yield from _compare(
        "the draft's states",
        head,
        found,
        lambda weights: head.source.llama.call(mtp_states, weights, tokens[1:], states),
    )


def _compare(
    name: str, part: Subject, found: np.ndarray, evaluate: Callable[[Weights], np.ndarray]
) -> Generator[Problem, None, np.ndarray]:
    """Returns llama.cpp's values. It is given the export's weights, so that their rounding cannot hide a fault."""
    same = stored_tensors(part.source.model, part.export) or {}
    roundings = dict.fromkeys(part.source.model.tensors, EXACT_TENSOR) | ({} if same else part.export.roundings)
    expected = evaluate(({}, same))
    with np.errstate(all="ignore"):
        tolerance = part.reference.tolerance_from(relative_errors(expected, evaluate((roundings, same))))
        error = mean_error(relative_errors(expected, found), part.export.has_experts)
    if not np.isfinite(error):
        yield Problem(f"{name} are not finite")
    elif error > tolerance:
        yield Problem(
            f"{name} differ from llama.cpp's by {report.percent(error**0.5)}, "
            f"above the tolerance of {report.percent(tolerance**0.5)}"
        )
    return expected


def trial(model: Subject) -> Iterator[Problem]:
    """Generate with the draft in GenAI. Each token must be the one that the model alone would choose."""
    export, backend = model.export, Backend("pa")
    length, count = min(_PROMPT_TOKENS, export.context_length // 2), min(_NEW_TOKENS, export.context_length // 4)
    [prompt] = model.builder.of_length(length, 1, as_text=export.is_split)
    if not (recipe := backend.recipe(export, prompt.size, "draft")).drafting:
        return
    try:
        written, accepted, logits = worker.run(_drafted, recipe, replace(prompt, prompt="".join(prompt.texts)), count)
    except (worker.RunError, OutputError) as error:
        yield Problem(f"GenAI cannot run this model with a draft ({str(error).rstrip('.')})")
        return
    shortfalls = logits.max(1) - logits[np.arange(len(written)), written]
    misses = ~(shortfalls <= _NEAR_TIE * logits.std(1, where=logits > FORBIDDEN))
    if misses.mean() > 0.25 * export.has_experts:  # A near tie between two experts may fall either way.
        yield Problem(f"GenAI writes another text with the draft than without it ({backend})")
    export.manifest["draft"]["trial"] = {"tokens": len(written), "accepted_tokens": accepted}
    if not accepted:
        notice = "None of the draft's tokens was accepted in a short trial, so it may be for another model."
        model.source.reporter.notice(notice, code="draft.never-accepted")


def _prompt(model: Subject) -> np.ndarray:
    return model.builder.ordinary(4 * _PROMPT_TOKENS, _PROMPT_TOKENS)[0].rows[0]


def _states(export: Export, tokens: np.ndarray, layers: Sequence[int]) -> np.ndarray:
    """This and the functions below run in the worker."""
    model = ov.Core().read_model(export.model_path)
    nodes = {node.get_friendly_name(): node for node in model.get_ops()}
    model.add_outputs([nodes[eagle3.state_name(layer)].output(0) for layer in layers])
    outputs = _plain_outputs(export, model, tokens)
    return np.concatenate([outputs[1 + number][0] for number in range(len(layers))], 1)


def _last_states(export: Export, tokens: np.ndarray) -> np.ndarray:
    """The input of the output matrix, which is where GenAI takes them."""
    model = ov.Core().read_model(export.model_path)
    model.add_outputs(model.get_results()[0].input_value(0).get_node().input_value(0))
    return _plain_outputs(export, model, tokens)[1][0]


def _plain_outputs(export: Export, model: ov.Model, tokens: np.ndarray) -> Any:
    call = runners.call(Embedder(export, model), Passage((tokens,)), 0, len(tokens))
    [outputs] = pieces.results(model, export.tensors, [call], lambda done, total: None)
    return outputs


def _head_outputs(export: Export, tokens: np.ndarray, **rows: np.ndarray) -> tuple[np.ndarray, list[np.ndarray]]:
    """The first output, for a prompt and then single tokens, and any others, which are constant."""
    request = runners.compiled(ov.Core().read_model(export.model_path), Backend("sdpa")).create_infer_request()
    parts, start = [], 0
    for end in range(max(len(tokens) - SINGLE_STEPS, 1), len(tokens) + 1):
        inputs = {name: values[None, start:end] for name, values in rows.items()}
        first, *others = runners.step(request, tokens[start:end], start, **inputs).to_tuple()
        parts.append(first[0].copy())
        start = end
    return np.concatenate(parts), others


def _drafted(recipe: LoadRecipe, prompt: Passage, count: int) -> tuple[np.ndarray, int, np.ndarray]:
    """The tokens, how many of them the draft supplied, and the logits of the model alone before each."""
    written, accepted = runners.written(recipe, prompt, count)
    text = np.concatenate([prompt.rows[0], written[:-1]])
    return (
        written,
        accepted,
        _plain_outputs(recipe.export, ov.Core().read_model(recipe.export.model_path), text)[0][0, -len(written) :],
    )
