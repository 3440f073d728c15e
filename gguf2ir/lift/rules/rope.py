"""Rotary positions. Every scaling (linear, YaRN, Llama 3, LongRoPE, M-RoPE) comes down to a table of frequencies."""

import math
from dataclasses import replace

import numpy as np

from gguf2ir.ggml import params
from gguf2ir.graph import build, ops
from gguf2ir.graph.nodes import Limit, Node
from gguf2ir.lift.geometry import UntranslatableError
from gguf2ir.lift.inputs import holds
from gguf2ir.lift.site import Site, rule
from gguf2ir.trace.model import LONG_FACTORS, ORIGINAL_CONTEXT, SHORT_FACTORS
from gguf2ir.trace.traces import IMAGE_BATCHES

_INTERLEAVED, _HALVES, _SECTIONS, _ALTERNATING_SECTIONS = 0, 2, 8, 40
_SHORT_ONLY = "it has the RoPE factors for short contexts. For more, export with a larger --context-length"


@rule("ROPE", "ROPE_BACK")
def _rope(site: Site) -> Node:
    x, rope = site.operand(0, site.geometry.sizes[2:]), site.params(params.Rope)
    is_by_token = site.geometry.token_axis == 1 or set(site.lifter.counts) == {1}
    if rope.mode not in (_INTERLEAVED, _HALVES, _SECTIONS, _ALTERNATING_SECTIONS) or not is_by_token:
        raise UntranslatableError(f"its mode {rope.mode} is not one for text")
    if rope.dimensions % 2 or not 0 <= rope.dimensions <= x.shape[-1] - rope.offset:
        raise UntranslatableError(
            f"the metadata has it rotate {rope.dimensions} dimensions of a head that has {x.shape[-1]}"
        )
    if not rope.dimensions:
        return x
    try:
        with np.errstate(all="raise", under="ignore"):
            frequencies, magnitude = _scaled_frequencies(rope, _factors(site, rope.dimensions // 2))
    except (ArithmeticError, ValueError):
        raise UntranslatableError(
            f"the metadata's RoPE settings give no angles (frequency base {rope.base:g}, scale {rope.scale:g})"
        ) from None
    frequencies *= _moves_with_position(rope, site.source(1)) * (-1 if site.op == "ROPE_BACK" else 1)
    op = ops.Rope(
        tuple(frequencies.tolist()), magnitude, rope.offset, rope.mode == _INTERLEAVED, period=site.lifter.period
    )
    if site.lifter.model.batch in IMAGE_BATCHES and rope.mode in (_SECTIONS, _ALTERNATING_SECTIONS):
        op = replace(op, position_rows=tuple((_position_rows(rope) % 3).tolist()))  # The fourth row does not rotate.
    return build.apply(op, x)


def _scaled_frequencies(rope: params.Rope, factors: np.ndarray) -> tuple[np.ndarray, float]:
    pairs = np.arange(rope.dimensions // 2)
    frequencies = rope.base ** (-2.0 * pairs / rope.dimensions) / factors
    if not rope.extrapolation:
        return frequencies * rope.scale, rope.magnitude
    low, high = (
        rope.dimensions * math.log(rope.original_context / (turns * 2 * math.pi)) / (2 * math.log(rope.base))
        for turns in (rope.beta_fast, rope.beta_slow)
    )
    if not rope.keeps_fractions:
        low, high = math.floor(low), math.ceil(high)
    low, high = max(0, low), min(rope.dimensions - 1, high)
    unscaled = rope.extrapolation * (1 - np.clip((pairs - low) / max(0.001, high - low), 0, 1))
    return frequencies * (rope.scale * (1 - unscaled) + unscaled), rope.magnitude * (1 - 0.1 * math.log(rope.scale))


def _factors(site: Site, count: int) -> np.ndarray:
    if not site.has(2):
        return np.ones(count)
    model, name = site.lifter.model, site.source(2).tensor.name
    if name in (SHORT_FACTORS, LONG_FACTORS) and LONG_FACTORS in model.weight_shapes:
        # llama.cpp chooses by the size of its cache, which is kept small while tracing.
        original = model.settings.get(ORIGINAL_CONTEXT, model.settings["context_length"])
        is_short = model.context_length <= original
        if is_short and model.has_long_factors:
            site.lifter.limits.add(Limit(original, False, _SHORT_ONLY))
        return model.read_weight(SHORT_FACTORS if is_short else LONG_FACTORS).ravel()[:count]
    factors = site.operand(2).op
    if not isinstance(factors, ops.Constant):
        raise UntranslatableError("its frequency factors are computed")
    return factors.values.ravel()[:count]


def _moves_with_position(rope: params.Rope, positions: Site) -> np.ndarray:
    """For each pair, 1 if its angle follows the position and 0 if it stays. M-RoPE has four rows of positions."""
    if period := positions.lifter.period:
        seen = zip(positions.input_values(), positions.lifter.traces, positions.lifter.counts, strict=True)
        starts = (
            (values.reshape(-1, count), trace.probe.finished_blocks(period) * period) for values, trace, count in seen
        )
        if all((rows[:, : len(expected)] == expected).all() for rows, expected in starts):
            return np.ones(rope.dimensions // 2)
    elif rope.mode in (_INTERLEAVED, _HALVES):
        if build.reshape(positions.value(), ()).op == ops.Positions():
            return np.ones(rope.dimensions // 2)
    elif holds(positions, lambda probe: probe.position_rows):
        return np.array((1, 1, 1, 0))[_position_rows(rope)]
    elif holds(positions, lambda probe: [probe.positions] * 4):
        return np.ones(rope.dimensions // 2)
    raise UntranslatableError(f"it rotates by {positions.describe()}, which is not the tokens' positions")


def _position_rows(rope: params.Rope) -> np.ndarray:
    sections = np.array(rope.sections)
    sector = np.arange(rope.dimensions // 2) % sections.sum()
    if rope.mode == _SECTIONS:
        return np.searchsorted(sections.cumsum(), sector, side="right")
    return np.where(sector < 3 * sections[sector % 3], sector % 3, 3)
