"""Takes the products with weights out of llama.cpp's hands, and computes them in f32. Runs in the child process.

ggml rounds the activations of such a product to the weights' own precision, often 8 bits, and that noise would hide a
small fault. The graph itself remains llama.cpp's.
"""

import ctypes
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import numpy as np
from threadpoolctl import threadpool_limits

from gguf2ir.ggml.abi import Tensor, name_of, op_name, owner_of, tensor_at
from gguf2ir.ggml.compute import values_of
from gguf2ir.ggml.types import F32, type_traits
from gguf2ir.reference.rounding import Arithmetic, Rounding, Substitute
from gguf2ir.system.resources import usable_cores

_WEIGHTS_AT_A_TIME = 1 << 18  # as many as stay in a core's cache
_LEAST_ROWS = 128  # Fewer would make BLAS spend its time on arranging the activations.
Read = Callable[[int, int], np.ndarray]  # from an address and a count to that many rows


def weight_of(node: int) -> str | None:
    """The name of the matrix that a node multiplies with or looks rows up in, if it does either."""
    if op_name(node) not in ("MUL_MAT", "MUL_MAT_ID", "GET_ROWS"):
        return None
    owner = owner_of(tensor_at(node).src[0])
    name = name_of(owner)
    return name if not tensor_at(owner).op and name.endswith((".weight", ".lora_a", ".lora_b")) else None


class Products:
    """A weight is first replaced by its substitute, if it has one, and then rounded, if `roundings` names it."""

    def __init__(
        self,
        roundings: Mapping[str, Rounding],
        substitutes: Mapping[str, Substitute],
        arithmetic: Arithmetic,
        pool: ThreadPoolExecutor,
    ) -> None:
        self._roundings, self._substitutes, self._arithmetic, self._pool = roundings, substitutes, arithmetic, pool

    def takes(self, node: int) -> bool:
        if not (name := weight_of(node)) or 0 in tensor_at(node).ne:
            return False
        matrix, operand = map(tensor_at, tensor_at(node).src[:2])
        if op_name(node) == "GET_ROWS":
            return (name in self._roundings or name in self._substitutes) and tensor_at(node).type == F32
        return operand.type == F32 and (matrix.type != F32 or matrix.nb[0] == 4)

    def compute(self, node: int) -> None:
        matrix, operand, choices = tensor_at(node).src[:3]
        x, result, stack = values_of(operand), values_of(node), tensor_at(matrix)
        name, rounding = weight_of(node) or "", self._arithmetic.inputs
        read = partial(self._read, name, stack, tensor_at(owner_of(matrix)))
        if rounding and name in self._arithmetic.integer_weights and x.dtype == np.float32:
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

    def _read(self, name: str, matrix: Tensor, owner: Tensor, start: int, count: int) -> np.ndarray:
        rows = _rows(matrix, start, count)
        if name in self._substitutes and (matrix.ne[0], matrix.nb[1]) == (owner.ne[0], owner.nb[1]):
            self._substitutes[name].overwrite((start - owner.data) // owner.nb[1], rows)
        elif name.endswith(".lora_b") and name.removesuffix(".lora_b") in self._substitutes:
            rows.fill(0)
        return self._roundings[name].apply(rows) if name in self._roundings else rows

    def _product(self, x: np.ndarray, matrix: Tensor, start: int, read: Read) -> np.ndarray:
        columns, height = matrix.ne[:2]
        product, step = np.empty((height, len(x)), np.float32), max(_WEIGHTS_AT_A_TIME // columns, _LEAST_ROWS)
        transposed = np.ascontiguousarray(x.T)

        def fill(first: int) -> None:
            rows = read(start + first * matrix.nb[1], min(step, height - first))
            np.matmul(rows, transposed, out=product[first : first + step])

        list((self._pool.map if height > step else map)(fill, range(0, height, step)))
        return product.T


@contextmanager
def open_products(
    roundings: Mapping[str, Rounding], substitutes: Mapping[str, Substitute], arithmetic: Arithmetic
) -> Iterator[Products]:
    """Unpacking takes as long as multiplying, so each thread does both, and BLAS starts none of its own."""
    with threadpool_limits(1, "blas"), ThreadPoolExecutor(usable_cores()) as pool:
        yield Products(roundings, substitutes, arithmetic, pool)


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
