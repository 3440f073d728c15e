"""Finds the layer where the export and llama.cpp diverge, from the input of each matrix on both sides."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import openvino as ov

from gguf2ir.results import LayerError
from gguf2ir.runtime.export import Export
from gguf2ir.system import worker
from gguf2ir.verification import runners
from gguf2ir.verification.backends import Backend
from gguf2ir.verification.inputs import Embedder
from gguf2ir.verification.metrics import mean_error, relative_errors
from gguf2ir.verification.passages import Passage
from gguf2ir.verification.reference import Inputs, Reference

_WATCHED_TOKENS = 32
_HEAD = "lm_head"


@dataclass(frozen=True)
class _Tap:
    node: str
    tensor: str
    use: int  # Some models pass through a layer several times.


def compare_layers(reference: Reference, passage: Passage) -> list[LayerError]:
    """In the order of computation. Outputs are not compared, as the export may have reordered a matrix's rows."""
    passage = Passage(passage.rows[-1:], passage.scored, image=passage.image)
    with worker.started(_tapped_inputs, reference.export, passage) as tapped:
        expected = reference.inputs(passage, _WATCHED_TOKENS)
        found = tapped()
    views = [list(_errors(found, *expected, reference))]
    if all(layer["error"] is not None for layer in views[0]) and (same := reference.same_weights):
        views.append(list(_errors(found, *same.inputs(passage, _WATCHED_TOKENS), same)))
    return min(views, key=lambda layers: list(map(_agrees, layers)))  # the one that differs first


def first_divergence(layers: Sequence[LayerError], output_agrees: bool) -> str | None:
    """A small fault in one layer may stand out there, and yet be lost in the error at the output."""
    for number, layer in enumerate(layers):
        if not _agrees(layer):
            agreed = f"they still agree at the input of {layers[number - 1]['node']}" if number else "it is the first"
            return f"The two diverge before {layer['node']}; {agreed}."
    if output_agrees or not layers:
        return None
    return f"The two diverge after the input of {layers[-1]['node']}, the last that can be compared."


def _agrees(layer: LayerError) -> bool:
    return layer["error"] is not None and layer["error"] <= layer["limit"]


def _errors(
    found: Mapping[_Tap, np.ndarray], exact: Inputs, rounded: Inputs, reference: Reference
) -> Iterator[LayerError]:
    export = reference.export
    for tap, ours in found.items():
        if tap.use >= len(exact.get(tap.tensor, ())) or (right := exact[tap.tensor][tap.use]).shape != ours.shape:
            continue  # Such as a layer after pooling, which the export applies to each token before it.
        with np.errstate(all="ignore"):
            # The export applies a scale of the logits before the head, and may have scaled others to fit f16.
            is_scaled = tap.node == _HEAD or export.activation_divisors
            scale = np.vdot(right, ours) / np.vdot(ours, ours) if is_scaled else 1
            errors = relative_errors(right, scale * ours)
        error = mean_error(errors, export.has_experts) ** 0.5 if np.isfinite(errors).all() else None
        limit = reference.tolerance_from(relative_errors(right, rounded[tap.tensor][tap.use])) ** 0.5
        yield LayerError(node=tap.node, tensor=tap.tensor, error=error, limit=limit)


def _tapped_inputs(export: Export, passage: Passage) -> dict[_Tap, np.ndarray]:
    """This runs in the worker."""
    model = ov.Core().read_model(export.model_path)
    taps = _taps(model)
    ports = [model.add_outputs(source)[0] for source in taps]
    places = [next(n for n, result in enumerate(model.results) if result.output(0) == port) for port in ports]
    request, embedder = runners.compiled(model, Backend.plain(export)).create_infer_request(), Embedder(export, model)
    ends = reversed(range(passage.size, 0, -runners.TOKENS_AT_A_TIME if export.generates else -passage.size))
    cuts = [0, passage.image.end, passage.size] if passage.image else [0, *ends]
    for start, end in pairwise(cuts):
        results = runners.step_through(request, embedder, passage, start, end)
    values = (results[place] for place in places)
    return {tap: x.reshape(-1, x.shape[-1])[-_WATCHED_TOKENS:] for tap, x in zip(taps.values(), values, strict=True)}


def _taps(model: ov.Model) -> dict[ov.Output, _Tap]:
    """Stacks of experts are left out: watching them would undo the fusion that runs only the chosen ones."""
    taps: dict[ov.Output, _Tap] = {}
    uses: Counter[str] = Counter()
    for node in model.get_ordered_ops():
        if node.get_type_name() == "MatMul" and len(node.get_input_partial_shape(1)) == 2:
            weight = node.input_value(1).get_node()
            while weight.get_input_size():
                weight = weight.input_value(0).get_node()
            piece = weight.get_friendly_name()
            if (tensor := piece.partition("#")[0]).endswith(".weight") and "/" not in piece:
                taps.setdefault(node.input_value(0), _Tap(node.get_friendly_name(), tensor, uses[piece]))
                uses[piece] += 1
    return taps
