"""What llama.cpp's inputs mean, read from the values that they hold under probing and never from their names."""

from collections.abc import Callable

import numpy as np

from gguf2ir.graph import build, ops
from gguf2ir.graph.nodes import Node
from gguf2ir.lift.geometry import UntranslatableError
from gguf2ir.lift.ngrams import hashed_ngrams
from gguf2ir.lift.site import Site, rule
from gguf2ir.trace.model import LONGEST_PROBE
from gguf2ir.trace.traces import Leaf, Probe

_UNEXPLAINED = "gguf2ir cannot tell what llama.cpp puts into this input"


def holds(site: Site, expected: Callable[[Probe], object]) -> bool:
    """Whether the site is an input with these values, in whatever shape, in every trace."""
    return site.op == Leaf.INPUT and all(
        np.array_equal(values.ravel(), np.ravel(np.array(expected(trace.probe))))
        for values, trace in zip(site.input_values(), site.lifter.traces, strict=True)
    )


@rule(Leaf.INPUT)
def _input(site: Site) -> Node:
    width = site.tensor.sizes[0]
    if site.lifter.model.batch != "text" and holds(site, lambda probe: probe.embeddings(width)):
        return build.named_input("inputs_embeds", (width,))
    if holds(site, lambda probe: probe.tokens):
        return site.lifter.token_ids
    if holds(site, lambda probe: probe.positions):
        positions = Node(ops.Positions(), (), (), per_token=True, integer=True)
        return positions if site.tensor.dtype.startswith("I") else build.apply(ops.Cast(), positions)
    seen = site.input_values()
    if site.geometry.token_axis is None and all(np.array_equal(values, seen[0]) for values in seen):
        return build.constant(seen[0])
    if seen[0].size and all((values == seen[0].flat[0]).all() for values in seen):
        return build.constant(np.full(site.geometry.shape, seen[0].flat[0]))
    if site.geometry.shape == (1,) and site.tensor.dtype == "F32":
        return _temperature(site)
    if site.tensor.dtype == "I32" and (ids := _place_in_block(site) or hashed_ngrams(site)):
        return ids
    raise UntranslatableError(_UNEXPLAINED)


def _place_in_block(site: Site) -> Node | None:
    for period in site.lifter.model.block_periods:
        if holds(site, lambda probe, period=period: probe.positions % period):  # type: ignore[misc]
            return Node(ops.Positions(period=period, remainder=True), (), (), per_token=True, integer=True)
    return None


def _temperature(site: Site) -> Node:
    """Fit 1 + s·log(1 + ⌊(p + o) / n⌋) or (1 + (p + o) / n)^s to a function of the position p."""
    model = site.lifter.model
    positions = np.concatenate([trace.probe.positions for trace in site.lifter.traces])
    seen = np.concatenate([values.ravel() for values in site.input_values()]).astype(np.float64)
    integers = {value for value in model.settings.values() if isinstance(value, int) and value > 0}
    for period in sorted(integers | {2**power for power in range(22)}):
        for offset in (0, 1):
            for stepped in (True, False):
                logarithm = _logarithm(positions, offset, period, stepped)
                if not logarithm[-1] or seen[-1] <= 0:
                    continue
                slope = (seen[-1] - 1 if stepped else np.log(seen[-1])) / logarithm[-1]
                if not _follows(seen, slope * logarithm, stepped):
                    continue
                [edge] = model.record([model.probe(LONGEST_PROBE, max(1, period - LONGEST_PROBE // 2))])
                at_edge = slope * _logarithm(edge.probe.positions, offset, period, stepped)
                if _follows(edge.inputs[site.index].ravel(), at_edge, stepped):
                    return _temperature_node(float(slope), offset, period, stepped)
    raise UntranslatableError(_UNEXPLAINED)


def _logarithm(positions: np.ndarray, offset: int, period: int, stepped: bool) -> np.ndarray:
    return np.asarray(np.log1p((positions + offset) // period if stepped else (positions + offset) / period))


def _follows(seen: np.ndarray, exponent: np.ndarray, stepped: bool) -> bool:
    return np.allclose(seen, 1 + exponent if stepped else np.exp(exponent), rtol=5e-7, atol=0)


def _temperature_node(slope: float, offset: int, period: int, stepped: bool) -> Node:
    steps = Node(ops.Positions(offset, period if stepped else 1), (), (), per_token=True, integer=True)
    ratio = build.affine(build.reshape(build.apply(ops.Cast(), steps), (1,)), 1 if stepped else 1 / period, 1)
    logarithm = build.unary("log", ratio)
    return build.affine(logarithm, slope, 1) if stepped else build.unary("exp", build.affine(logarithm, slope))
