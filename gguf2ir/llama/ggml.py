"""ggml's base library, as shipped in llama-cpp-python: its tensor struct and its table of types.

It is loaded without importing `llama_cpp`, which only the child process needs.
"""

import ctypes
import importlib.util
import os
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from gguf2ir.errors import InstallationError

FLAG_INPUT, FLAG_OUTPUT, FLAG_COMPUTE = 1, 2, 16
MAX_SOURCES = 10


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
        ("src", ctypes.c_void_p * MAX_SOURCES),
        ("view_src", ctypes.c_void_p),
        ("view_offs", ctypes.c_size_t),
        ("data", ctypes.c_void_p),
        ("name", ctypes.c_char * 64),
        ("extra", ctypes.c_void_p),
        ("padding", ctypes.c_char * 8),
    )


class RawTypeTraits(ctypes.Structure):
    """`struct ggml_type_traits`."""

    _fields_ = (
        ("type_name", ctypes.c_char_p),
        ("blck_size", ctypes.c_int64),
        ("blck_size_interleave", ctypes.c_int64),
        ("type_size", ctypes.c_size_t),
        ("is_quantized", ctypes.c_bool),
        ("to_float", ctypes.c_void_p),
        ("from_float_ref", ctypes.c_void_p),
    )


class InitParams(ctypes.Structure):
    _fields_ = (("mem_size", ctypes.c_size_t), ("mem_buffer", ctypes.c_void_p), ("no_alloc", ctypes.c_bool))


@dataclass(frozen=True)
class TypeTraits:
    name: str
    block_size: int
    block_bytes: int


# ggml does not export its number of types and reads past its table for a larger id.
# This is the count of the oldest supported release; later ones only add to it.
TYPE_COUNT = 44


def library_folder() -> Path:
    package = importlib.util.find_spec("llama_cpp")
    if package is None or package.origin is None:
        raise InstallationError("llama-cpp-python is not installed; run `pip install llama-cpp-python`.")
    return Path(os.environ.get("LLAMA_CPP_LIB_PATH") or Path(package.origin).with_name("lib"))


@cache
def base() -> ctypes.CDLL:
    """The `ggml-base` library, after a check that its tensors look as this module expects."""
    folder = library_folder()
    suffix = {"win32": ".dll", "darwin": ".dylib"}.get(sys.platform, ".so")
    try:
        library = ctypes.CDLL(str(next(folder.glob(f"*ggml-base{suffix}"), folder / f"ggml-base{suffix}")))
    except OSError as error:
        raise InstallationError(f"Cannot load ggml ({error}); reinstall llama-cpp-python.") from error
    pointer, size = ctypes.c_void_p, ctypes.c_int64
    for name, result, arguments in (
        ("ggml_init", pointer, [InitParams]),
        ("ggml_free", None, [pointer]),
        ("ggml_new_tensor_2d", pointer, [pointer, ctypes.c_int, size, size]),
        ("ggml_view_1d", pointer, [pointer, pointer, size, ctypes.c_size_t]),
        ("ggml_set_name", pointer, [pointer, ctypes.c_char_p]),
        ("ggml_op_desc", ctypes.c_char_p, [pointer]),
        ("ggml_get_type_traits", ctypes.POINTER(RawTypeTraits), [ctypes.c_int]),
    ):
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    _check_tensor_layout(library)
    return library


def _check_tensor_layout(library: ctypes.CDLL) -> None:
    context = library.ggml_init(InitParams(1 << 16, None, False))
    matrix = library.ggml_new_tensor_2d(context, 0, 3, 5)
    view = Tensor.from_address(library.ggml_set_name(library.ggml_view_1d(context, matrix, 2, 8), b"probe"))
    seen = (tuple(view.ne), view.nb[1], view.op_params[0], view.src[0], view.view_src, view.view_offs, view.name)
    library.ggml_free(context)
    if seen != ((2, 1, 1, 1), 8, 8, matrix, matrix, 8, b"probe"):
        raise InstallationError(
            "This llama-cpp-python lays out its tensors in a way that gguf2ir does not know; "
            "install the version that gguf2ir asks for."
        )


@cache
def type_traits(type_id: int) -> TypeTraits | None:
    """The name ("Q4_K") and block geometry of a tensor type, or None if this ggml has no such type."""
    if not 0 <= type_id < TYPE_COUNT:
        return None
    traits = base().ggml_get_type_traits(type_id).contents
    if not traits.blck_size:
        return None
    return TypeTraits(traits.type_name.decode().upper(), traits.blck_size, traits.type_size)


def owner_of(tensor: int) -> int:
    """The tensor whose memory this one is a view of, or else itself."""
    return Tensor.from_address(tensor).view_src or tensor


def name_of(tensor: int) -> str:
    return Tensor.from_address(tensor).name.decode(errors="replace")


def op_name(address: int) -> str:
    """The op of the tensor at `address`; unary and gated ops go by their own names ("SILU", "SWIGLU")."""
    return str(base().ggml_op_desc(address).decode())
