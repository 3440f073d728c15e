"""Rotary positions. Every scaling (linear, YaRN, Llama 3, LongRoPE, M-RoPE) comes down to a table of frequencies."""

import math

import numpy as np

from gguf2ir.graph import build, ops
from gguf2ir.graph.nodes import Node
from gguf2ir.lift.geometry import UntranslatableError
from gguf2ir.lift.inputs import holds
from gguf2ir.lift.site import Site, rule
from gguf2ir.trace.model import LONG_FACTORS, ORIGINAL_CONTEXT

_INTERLEAVED, _HALVES, _SECTIONS, _ALTERNATING_SECTIONS = 0, 2, 8, 40
SHORT_FACTORS = "rope_factors_short.weight"


@rule("ROPE", "ROPE_BACK")
def _rope(site: Site) -> Node:
    x = site.operand(0, site.geometry.sizes[2:])
    turned, mode = site.ints[1:3]
    if mode not in (_INTERLEAVED, _HALVES, _SECTIONS, _ALTERNATING_SECTIONS) or site.geometry.token_axis != 1:
        raise UntranslatableError(f"its mode {mode} is not one for text")
    if turned % 2 or not 0 <= turned <= x.shape[-1] - site.ints[15]:
        raise UntranslatableError(f"the metadata has it turn {turned} features of a head that has {x.shape[-1]}")
    if not turned:
        return x
    frequencies, magnitude = _scaled_frequencies(site)
    frequencies *= _moves_with_position(site) * (-1 if site.op == "ROPE_BACK" else 1)
    op = ops.Rope(tuple(frequencies.tolist()), magnitude, offset=site.ints[15], interleaved=mode == _INTERLEAVED)
    return build.apply(op, x)


def _scaled_frequencies(site: Site) -> tuple[np.ndarray, float]:
    turned, _, keeps_fractions, original_context = site.ints[1:5]
    base, scale, extrapolation, magnitude, beta_fast, beta_slow = site.floats[5:11]
    pairs = np.arange(turned // 2)
    frequencies = base ** (-2.0 * pairs / turned) / _factors(site, len(pairs))
    if not extrapolation:
        return frequencies * scale, magnitude
    low, high = (
        turned * math.log(original_context / (turns * 2 * math.pi)) / (2 * math.log(base))
        for turns in (beta_fast, beta_slow)
    )
    if not keeps_fractions:
        low, high = math.floor(low), math.ceil(high)
    low, high = max(0, low), min(turned - 1, high)
    unscaled_share = extrapolation * (1 - np.clip((pairs - low) / max(0.001, high - low), 0, 1))
    return frequencies * (scale * (1 - unscaled_share) + unscaled_share), magnitude * (1 - 0.1 * math.log(scale))


def _factors(site: Site, count: int) -> np.ndarray:
    if not site.has(2):
        return np.ones(count)
    model, name = site.lifter.model, site.source(2).tensor.name
    if name in (SHORT_FACTORS, LONG_FACTORS) and LONG_FACTORS in model.weight_shapes:
        # llama.cpp chooses by the size of its cache, which is kept small while tracing.
        original = model.settings.get(ORIGINAL_CONTEXT, model.settings.get("context_length"))
        name = LONG_FACTORS if model.context_length > original else SHORT_FACTORS
        return model.read_weight(name).ravel()[:count]
    factors = site.operand(2).op
    if not isinstance(factors, ops.Constant):
        raise UntranslatableError("its frequency factors are computed")
    return factors.values.ravel()[:count]


def _moves_with_position(site: Site) -> np.ndarray:
    """For each pair, 1 if its angle follows the position and 0 if it stays. M-RoPE has four rows of positions."""
    turned, mode = site.ints[1:3]
    positions = site.source(1)
    if mode in (_INTERLEAVED, _HALVES):
        if build.reshape(positions.value(), ()).op == ops.Positions():
            return np.ones(turned // 2)
    else:
        for rows in ((1, 1, 1, 0), (1, 1, 1, 1)):
            if holds(positions, lambda probe, rows=rows: np.outer(rows, probe.positions)):  # type: ignore[misc]
                return np.array(rows)[_position_rows(np.array(site.ints[11:15]), turned // 2, mode)]
    raise UntranslatableError(f"it turns by {positions.describe()}, which is not the tokens' positions")


def _position_rows(sections: np.ndarray, pairs: int, mode: int) -> np.ndarray:
    sector = np.arange(pairs) % sections.sum()
    if mode == _SECTIONS:
        return np.searchsorted(sections.cumsum(), sector, side="right")
    return np.where(sector < 3 * sections[sector % 3], sector % 3, 3)
