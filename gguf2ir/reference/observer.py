"""Steps in between llama.cpp's nodes through the evaluation callback. Runs in the child process."""

import math

import numpy as np

from gguf2ir.ggml import params
from gguf2ir.ggml.abi import VIEW_OPS, name_of, op_name, owner_of, tensor_at
from gguf2ir.ggml.callback import EvalCallback
from gguf2ir.ggml.compute import values_of
from gguf2ir.ggml.types import F32
from gguf2ir.reference.products import Products, weight_of
from gguf2ir.reference.rounding import EXACT, F32_BITS, Arithmetic, shorten

_MOVES = VIEW_OPS | {"SET_ROWS", "CPY"}  # Their memory may be a weight's, or a whole cache.
# ggml looks these up in a table of f16 values, and a deep model can swell that error to percents.
_GELUS = ("GELU", "GELU_QUICK", "GEGLU", "GEGLU_QUICK")


class Observer(EvalCallback):
    """Has `products` compute what it can, rounds as `arithmetic` says, and notes what passes by."""

    def __init__(self, products: Products, watched: int, arithmetic: Arithmetic) -> None:
        super().__init__()
        self.inputs: dict[str, list[np.ndarray]] = {}
        self.peaks: dict[str, float] = {}
        self._products = products
        self._watched = watched
        self._arithmetic = arithmetic
        self._taken = False

    def before(self, node: int) -> bool:
        if 0 in tensor_at(node).ne:
            return False
        op = op_name(node)
        self._taken = self._products.takes(node) or (op in _GELUS and tensor_at(node).type == F32)
        if self._taken:
            self.switch_off(node)
        if self._arithmetic == EXACT:
            return self._taken or op == "ADD"
        if op == "SET_ROWS" and name_of(owner_of(node)).startswith("cache_"):
            self._round_for_cache(tensor_at(node).src[0])  # It is ready, as llama.cpp has stopped after each node.
        return op not in _MOVES

    def _round_for_cache(self, source: int) -> None:
        if (rounding := self._arithmetic.cache) and tensor_at(source).type == F32:
            values = values_of(source)  # Values come as one long column, so heads are not told apart.
            rows = values.copy().reshape(-1, math.gcd(values.size, rounding.group))
            values[...] = rounding.apply(rows).reshape(values.shape)

    def after(self, node: int) -> None:
        if self._taken:
            (_compute_gelu if op_name(node) in _GELUS else self._products.compute)(node)
        if self._arithmetic == EXACT:
            self._note(node)
        elif self._arithmetic.float_bits < F32_BITS and tensor_at(node).type == F32:
            shorten(values_of(node), self._arithmetic.float_bits)

    def _note(self, node: int) -> None:
        weight, operand = weight_of(node), tensor_at(node).src[1]
        if weight and op_name(node) == "MUL_MAT" and tensor_at(operand).type == F32:
            x = values_of(operand)
            self._note_peak(f"the input of {weight}", x)
            if self._watched and x.shape[:2] == (1, 1):
                self.inputs.setdefault(weight, []).append(x[0, 0, -self._watched :].copy())
        if tensor_at(node).type == F32:
            self._note_peak(f"the product with {weight}" if weight else name_of(node), values_of(node))

    def _note_peak(self, place: str, values: np.ndarray) -> None:
        peak = max(float(values.max()), -float(values.min()))
        if peak < 1e30:  # Masks hold infinities, or numbers that stand for them.
            self.peaks[place] = max(peak, self.peaks.get(place, 0))


def _compute_gelu(node: int) -> None:
    op, (first, second) = op_name(node), tensor_at(node).src[:2]
    x, factor = values_of(first), np.ones(1, np.float32)
    if second:
        factor = values_of(second)
    elif op.startswith("GEGLU"):  # Both operands are halves of the first.
        swapped = params.read(params.Glu, bytes(tensor_at(node).op_params)).swapped
        x, factor = np.split(x, 2, -1)[:: -1 if swapped else 1]
    with np.errstate(all="ignore"):
        inner = 1.702 / 2 * x if op.endswith("QUICK") else (2 / np.pi) ** 0.5 * x * (1 + 0.044715 * x * x)
        values_of(node)[...] = 0.5 * x * (1 + np.tanh(inner)) * factor
