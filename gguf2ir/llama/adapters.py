"""Run llama.cpp with LoRA adapters applied, as the reference for an export that has them merged."""

import ctypes
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from gguf2ir.errors import OptionError
from gguf2ir.llama import ggml

if TYPE_CHECKING:
    from gguf2ir.llama.session import Session


def load_adapters(session: "Session", adapters: Sequence[tuple[str, float]]) -> set[str]:
    """Load adapters, given as paths and scales, for `apply_adapters`. Returns the tensors that they then change.

    Tracing stays on the bare model.
    """
    import llama_cpp as ll

    loaded = []
    for path, scale in adapters:
        handle = ll.llama_adapter_lora_init(session.model, os.fsencode(path))
        if not handle:
            raise OptionError(f"llama.cpp cannot load the adapter {path}: {session.first_error()}.")
        loaded.append((handle, scale))
    session.kept["adapters"] = loaded
    return _adapted_tensors(session)


def apply_adapters(session: "Session", context: Any) -> None:
    """Make a new context use the loaded adapters, if there are any."""
    import llama_cpp as ll

    if loaded := session.kept.get("adapters"):
        handles, scales = zip(*loaded, strict=True)
        count = len(loaded)
        handle_array = (ll.llama_adapter_lora_p_ctypes * count)(*handles)
        if ll.llama_set_adapters_lora(context, handle_array, count, (ctypes.c_float * count)(*scales)):
            raise OptionError(f"llama.cpp cannot apply the adapters: {session.first_error()}.")


def _adapted_tensors(session: "Session") -> set[str]:
    """Some architectures multiply some matrices without looking for an adapter. Only the graph shows which."""
    import llama_cpp as ll

    from gguf2ir.llama.compute import decode

    operands: set[str] = set()

    @ll.ggml_backend_sched_eval_callback  # type: ignore[untyped-decorator]
    def see_node(address: int, _ask: bool, _user_data: object) -> bool:
        node = ggml.Tensor.from_address(address)
        node.flags &= ~ggml.FLAG_COMPUTE
        if node.src[0]:
            operands.add(ggml.name_of(node.src[0]))
        return False

    params = ll.llama_context_default_params()
    params.n_ctx, params.n_batch, params.n_ubatch, params.cb_eval = 256, 16, 16, see_node
    with session.context(params) as context:
        apply_adapters(session, context)
        decode(session, context, np.zeros((1, 2), np.int32), 0)
    return {name.removesuffix(".lora_a") for name in operands if name.endswith(".lora_a")}
