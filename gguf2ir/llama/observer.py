"""Steps in between llama.cpp's nodes through the evaluation callback. Runs in the child process."""

import llama_cpp as ll
import numpy as np

from gguf2ir.llama import ggml
from gguf2ir.llama.products import Products, view, weight_of

_at = ggml.Tensor.from_address


class Observer:
    """Has `products` compute what it can, and notes what passes by."""

    def __init__(self, products: Products, watched: int) -> None:
        self.callback = ll.ggml_backend_sched_eval_callback(self._visit)
        self.inputs: dict[str, list[np.ndarray]] = {}
        self.peaks: dict[str, float] = {}
        self._products = products
        self._watched = watched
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
        self._taken = self._products.takes(node)
        if self._taken:
            _at(node).flags &= ~ggml.FLAG_COMPUTE
        return self._taken or ggml.op_name(node) == "ADD"

    def _finish(self, node: int) -> None:
        if self._taken:
            _at(node).flags |= ggml.FLAG_COMPUTE  # llama.cpp reuses the graph.
            self._products.compute(node)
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
