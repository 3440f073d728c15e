"""Where in the network the export and llama.cpp part: the input of each matrix, on both sides."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import openvino as ov

from gguf2ir.system import worker
from gguf2ir.verification import runners
from gguf2ir.verification.export import Export
from gguf2ir.verification.limits import allowed_error, typical_error
from gguf2ir.verification.measures import relative_errors
from gguf2ir.verification.oracle import Inputs, Oracle
from gguf2ir.verification.passages import Passage
from gguf2ir.verification.setups import Setup

_WATCHED_TOKENS = 32
_HEAD = "lm_head"


@dataclass(frozen=True)
class Site:
    node: str  # the first of the MatMuls that read these activations
    tensor: str  # its weight in the GGUF
    error: float | None  # relative; None if the export's values are not finite
    limit: float

    @property
    def agrees(self) -> bool:
        return self.error is not None and self.error <= self.limit


@dataclass(frozen=True)
class _Tap:
    node: str
    tensor: str
    use: int  # Some models pass through a layer several times.


def compare_layers(oracle: Oracle, passage: Passage) -> list[Site]:
    """In the order of computation. Outputs are not compared, as the export may have reordered a matrix's rows."""
    passage = Passage(passage.rows[-1:], passage.scored)
    with worker.started(_tapped_inputs, oracle.export, passage) as tapped:
        expected = oracle.inputs(passage, _WATCHED_TOKENS)
        found = tapped()
    views = [list(_sites(found, *expected, oracle))]
    if all(site.error is not None for site in views[0]) and (twin := oracle.twin):
        views.append(list(_sites(found, *twin.inputs(passage, _WATCHED_TOKENS), twin)))
    return min(views, key=lambda sites: [site.agrees for site in sites])  # the one that differs first


def _sites(found: Mapping[_Tap, np.ndarray], truth: Inputs, control: Inputs, oracle: Oracle) -> Iterator[Site]:
    for tap, ours in found.items():
        if tap.use >= len(truth.get(tap.tensor, ())) or (right := truth[tap.tensor][tap.use]).shape != ours.shape:
            continue  # Such as a layer after pooling, which the export applies to each token before it.
        with np.errstate(all="ignore"):
            # The export applies a scale of the logits before the head, and may have scaled others to fit f16.
            is_scaled = tap.node == _HEAD or oracle.export.activation_divisors
            scale = np.vdot(right, ours) / np.vdot(ours, ours) if is_scaled else 1
            errors = relative_errors(right, scale * ours)
        error = typical_error(errors, oracle.has_experts) ** 0.5 if np.isfinite(errors).all() else None
        limit = allowed_error(relative_errors(right, control[tap.tensor][tap.use]), oracle) ** 0.5
        yield Site(tap.node, tap.tensor, error, limit)


def first_divergence(sites: Sequence[Site], output_agrees: bool) -> str | None:
    """A small fault in one layer may stand out there, and yet be lost in the error at the output."""
    for number, site in enumerate(sites):
        if not site.agrees:
            agreed = f"they still agree at the input of {sites[number - 1].node}" if number else "it is the first"
            return f"The two part before {site.node}; {agreed}."
    if output_agrees or not sites:
        return None
    return f"The two part after the input of {sites[-1].node}, the last that can be compared."


def _tapped_inputs(export: Export, passage: Passage) -> dict[_Tap, np.ndarray]:
    """This runs in the worker."""
    model = ov.Core().read_model(export.model_path)
    taps = _taps(model)
    ports = [model.add_outputs(source)[0] for source in taps]
    places = [next(n for n, result in enumerate(model.results) if result.output(0) == port) for port in ports]
    request = runners.compiled(model, Setup.plain(export)).create_infer_request()
    [tokens], start = passage.rows, 0
    for end in reversed(range(len(tokens), 0, -runners.TOKENS_AT_A_TIME if export.generates else -len(tokens))):
        results, start = runners.step(request, tokens[start:end], start), end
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
