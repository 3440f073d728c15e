"""A model loaded by llama.cpp. Only the child process makes one."""

import ctypes
import os
import re
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import llama_cpp as ll

from gguf2ir.errors import Gguf2irError, SourceError, UnsupportedModelError

_LOG_ERROR = 4


class Session:
    """`model` and `vocab` are llama.cpp's handles. `kept` holds whatever a caller wants to find again later."""

    def __init__(self, paths: Sequence[str], vocab_only: bool = False) -> None:
        self.kept: dict[str, Any] = {}
        self._errors: deque[str] = deque(maxlen=8)
        self._log_callback = ll.llama_log_callback(self._log)
        ll.llama_log_set(self._log_callback, ctypes.c_void_p(0))
        ll.llama_backend_init()

        params = ll.llama_model_default_params()
        self._no_devices = (ctypes.c_void_p * 1)()
        params.devices = ctypes.cast(self._no_devices, ctypes.c_void_p)
        params.n_gpu_layers = 0
        params.use_extra_bufts = False  # Repacking would copy the weights into memory.
        params.vocab_only = vocab_only
        names = (ctypes.c_char_p * len(paths))(*map(os.fsencode, paths))
        model = ll.llama_model_load_from_splits(names, len(paths), params)
        if not model:
            raise self._load_failure()
        self.model: Any = model
        self.vocab: Any = ll.llama_model_get_vocab(model)

    @contextmanager
    def context(self, params: Any) -> Iterator[Any]:
        """A llama.cpp context made from `llama_context_params`, freed on leaving."""
        self._errors.clear()
        context = ll.llama_init_from_model(self.model, params)
        if not context:
            raise UnsupportedModelError(f"llama.cpp cannot run this model on its own: {self.first_error()}.")
        try:
            yield context
        finally:
            ll.llama_free(context)

    def first_error(self) -> str:
        """The first error that llama.cpp logged, which is the cause; those after it only pass it on."""
        if not self._errors:
            return "it gave no reason"
        return re.sub(r"^(\w+: )?(error loading model: )?", "", self._errors[0]).rstrip(".")

    def _log(self, level: int, text: bytes, _user_data: object) -> None:
        if level == _LOG_ERROR:
            self._errors.append(" ".join(text.decode(errors="replace").split()))

    def _load_failure(self) -> Gguf2irError:
        cause = self.first_error()
        if re.search(r"unknown (model architecture|pre-tokenizer|tokenizer)", cause):
            return UnsupportedModelError(
                f"llama-cpp-python {ll.__version__} does not know this model ({cause}); "
                "upgrade gguf2ir, which brings a newer llama-cpp-python."
            )
        return SourceError(
            f"llama.cpp cannot load this model ({cause}); check that the file is a whole model, "
            "and download or convert it again."
        )
