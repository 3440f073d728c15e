"""A model exported for the GPU, beside llama.cpp's logits. Only f16 arithmetic should set the two apart."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import gguf
import numpy as np
import openvino as ov

from gguf2ir.graph import ops
from gguf2ir.graph.nodes import Graph
from gguf2ir.llama.process import LlamaProcess
from gguf2ir.opened import open_source
from gguf2ir.options import ModelOptions
from gguf2ir.parts.language import Translation
from gguf2ir.reference.evaluation import Request, evaluate
from gguf2ir.reference.rounding import F16_BITS, Arithmetic
from gguf2ir.weights import Layout, quantize
from tests.devices.gpu_runs import Answers
from tests.weights.logits import take_rounded_weights

# Squared error over squared logits, for each token. Faults have shown as 1e-2 and more.
MAX_ERROR = 1e-3
# A model that f16 moves far, even in llama.cpp, is allowed what `verify` allows a device.
_TIMES_THE_CONTROL = 9
_LEAST_LENGTH, _LONGEST_WINDOW = 20, 64
# Of the spread of all scores in a ranking. f16 moves a lead by about a hundredth of it.
_CLEAR_LEAD = 0.04
# As the profile stores Q4_K.
_INT4 = '[[rule]]\nformat = "int4"\ngroup_size = 32\nsymmetric = false\n'
_MARKER = 6e4  # A score beyond this only marks an entry as hidden, or as always kept.


@dataclass(frozen=True)
class Trial:
    model: Path
    rows: np.ndarray
    expected: np.ndarray
    limit: float
    graph: Graph
    pages: bool  # whether the export runs with PagedAttention

    @classmethod
    def prepare(cls, source: Path, *, int4: bool = False) -> Self:
        """Changes `source`, an F32 file, and writes the IR beside it."""
        model, profile = source.with_name("openvino_model.xml"), source.with_name("profile.toml")
        profile.write_text('version = 1\nextends = "gpu"\n' + _INT4 * int4, encoding="utf-8")
        options = ModelOptions(profile=profile)
        _round_to_int8(source)
        with open_source(source, options) as opened:
            part = Translation.of(opened, options).language_model()
            part.store.save(part.lowered.model, model, opened.reporter)
            graph, records = part.graph, part.store.plan().records()
        if int4:
            take_rounded_weights(source, model, records)
        rows = np.random.default_rng(0).integers(0, 256, (2, _length_for(graph)))
        _replace_near_ties(rows, model)
        request = Request("text-generation", None, list(rows), rows.shape[1], least_context=256, roundings={})
        with LlamaProcess([source]) as llama:
            expected = llama.call(evaluate, request).outputs.reshape(*rows.shape, -1)
            control = llama.call(evaluate, replace(request, arithmetic=Arithmetic(F16_BITS))).outputs
        limit = max(MAX_ERROR, _TIMES_THE_CONTROL * _worst_error(np.concatenate(expected), control))
        return cls(model, rows, expected, limit, graph, part.lowered.backends["pa"].supported)

    def errors(self, answers: Answers) -> dict[str, float]:
        """The worst token of each request."""
        return {
            request: _worst_error(self.expected[row, : len(logits)], logits)
            for request, (row, logits) in answers.logits.items()
        }

    def unfused(self, answers: Answers) -> list[str]:
        """Which of attention and recurrence the plugin runs as plain ops."""
        made = {kind.lower(): count for kind, count in answers.layers.items()}
        attentions = sum(isinstance(node.op, ops.Attention) for node in self.graph.nodes())
        fused = sum(count for kind, count in made.items() if "attention" in kind)
        return ["attention"] * (fused < attentions) + ["loop"] * ("loop" in made or "tensoriterator" in made)


def regret(pair, prompt: np.ndarray, answer: list[int]) -> float:
    """How far the answer's worst token lies below llama.cpp's choice, in standard deviations."""
    [logits] = pair.expected(np.append(prompt, answer))
    rows = logits[len(prompt) - 1 : -1]
    return (rows.max(axis=1) - rows[np.arange(len(answer)), answer]).max() / logits.std()


def _worst_error(expected: np.ndarray, actual: np.ndarray) -> float:
    scored = np.isfinite(expected).all(axis=0)  # Minus infinity is how a model forbids a token.
    errors = ((expected[:, scored] - actual[:, scored]) ** 2).sum(axis=1) / (expected[:, scored] ** 2).sum(axis=1)
    return float(np.nan_to_num(errors, nan=np.inf, posinf=np.inf).max())


def _length_for(graph: Graph) -> int:
    """Few tokens, as the stand-in is slow, but past the edge of a short window."""
    windows = (node.op.mask.window or 0 for node in graph.nodes() if isinstance(node.op, ops.Attention))
    return max([_LEAST_LENGTH, *(window + 8 for window in windows if window <= _LONGEST_WINDOW)])


def _round_to_int8(source: Path) -> None:
    """Then the default profile keeps the weights, even one that it stores twice."""
    for tensor in gguf.GGUFReader(source, "r+").tensors:
        values = tensor.data
        if values.ndim > 1 and values.dtype == np.float32 and values.shape[-1] % 16 == 0:
            layout = Layout("i8", 16 if values.shape[-1] % 32 else 32)
            values[...] = quantize(values.reshape(-1, values.shape[-1]), layout).values().reshape(values.shape)


def _replace_near_ties(rows: np.ndarray, path: Path) -> None:
    """Draw anew each token for which a ranking, as of experts, is so close that f16 may rightly turn it."""
    core = ov.Core()
    model = core.read_model(path)
    rankings = [node for node in model.get_ordered_ops() if node.get_type_name() == "TopK"]
    if not rankings:
        return
    outputs = [model.add_outputs(node.input_value(0))[0] for node in rankings]
    places = [model.get_result_index(output) for output in outputs]
    counts = [node.get_output_partial_shape(0)[-1].get_length() for node in rankings]
    exact = {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0}
    request, random = core.compile_model(model, "CPU", exact).create_infer_request(), np.random.default_rng(1)
    positions, beams = np.indices(rows.shape)[1], np.arange(len(rows), dtype=np.int32)
    for _ in range(1000):
        request.reset_state()
        inputs = {"input_ids": rows, "attention_mask": np.ones_like(rows), "position_ids": positions, "beam_idx": beams}
        results = request.infer(inputs)
        tied = np.any([_is_close(results[place], count) for place, count in zip(places, counts, strict=True)], axis=0)
        if not tied.any():
            return
        rows[tied] = random.integers(0, 256, tied.sum())
    raise RuntimeError("Every choice of tokens leaves a near tie")


def _is_close(scores: np.ndarray, count: int) -> np.ndarray:
    """[B, T, ..., n] -> [B, T]: whether the last that is chosen barely beats the first that is not."""
    if count == scores.shape[-1]:
        return np.zeros(scores.shape[:2], bool)
    ranked = -np.sort(-np.where(scores > -_MARKER, scores, np.nan), axis=-1)
    lead = ranked[..., count - 1] - ranked[..., count]
    return (lead < _CLEAR_LEAD * np.nanstd(ranked[ranked < _MARKER])).reshape(*scores.shape[:2], -1).any(axis=-1)
