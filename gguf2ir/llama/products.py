"""Takes the products with weights out of llama.cpp's hands, and computes them in f32. Runs in the child process.

ggml rounds the activations of such a product to the weights' own precision, often 8 bits, and that noise would hide a
small fault. The graph itself remains llama.cpp's.
"""

import ctypes
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import llama_cpp as ll
import numpy as np
from threadpoolctl import threadpool_limits

from gguf2ir.cores import usable_cores
from gguf2ir.llama import ggml
from gguf2ir.llama.reference import Substitute
from gguf2ir.llama.rounding import Arithmetic, Rounding

_WEIGHTS_AT_A_TIME = 1 << 18  # as many as stay in a core's cache
_LEAST_ROWS = 128  # Fewer would make BLAS spend its time on arranging the activations.
_ToFloat = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)
_at = ggml.Tensor.from_address
Read = Callable[[int, int], np.ndarray]  # from an address and a count to that many rows


def weight_of(node: int) -> str | None:
    """The name of the matrix that a node multiplies with or looks rows up in, if it does either."""
    if ggml.op_name(node) not in ("MUL_MAT", "MUL_MAT_ID", "GET_ROWS"):
        return None
    owner = ggml.owner_of(_at(node).src[0])
    name = ggml.name_of(owner)
    return name if not _at(owner).op and name.endswith((".weight", ".lora_a", ".lora_b")) else None


def view(address: int) -> np.ndarray:
    """An f32 or i32 tensor's memory, with four axes in NumPy's order."""
    tensor = _at(address)
    span = 4 + sum((size - 1) * stride for size, stride in zip(tensor.ne, tensor.nb, strict=True))
    element = np.int32 if tensor.type == ll.GGML_TYPE_I32 else np.float32
    memory = memoryview((ctypes.c_char * span).from_address(tensor.data))
    return np.ndarray(tensor.ne[::-1], element, memory, 0, tensor.nb[::-1])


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
        if not (name := weight_of(node)) or 0 in _at(node).ne:
            return False
        matrix, operand = map(_at, _at(node).src[:2])
        if ggml.op_name(node) == "GET_ROWS":
            return (name in self._roundings or name in self._substitutes) and _at(node).type == ll.GGML_TYPE_F32
        return operand.type == ll.GGML_TYPE_F32 and (matrix.type != ll.GGML_TYPE_F32 or matrix.nb[0] == 4)

    def compute(self, node: int) -> None:
        matrix, operand, choices = _at(node).src[:3]
        x, result, stack = view(operand), view(node), _at(matrix)
        name, rounding = weight_of(node) or "", self._arithmetic.inputs
        read = partial(self._read, name, stack, _at(ggml.owner_of(matrix)))
        if rounding and name in self._arithmetic.integer_weights and x.dtype == np.float32:
            x = rounding.apply(x.copy().reshape(-1, x.shape[-1])).reshape(x.shape)
        match ggml.op_name(node):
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
                experts = view(choices)[0, 0]
                for expert in np.unique(experts).tolist():
                    tokens, slots = np.nonzero(experts == expert)
                    chosen, start = x[0, tokens, slots % x.shape[2]], stack.data + expert * stack.nb[2]
                    result[0, tokens, slots] = self._product(chosen, stack, start, read)

    def _read(self, name: str, matrix: ggml.Tensor, owner: ggml.Tensor, start: int, count: int) -> np.ndarray:
        rows = _rows(matrix, start, count)
        if name in self._substitutes and (matrix.ne[0], matrix.nb[1]) == (owner.ne[0], owner.nb[1]):
            self._substitutes[name].overwrite((start - owner.data) // owner.nb[1], rows)
        elif name.endswith(".lora_b") and name.removesuffix(".lora_b") in self._substitutes:
            rows.fill(0)
        return self._roundings[name].apply(rows) if name in self._roundings else rows

    def _product(self, x: np.ndarray, matrix: ggml.Tensor, start: int, read: Read) -> np.ndarray:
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


def _rows(matrix: ggml.Tensor, start: int, count: int) -> np.ndarray:
    """`count` rows from the address `start` on, unpacked by ggml itself."""
    traits = ggml.base().ggml_get_type_traits(matrix.type).contents
    rows = np.empty((count, matrix.ne[0]), np.float32)
    is_packed = matrix.nb[1] == matrix.ne[0] // traits.blck_size * traits.type_size
    for number, run in enumerate([rows] if is_packed else rows):
        if matrix.type == ll.GGML_TYPE_F32:
            ctypes.memmove(run.ctypes.data, start + number * matrix.nb[1], run.nbytes)
        else:
            _ToFloat(traits.to_float)(start + number * matrix.nb[1], run.ctypes.data, run.size)
    return rows
