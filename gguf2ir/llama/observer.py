"""Steps in between llama.cpp's nodes through the evaluation callback. Runs in the child process."""

import math

import llama_cpp as ll
import numpy as np

from gguf2ir.llama import gelu, ggml
from gguf2ir.llama.products import Products, view, weight_of
from gguf2ir.llama.rounding import EXACT, F32_BITS, Arithmetic, shorten

_at = ggml.Tensor.from_address
# These compute nothing, and their memory may be a weight's or a whole cache.
_MOVES = ("NONE", "VIEW", "RESHAPE", "PERMUTE", "TRANSPOSE", "SET_ROWS", "CPY")
_GELUS = (*gelu.PLAIN, *gelu.GATED)


class Observer:
    """Has `products` compute what it can, rounds as `arithmetic` says, and notes what passes by."""

    def __init__(self, products: Products, watched: int, arithmetic: Arithmetic) -> None:
        self.callback = ll.ggml_backend_sched_eval_callback(self._visit)
        self.inputs: dict[str, list[np.ndarray]] = {}
        self.peaks: dict[str, float] = {}
        self._products = products
        self._watched = watched
        self._arithmetic = arithmetic
        self._taken = False
        self.failure: Exception | None = None  # ctypes would only print it

    def _visit(self, node: int, is_asking: bool, _user_data: object) -> bool:
        """llama.cpp asks whether to stop after a node, computes all up to it, and then calls again."""
        try:
            if is_asking:
                return self._stops_after(node)
            self._finish(node)
        except Exception as error:
            self.failure = self.failure or error
        return True

    def _stops_after(self, node: int) -> bool:
        if not _at(node).flags & ggml.FLAG_COMPUTE or 0 in _at(node).ne:
            return False
        op = ggml.op_name(node)
        self._taken = self._products.takes(node) or (op in _GELUS and _at(node).type == ll.GGML_TYPE_F32)
        if self._taken:
            _at(node).flags &= ~ggml.FLAG_COMPUTE
        if self._arithmetic == EXACT:
            return self._taken or op == "ADD"
        if op == "SET_ROWS" and ggml.name_of(ggml.owner_of(node)).startswith("cache_"):
            self._round_for_cache(_at(node).src[0])  # It is ready, as llama.cpp has stopped after each node.
        return op not in _MOVES

    def _round_for_cache(self, source: int) -> None:
        if (rounding := self._arithmetic.cache) and _at(source).type == ll.GGML_TYPE_F32:
            values = view(source)  # Values come as one long column, so heads are not told apart.
            rows = values.copy().reshape(-1, math.gcd(values.size, rounding.group))
            values[...] = rounding.apply(rows).reshape(values.shape)

    def _finish(self, node: int) -> None:
        if self._taken:
            _at(node).flags |= ggml.FLAG_COMPUTE  # llama.cpp reuses the graph.
            (_compute_gelu if ggml.op_name(node) in _GELUS else self._products.compute)(node)
        if self._arithmetic == EXACT:
            self._note(node)
        elif self._arithmetic.float_bits < F32_BITS and _at(node).type == ll.GGML_TYPE_F32:
            shorten(view(node), self._arithmetic.float_bits)

    def _note(self, node: int) -> None:
        weight, operand = weight_of(node), _at(node).src[1]
        if weight and ggml.op_name(node) == "MUL_MAT" and _at(operand).type == ll.GGML_TYPE_F32:
            x = view(operand)
            self._note_peak(f"the input of {weight}", x)
            if self._watched and x.shape[:2] == (1, 1):
                self.inputs.setdefault(weight, []).append(x[0, 0, -self._watched :].copy())
        if _at(node).type == ll.GGML_TYPE_F32:
            self._note_peak(f"the product with {weight}" if weight else ggml.name_of(node), view(node))

    def _note_peak(self, place: str, values: np.ndarray) -> None:
        peak = max(float(values.max()), -float(values.min()))
        if peak < 1e30:  # Masks hold infinities, or numbers that stand for them.
            self.peaks[place] = max(peak, self.peaks.get(place, 0))


def _compute_gelu(node: int) -> None:
    x, up = _at(node).src[:2]
    view(node)[...] = gelu.gelu(ggml.op_name(node), view(x), view(up) if up else None, bool(_at(node).op_params[1]))
