"""A projector loaded by libmtmd, llama.cpp's library for images. Only the child process imports this."""

import ctypes
import os
from contextlib import ExitStack, nullcontext
from typing import Any, Self

import llama_cpp as ll
import llama_cpp.mtmd_cpp as mtmd
import numpy as np

from gguf2ir.errors import SourceError, UnsupportedModelError
from gguf2ir.ggml.callback import EvalCallback
from gguf2ir.llama.session import Session
from gguf2ir.system.resources import physical_cores


class Mtmd:
    """`handle` is libmtmd's. It reads the whole file into memory, so close it soon."""

    def __init__(
        self,
        session: Session,
        path: str | os.PathLike[str],
        callback: EvalCallback | None = None,
        *,
        threads: int = 0,
        flash_attention: bool = True,
    ) -> None:
        self._session, self._callback, self._owned = session, callback, ExitStack()
        params = mtmd.mtmd_context_params_default()
        params.use_gpu = params.warmup = params.print_timings = False
        params.n_threads = threads or physical_cores()
        params.flash_attn_type = (
            ll.LLAMA_FLASH_ATTN_TYPE_ENABLED if flash_attention else ll.LLAMA_FLASH_ATTN_TYPE_DISABLED
        )
        params.image_min_tokens, params.image_max_tokens = 1, 2**14  # so that it resizes no image of whole tokens
        if callback:
            params.cb_eval = callback.function
        mtmd.mtmd_helper_log_set(session.log_callback, ctypes.c_void_p(0))
        session.forget_errors()
        self.handle: Any = mtmd.mtmd_init_from_file(os.fsencode(path), session.model, params)
        if not self.handle:
            raise SourceError(
                f"llama.cpp cannot load the projector ({session.first_error()}); "
                "check that it belongs to this model, and download or convert it again."
            )
        self._owned.callback(mtmd.mtmd_free, self.handle)

    def chunk(self, pixels: np.ndarray) -> Any:
        """The chunk for RGB bytes [height, width, 3]. Where libmtmd adds tiles, it is that of the whole image."""
        pixels = np.ascontiguousarray(pixels, np.uint8)
        data = pixels.ctypes.data_as(ctypes.POINTER(ctypes.c_uint8))
        bitmap, chunks = mtmd.mtmd_bitmap_init(pixels.shape[1], pixels.shape[0], data), mtmd.mtmd_input_chunks_init()
        self._owned.callback(mtmd.mtmd_bitmap_free, bitmap)
        self._owned.callback(mtmd.mtmd_input_chunks_free, chunks)
        marker = mtmd.mtmd_default_marker()
        text, bitmaps = mtmd.mtmd_input_text(marker, len(marker), False, True), (mtmd.mtmd_bitmap_p_ctypes * 1)(bitmap)
        self._require(mtmd.mtmd_tokenize(self.handle, chunks, ctypes.pointer(text), bitmaps, 1))
        every = (mtmd.mtmd_input_chunks_get(chunks, index) for index in range(mtmd.mtmd_input_chunks_size(chunks)))
        return [each for each in every if mtmd.mtmd_input_chunk_get_type(each) == mtmd.MTMD_INPUT_CHUNK_TYPE_IMAGE][-1]

    def encode(self, chunk: Any) -> np.ndarray:
        """[tokens, width]. Deepstack features follow the embedding in each row."""
        with self._callback.watching() if self._callback else nullcontext():
            status = mtmd.mtmd_encode_chunk(self.handle, chunk)
        self._require(status)
        shape = mtmd.mtmd_input_chunk_get_n_tokens(chunk), ll.llama_model_n_embd_inp(self._session.model)
        return np.ctypeslib.as_array(mtmd.mtmd_get_output_embd(self.handle), shape).copy()

    def close(self) -> None:
        self._owned.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _require(self, status: int) -> None:
        if status:
            raise UnsupportedModelError(f"llama.cpp cannot encode an image: {self._session.first_error()}.")
