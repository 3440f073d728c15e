"""ggml's tensor types, as the library itself describes them."""

import ctypes
import struct
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

from gguf2ir.ggml.abi import GgufInitParams, base

F32, F16, Q8_0, Q6_K, I32 = 0, 1, 8, 14, 26  # GGUF files hold these ids, so they never change.
_SILENCE = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)(lambda *_: None)


@dataclass(frozen=True)
class TypeTraits:
    name: str  # such as "Q4_K"
    block_size: int
    block_bytes: int
    to_float: Callable[[int, int, int], None] | None  # from an address of blocks to one of so many f32 values


@cache
def type_traits(type_id: int) -> TypeTraits:
    """For an id that ggml has given, or that `is_known`."""
    traits = base().ggml_get_type_traits(type_id).contents
    return TypeTraits(traits.type_name.decode().upper(), traits.blck_size, traits.type_size, traits.to_float or None)


@cache
def is_known(type_id: int) -> bool:
    """ggml exports no count of its types, and reads past its table for a larger id. Its GGUF reader does check."""
    one_empty_tensor = struct.pack("<4sIQQ Q1sIQIQ7x", b"GGUF", 3, 1, 0, 1, b"x", 1, 0, type_id, 0)
    library, logger, logger_data = base(), ctypes.c_void_p(), ctypes.c_void_p()
    library.ggml_log_get(ctypes.byref(logger), ctypes.byref(logger_data))
    library.ggml_log_set(_SILENCE, None)
    header = library.gguf_init_from_buffer(one_empty_tensor, len(one_empty_tensor), GgufInitParams(True, None))
    library.ggml_log_set(logger, logger_data)
    library.gguf_free(header)
    return header is not None
