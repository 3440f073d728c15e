"""`python trial.py FOLDER` fails unless the llama.cpp libraries in FOLDER load and multiply on this processor.

Loading is not enough: an instruction that the processor lacks may be in one type's kernel alone.
"""

import ctypes
import os
import sys
from collections.abc import Callable
from ctypes import c_float, c_int, c_int64, c_void_p
from pathlib import Path
from typing import Any

_TYPES = {"F32": 0, "F16": 1, "Q4_0": 2, "Q8_0": 8, "Q4_K": 12, "Q6_K": 14, "IQ4_NL": 20, "BF16": 30}
_WIDTH, _ROWS = 256, 64


class _InitParams(ctypes.Structure):
    _fields_ = (("size", ctypes.c_size_t), ("buffer", c_void_p), ("no_alloc", ctypes.c_bool))


def multiply_ones(base: ctypes.CDLL, cpu: ctypes.CDLL, kind: int, tokens: int) -> float:
    """An element of the product of two matrices of ones."""
    context = _pointer(base.ggml_init, _InitParams(1 << 22, None, False))

    def ones(kind: int, rows: int) -> c_void_p:
        matrix = _pointer(base.ggml_new_tensor_2d, context, kind, c_int64(_WIDTH), c_int64(rows))
        values, data = (c_float * (_WIDTH * rows))(*[1.0] * (_WIDTH * rows)), _pointer(base.ggml_get_data, matrix)
        base.ggml_quantize_chunk(kind, values, data, c_int64(0), c_int64(rows), c_int64(_WIDTH), None)
        return matrix

    product = _pointer(base.ggml_mul_mat, context, ones(kind, _ROWS), ones(_TYPES["F32"], tokens))
    graph = _pointer(base.ggml_new_graph, context)
    base.ggml_build_forward_expand(graph, product)
    cpu.ggml_graph_compute_with_ctx(context, graph, c_int(1))
    return ctypes.cast(_pointer(base.ggml_get_data, product), ctypes.POINTER(c_float))[0]


def _pointer(function: Callable[..., Any], *arguments: object) -> c_void_p:
    function.restype = c_void_p  # type: ignore[attr-defined]
    return c_void_p(function(*arguments))


def main(folder: Path) -> None:
    suffix = {"win32": ".dll", "darwin": ".dylib"}.get(sys.platform, ".so")
    names = ("ggml-base", "ggml-cpu", "llama", "mtmd")
    base, cpu, *_ = (ctypes.CDLL(os.fspath(next(folder.glob(f"*{name}{suffix}")))) for name in names)
    for name, kind in _TYPES.items():
        for tokens in (1, 64):  # Prompts have kernels of their own.
            if not abs(multiply_ones(base, cpu, kind, tokens) / _WIDTH - 1) < 0.02:
                sys.exit(f"The product of {name} matrices is wrong.")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
