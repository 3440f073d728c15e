"""Run llama.cpp with LoRA adapters applied, as the reference for an export that has them merged."""

import ctypes
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from gguf2ir.errors import OptionError

if TYPE_CHECKING:
    from gguf2ir.llama.session import Session


def load_adapters(session: "Session", adapters: Sequence[tuple[str, float]]) -> None:
    """Load adapters, given as paths and scales, for `apply_adapters`. Tracing stays on the bare model."""
    import llama_cpp as ll

    loaded = []
    for path, scale in adapters:
        handle = ll.llama_adapter_lora_init(session.model, os.fsencode(path))
        if not handle:
            raise OptionError(f"llama.cpp cannot load the adapter {path}: {session.first_error()}.")
        loaded.append((handle, scale))
    session.kept["adapters"] = loaded


def apply_adapters(session: "Session", context: Any) -> None:
    """Make a new context use the loaded adapters, if there are any."""
    import llama_cpp as ll

    if loaded := session.kept.get("adapters"):
        handles, scales = zip(*loaded, strict=True)
        count = len(loaded)
        handle_array = (ll.llama_adapter_lora_p_ctypes * count)(*handles)
        if ll.llama_set_adapters_lora(context, handle_array, count, (ctypes.c_float * count)(*scales)):
            raise OptionError(f"llama.cpp cannot apply the adapters: {session.first_error()}.")
