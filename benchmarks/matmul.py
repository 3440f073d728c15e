"""What the CPU plugin makes of each layout: a MatMul for one token, beside the memory's bandwidth."""

import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import openvino as ov
import openvino.opset13 as ops

from benchmarks.modes import MODES, in_mode, plugin_properties
from benchmarks.report import Row, Setup
from gguf2ir.system.resources import physical_cores

# One matrix would stay in the cache, so each run multiplies with several in turn.
_ROWS, _COLUMNS, _MATRICES = 8192, 2048, 12
_WEIGHTS, _ROUNDS = _ROWS * _COLUMNS * _MATRICES, 41


@dataclass(frozen=True)
class _Case:
    name: str
    element: str
    group: int
    zero_points: str = ""  # their type
    activation_group: int = 32

    @property
    def bits(self) -> float:
        """The plugin widens scales and float zero points to f32."""
        beside = 32 + {"": 0, "u4": 8, "f16": 32}[self.zero_points]
        return getattr(ov.Type, self.element).bitwidth + beside / self.group


_CASES = (
    _Case("i4, a scale for each row", "i4", _COLUMNS, activation_group=64),
    _Case("i4, groups of 64", "i4", 64, activation_group=64),
    _Case("i4, groups of 32", "i4", 32),
    _Case("u4, groups of 32, integer zero points", "u4", 32, "u4"),
    _Case("u4, groups of 32, float zero points", "u4", 32, "f16"),
    _Case("nf4, groups of 32", "nf4", 32),
    _Case("i8, a scale for each row", "i8", _COLUMNS, activation_group=64),
    _Case("i8, groups of 32", "i8", 32),
    _Case("i8, groups of 16", "i8", 16),
    _Case("The same, with activations in groups of 16", "i8", 16, activation_group=16),
)


def single_products(setup: Setup) -> Iterator[Row]:
    units = "ms for a billion weights", "GB/s"
    yield "Layout", "Bits", *(f"{mode}: {unit}" for mode in MODES for unit in units)
    *timings, plain = zip(*(in_mode(mode, _seconds) for mode in MODES), strict=True)
    rows = [(case.name, case.bits, seconds) for case, seconds in zip(_CASES, timings, strict=True)]
    for name, bits, seconds in [*rows, ("Only reading the bytes, in NumPy", 8, plain)]:
        figures = ((1e12 * each / _WEIGHTS, _WEIGHTS * bits / 8e9 / each) for each in seconds)
        yield name, f"{bits:.1f}", *(f"{figure:.1f}" for pair in figures for figure in pair)


def _seconds() -> list[float]:
    """Medians of runs in turn: for each case, and last for reading a byte for each weight on all cores."""
    parts = np.array_split(np.ones(_WEIGHTS // 8, np.int64), physical_cores())
    with ThreadPoolExecutor(len(parts)) as pool:
        runs = [*map(_compiled, _CASES), lambda: list(pool.map(np.max, parts))]
        timings = [[_timed(run) for run in runs] for _ in range(_ROUNDS)]
    return [statistics.median(each) for each in zip(*timings, strict=True)]


def _timed(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def _compiled(case: _Case) -> Callable[[], object]:
    random, x = np.random.default_rng(0), ops.parameter([-1, -1, _COLUMNS], np.float32)
    model = ov.Model([ops.matmul(x, _weights(case, random), False, True) for _ in range(_MATRICES)], [x])
    properties = {"DYNAMIC_QUANTIZATION_GROUP_SIZE": case.activation_group} | plugin_properties()
    request = ov.Core().compile_model(model, "CPU", properties).create_infer_request()
    request.set_input_tensor(ov.Tensor(random.standard_normal((1, 1, _COLUMNS), "f4")))
    return lambda: request.infer(share_outputs=True)


def _weights(case: _Case, random: np.random.Generator) -> ov.Node:
    def numbers(element: str, width: int) -> ov.Node:
        shape = [_ROWS, width] if case.group == _COLUMNS else [_ROWS, _COLUMNS // case.group, width]
        if element == "f16":
            return ops.constant(random.uniform(0.5, 1, shape).astype("f2"))
        tensor = ov.Tensor(getattr(ov.Type, element), shape)
        tensor.data.reshape(-1).view(np.uint8)[:] = np.frombuffer(random.bytes(tensor.byte_size), np.uint8)
        return ops.convert(ov.op.Constant(tensor), ov.Type.f16)

    weights = numbers(case.element, case.group)
    if case.zero_points:
        weights = ops.subtract(weights, numbers(case.zero_points, 1))
    weights = ops.multiply(weights, numbers("f16", 1))
    if case.group < _COLUMNS:
        weights = ops.reshape(weights, np.array([_ROWS, _COLUMNS]), special_zero=False)
    return ops.convert(weights, ov.Type.f32)
