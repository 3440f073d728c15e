"""GELU in f32. ggml looks it up in a table of f16 values, and a deep model can swell that error to percents."""

from collections.abc import Callable

import numpy as np

_Function = Callable[[np.ndarray], np.ndarray]


def _by_tanh(x: np.ndarray) -> np.ndarray:
    return 0.5 * x * (1 + np.tanh((2 / np.pi) ** 0.5 * x * (1 + 0.044715 * x * x)))


def _by_sigmoid(x: np.ndarray) -> np.ndarray:
    return 0.5 * x * (1 + np.tanh(1.702 / 2 * x))


PLAIN: dict[str, _Function] = {"GELU": _by_tanh, "GELU_QUICK": _by_sigmoid}
GATED: dict[str, _Function] = {"GEGLU": _by_tanh, "GEGLU_QUICK": _by_sigmoid}


def gelu(op: str, x: np.ndarray, up: np.ndarray | None, is_swapped: bool) -> np.ndarray:
    """A gated op without `up` takes both of its operands from the halves of `x`."""
    with np.errstate(all="ignore"):
        if op in PLAIN:
            return PLAIN[op](x)
        gate, factor = (x, up) if up is not None else np.split(x, 2, -1)[:: -1 if is_swapped else 1]
        return GATED[op](gate) * factor
