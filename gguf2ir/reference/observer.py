"""Steps in between llama.cpp's nodes through the evaluation callback, in the child process.

ggml rounds the activations of a product with weights to the weights' own precision, often 8 bits, and that noise would
hide a small fault. So those products are computed here, in f32. The graph itself remains llama.cpp's.
"""

import ctypes
import math
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import numpy as np

from gguf2ir.ggml import params
from gguf2ir.ggml.abi import VIEW_OPS, Tensor, name_of, op_name, owner_of, tensor_at
from gguf2ir.ggml.callback import EvalCallback
from gguf2ir.ggml.compute import values_of
from gguf2ir.ggml.types import F32, type_traits
from gguf2ir.reference.pairs import give_document_its_type
from gguf2ir.reference.rounding import EXACT, F32_BITS, LOOKED_UP, Arithmetic, Rounding, Substitute, shorten
from gguf2ir.source.layers import layer_of

_WEIGHTS_AT_A_TIME = 1 << 18  # as many as stay in a core's cache
_LEAST_ROWS = 128  # Fewer would make BLAS spend its time on arranging the activations.
Read = Callable[[int, int], np.ndarray]  # from an address and a count to that many rows
_MOVES = VIEW_OPS | {"SET_ROWS", "CPY"}  # Their memory may be a weight's, or a whole cache.
# ggml looks these up in a table of f16 values, and a deep model can swell that error to percents.
_GELUS = ("GELU", "GELU_QUICK", "GEGLU", "GEGLU_QUICK")


def _weight_of(node: int) -> str | None:
    """The name of the matrix that a node multiplies with or looks rows up in, if it does either."""
    if op_name(node) not in ("MUL_MAT", "MUL_MAT_ID", "GET_ROWS"):
        return None
    owner = owner_of(tensor_at(node).src[0])
    name = name_of(owner)
    return name if not tensor_at(owner).op and name.endswith((".weight", ".lora_a", ".lora_b")) else None


@dataclass(frozen=True)
class Products:
    """A weight is first replaced by its substitute, if it has one, and then rounded, if `roundings` names it."""

    roundings: Mapping[str, Rounding]
    substitutes: Mapping[str, Substitute]
    arithmetic: Arithmetic
    pool: ThreadPoolExecutor

    def takes(self, node: int) -> bool:
        if not (name := _weight_of(node)) or 0 in tensor_at(node).ne:
            return False
        matrix, operand = map(tensor_at, tensor_at(node).src[:2])
        if op_name(node) == "GET_ROWS":
            return (name in self.roundings or name in self.substitutes) and tensor_at(node).type == F32
        return operand.type == F32 and (matrix.type != F32 or matrix.nb[0] == 4)

    def compute(self, node: int) -> None:
        matrix, operand, choices = tensor_at(node).src[:3]
        x, result, stack = values_of(operand), values_of(node), tensor_at(matrix)
        name, rounding = _weight_of(node) or "", self.arithmetic.inputs
        own = self.substitutes.get(name + LOOKED_UP) if op_name(node) == "GET_ROWS" else None
        read = partial(self._read, name, own or self.substitutes.get(name), stack, tensor_at(owner_of(matrix)))
        if rounding and name in self.arithmetic.integer_weights and x.dtype == np.float32:
            x = rounding.apply(x.copy().reshape(-1, x.shape[-1])).reshape(x.shape)
        match op_name(node):
            case "GET_ROWS":
                for place, row in np.ndenumerate(x[0]):
                    start = stack.data + place[0] * stack.nb[3] + place[1] * stack.nb[2] + int(row) * stack.nb[1]
                    result[place] = read(start, 1)
            case "MUL_MAT":
                for outer, inner in np.ndindex(x.shape[:2]):  # Each matrix of a stack serves a run of heads.
                    start = stack.data + outer * stack.ne[3] // x.shape[0] * stack.nb[3]
                    start += inner * stack.ne[2] // x.shape[1] * stack.nb[2]
                    result[outer, inner] = self._product(x[outer, inner], stack, start, read)
            case "MUL_MAT_ID":
                experts = values_of(choices)[0, 0]
                for expert in np.unique(experts).tolist():
                    tokens, slots = np.nonzero(experts == expert)
                    chosen, start = x[0, tokens, slots % x.shape[2]], stack.data + expert * stack.nb[2]
                    result[0, tokens, slots] = self._product(chosen, stack, start, read)

    def _read(
        self, name: str, substitute: Substitute | None, matrix: Tensor, owner: Tensor, start: int, count: int
    ) -> np.ndarray:
        rows = _rows(matrix, start, count)
        if substitute and (matrix.ne[0], matrix.nb[1]) == (owner.ne[0], owner.nb[1]):
            substitute.overwrite((start - owner.data) // owner.nb[1], rows)
        elif name.endswith(".lora_b") and name.removesuffix(".lora_b") in self.substitutes:
            rows.fill(0)
        return self.roundings[name].apply(rows) if name in self.roundings else rows

    def _product(self, x: np.ndarray, matrix: Tensor, start: int, read: Read) -> np.ndarray:
        columns, height = matrix.ne[:2]
        product, step = np.empty((height, len(x)), np.float32), max(_WEIGHTS_AT_A_TIME // columns, _LEAST_ROWS)
        transposed = np.ascontiguousarray(x.T)

        def fill(first: int) -> None:
            rows = read(start + first * matrix.nb[1], min(step, height - first))
            np.matmul(rows, transposed, out=product[first : first + step])

        list((self.pool.map if height > step else map)(fill, range(0, height, step)))
        return product.T


def _rows(matrix: Tensor, start: int, count: int) -> np.ndarray:
    """`count` rows from the address `start` on, unpacked by ggml itself."""
    traits = type_traits(matrix.type)
    rows = np.empty((count, matrix.ne[0]), np.float32)
    is_packed = matrix.nb[1] == matrix.ne[0] // traits.block_size * traits.block_bytes
    for number, run in enumerate([rows] if is_packed else rows):
        if traits.to_float:
            traits.to_float(start + number * matrix.nb[1], run.ctypes.data, run.size)
        else:  # f32
            ctypes.memmove(run.ctypes.data, start + number * matrix.nb[1], run.nbytes)
    return rows


class Observer(EvalCallback):
    """Has `products` compute what it can, rounds as `arithmetic` says, and notes what passes by."""

    def __init__(self, products: Products, watched: int, on_layer: Callable[[], None] = lambda: None) -> None:
        super().__init__()
        self.inputs: dict[str, list[np.ndarray]] = {}
        self.peaks: dict[str, float] = {}
        self.document_start: int | None = None  # in a reranker's row
        self._products = products
        self._watched = watched
        self._arithmetic = products.arithmetic
        self._taken = False
        self._on_layer = on_layer
        self._layer: int | None = None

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
        if self.document_start is not None and op_name(node) == "ADD":
            give_document_its_type(node, self.document_start)
        if self._arithmetic == EXACT:
            self._note(node)
        elif self._arithmetic.float_bits < F32_BITS and tensor_at(node).type == F32:
            shorten(values_of(node), self._arithmetic.float_bits)

    def _note(self, node: int) -> None:
        weight, operand = _weight_of(node), tensor_at(node).src[1]
        if weight and (layer := layer_of(weight)) not in (None, self._layer):
            self._layer = layer
            self._on_layer()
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
