"""ggml's structures and functions, from the library in llama-cpp-python. A tensor is known by its address.

The library is loaded without importing `llama_cpp`, which only the child process needs.
"""

import ctypes
import importlib.util
import os
import sys
from functools import cache
from pathlib import Path
from typing import Any

from gguf2ir.errors import InstallationError

FLAG_INPUT, FLAG_OUTPUT, FLAG_COMPUTE = 1, 2, 16
VIEW_OPS = frozenset({"NONE", "VIEW", "RESHAPE", "PERMUTE", "TRANSPOSE"})  # These compute nothing.


class Tensor(ctypes.Structure):
    """`struct ggml_tensor`. Sizes (`ne`) and byte strides (`nb`) run from the innermost axis outwards."""

    _fields_ = (
        ("type", ctypes.c_int),
        ("buffer", ctypes.c_void_p),
        ("ne", ctypes.c_int64 * 4),
        ("nb", ctypes.c_size_t * 4),
        ("op", ctypes.c_int),
        ("op_params", ctypes.c_int32 * 16),
        ("flags", ctypes.c_int32),
        ("src", ctypes.c_void_p * 10),
        ("view_src", ctypes.c_void_p),
        ("view_offs", ctypes.c_size_t),
        ("data", ctypes.c_void_p),
        ("name", ctypes.c_char * 64),
        ("extra", ctypes.c_void_p),
        ("padding", ctypes.c_char * 8),
    )


class InitParams(ctypes.Structure):
    _fields_ = (("mem_size", ctypes.c_size_t), ("mem_buffer", ctypes.c_void_p), ("no_alloc", ctypes.c_bool))


class GgufInitParams(ctypes.Structure):
    _fields_ = (("no_alloc", ctypes.c_bool), ("ctx", ctypes.c_void_p))


class _TypeTraits(ctypes.Structure):
    _fields_ = (
        ("type_name", ctypes.c_char_p),
        ("blck_size", ctypes.c_int64),
        ("blck_size_interleave", ctypes.c_int64),
        ("type_size", ctypes.c_size_t),
        ("is_quantized", ctypes.c_bool),
        ("to_float", ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)),
        ("from_float_ref", ctypes.c_void_p),
    )


_POINTER, _SIZE, _COUNT = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int64
_FUNCTIONS: dict[str, tuple[Any, list[Any]]] = {  # the result, and the arguments
    "ggml_init": (_POINTER, [InitParams]),
    "ggml_free": (None, [_POINTER]),
    "ggml_log_get": (None, [_POINTER, _POINTER]),
    "ggml_log_set": (None, [_POINTER, _POINTER]),
    "ggml_new_tensor_2d": (_POINTER, [_POINTER, ctypes.c_int, _COUNT, _COUNT]),
    "ggml_view_1d": (_POINTER, [_POINTER, _POINTER, _COUNT, _SIZE]),
    "ggml_set_name": (_POINTER, [_POINTER, ctypes.c_char_p]),
    "ggml_op_desc": (ctypes.c_char_p, [_POINTER]),
    "ggml_nbytes": (_SIZE, [_POINTER]),
    "ggml_get_type_traits": (ctypes.POINTER(_TypeTraits), [ctypes.c_int]),
    "ggml_quantize_chunk": (_SIZE, [ctypes.c_int, _POINTER, _POINTER, _COUNT, _COUNT, _COUNT, _POINTER]),
    "ggml_graph_overhead_custom": (_SIZE, [_SIZE, ctypes.c_bool]),
    "ggml_new_graph_custom": (_POINTER, [_POINTER, _SIZE, ctypes.c_bool]),
    "ggml_graph_clear": (None, [_POINTER]),
    "ggml_graph_add_node": (None, [_POINTER, _POINTER]),
    "ggml_backend_dev_init": (_POINTER, [_POINTER, ctypes.c_char_p]),
    "ggml_backend_dev_backend_reg": (_POINTER, [_POINTER]),
    "ggml_backend_reg_get_proc_address": (_POINTER, [_POINTER, ctypes.c_char_p]),
    "ggml_backend_graph_compute": (ctypes.c_int, [_POINTER, _POINTER]),
    "ggml_backend_free": (None, [_POINTER]),
    "gguf_init_from_buffer": (_POINTER, [ctypes.c_char_p, _SIZE, GgufInitParams]),
    "gguf_free": (None, [_POINTER]),
}


def load_library(name: str) -> ctypes.CDLL:
    """One of those that llama-cpp-python brings, such as "ggml-base"."""
    package = importlib.util.find_spec("llama_cpp")
    if package is None or package.origin is None:
        raise InstallationError("llama-cpp-python is not installed; run `pip install llama-cpp-python`.")
    folder = Path(os.environ.get("LLAMA_CPP_LIB_PATH") or Path(package.origin).with_name("lib"))
    file_name = name + {"win32": ".dll", "darwin": ".dylib"}.get(sys.platform, ".so")
    try:
        return ctypes.CDLL(str(next(folder.glob(f"*{file_name}"), folder / file_name)))
    except OSError as error:
        raise InstallationError(f"Cannot load ggml ({error}); reinstall llama-cpp-python.") from error


@cache
def base() -> ctypes.CDLL:
    """The `ggml-base` library, after a check that its tensors look as this module expects."""
    library = load_library("ggml-base")
    for name, (result, arguments) in _FUNCTIONS.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    _check_tensor_layout(library)
    return library


def _check_tensor_layout(library: ctypes.CDLL) -> None:
    context = library.ggml_init(InitParams(1 << 16, None, False))
    matrix = library.ggml_new_tensor_2d(context, 0, 3, 5)
    view = tensor_at(library.ggml_set_name(library.ggml_view_1d(context, matrix, 2, 8), b"probe"))
    seen = (tuple(view.ne), view.nb[1], view.op_params[0], view.src[0], view.view_src, view.view_offs, view.name)
    library.ggml_free(context)
    if seen != ((2, 1, 1, 1), 8, 8, matrix, matrix, 8, b"probe"):
        raise InstallationError(
            "This llama-cpp-python lays out its tensors in a way that gguf2ir does not know; "
            "install the version that gguf2ir asks for."
        )


tensor_at = Tensor.from_address


def owner_of(tensor: int) -> int:
    """The tensor whose memory this one is a view of, or else itself."""
    return tensor_at(tensor).view_src or tensor


def sources_of(node: int) -> list[int]:
    return [source for source in tensor_at(node).src if source]


def name_of(tensor: int) -> str:
    return tensor_at(tensor).name.decode(errors="replace")


def op_name(tensor: int) -> str:
    """Unary and gated ops go by their own names ("SILU", "SWIGLU")."""
    return str(base().ggml_op_desc(tensor).decode())
