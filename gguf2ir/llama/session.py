"""A model loaded by llama.cpp, and its contexts. Only the child process imports this."""

import ctypes
import os
import re
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import llama_cpp as ll
import numpy as np

from gguf2ir.errors import Gguf2irError, OptionError, SourceError, UnsupportedModelError
from gguf2ir.ggml.abi import name_of, tensor_at
from gguf2ir.ggml.callback import EvalCallback, NodeLister
from gguf2ir.llama.facts import SUPPRESSION, ModelFacts
from gguf2ir.system.resources import physical_cores

_LOG_WARNING, _LOG_ERROR = 3, 4
# Its other warnings are about speed, or about faults in the file that it mends.
_ABOUT_QUALITY = re.compile(r"suboptimal|degraded|bad special token|token (is )?missing in vocab|reconvert|not valid")
_NO_PRE_TOKENIZER = (
    "This BPE vocabulary does not name its pre-tokenizer (tokenizer.ggml.pre), so the default is used, and llama.cpp "
    "warns that the quality of answers will be degraded; convert the model again, or pass --tokenizer DIR_OR_REPO."
)


class Session:
    """`model` and `vocab` are llama.cpp's handles. `kept` holds whatever a caller wants to find again later."""

    def __init__(self, paths: Sequence[str], vocab_only: bool = False, load_mtp: bool = False) -> None:
        self.kept: dict[str, Any] = {}
        self._adapters: list[tuple[Any, float]] = []
        self._errors: deque[str] = deque(maxlen=8)
        self._notices: dict[str, None] = {}
        self.log_callback = ll.llama_log_callback(self._log)
        ll.llama_log_set(self.log_callback, ctypes.c_void_p(0))
        ll.llama_backend_init()

        params = ll.llama_model_default_params()
        self._no_devices = (ctypes.c_void_p * 1)()
        params.devices = ctypes.cast(self._no_devices, ctypes.c_void_p)
        params.n_gpu_layers = 0
        params.use_extra_bufts = False  # Repacking would copy the weights into memory.
        params.vocab_only, params.load_mtp = vocab_only, load_mtp
        names = (ctypes.c_char_p * len(paths))(*map(os.fsencode, paths))
        model = ll.llama_model_load_from_splits(names, len(paths), params)
        if not model:
            raise self._load_failure()
        self.model: Any = model
        self.vocab: Any = ll.llama_model_get_vocab(model)

    def facts(self) -> ModelFacts:
        return ModelFacts(
            window=ll.llama_model_n_swa(self.model),
            vocabulary_size=ll.llama_vocab_n_tokens(self.vocab),
            has_encoder_and_decoder=ll.llama_model_has_encoder(self.model) and ll.llama_model_has_decoder(self.model),
            is_diffusion=ll.llama_model_is_diffusion(self.model),
            notices=tuple(self._notices),
        )

    @contextmanager
    def context(
        self, callback: EvalCallback | None = None, *, threads: int = 0, adapted: bool = True, **settings: Any
    ) -> Iterator["Context"]:
        """`settings` are fields of `llama_context_params`. Unless `adapted`, the loaded adapters are left out."""
        params = ll.llama_context_default_params()
        params.n_threads = params.n_threads_batch = threads or physical_cores()
        if callback:
            params.cb_eval = callback.function
        for name, value in settings.items():
            getattr(params, name)  # ctypes would take a misspelt name too.
            setattr(params, name, value)
        self.forget_errors()
        handle = ll.llama_init_from_model(self.model, params)
        if not handle:
            raise UnsupportedModelError(f"llama.cpp cannot run this model on its own: {self.first_error()}.")
        try:
            if adapted and self._adapters:
                self._apply_adapters(handle)
            yield Context(self, handle, callback)
        finally:
            ll.llama_free(handle)

    def load_adapters(self, adapters: Sequence[tuple[str, float]]) -> set[str]:
        """Load LoRA adapters, given as paths and scales, for later contexts. Returns the tensors that they change."""
        self._adapters = []
        for path, scale in adapters:
            handle = ll.llama_adapter_lora_init(self.model, os.fsencode(path))
            if not handle:
                raise OptionError(f"llama.cpp cannot load the adapter {path}: {self.first_error()}.")
            self._adapters.append((handle, scale))
        # Some architectures multiply some matrices without looking for an adapter. Only the graph shows which.
        with self.context(lister := NodeLister(), threads=1, n_ctx=256, n_batch=16, n_ubatch=16) as context:
            context.decode(np.zeros((1, 2), np.int32))
            operands = {name_of(operand) for node in lister.nodes if (operand := tensor_at(node).src[0])}
        return {name.removesuffix(".lora_a") for name in operands if name.endswith(".lora_a")}

    def forget_errors(self) -> None:
        self._errors.clear()

    def first_error(self) -> str:
        """The first error that llama.cpp logged, which is the cause; those after it only pass it on."""
        if not self._errors:
            return "it gave no reason"
        return re.sub(r"^(\w+: )?(error loading model: )?", "", self._errors[0]).rstrip(".")

    def _apply_adapters(self, context: Any) -> None:
        handles, scales = zip(*self._adapters, strict=True)
        count = len(handles)
        handle_array = (ll.llama_adapter_lora_p_ctypes * count)(*handles)
        if ll.llama_set_adapters_lora(context, handle_array, count, (ctypes.c_float * count)(*scales)):
            raise OptionError(f"llama.cpp cannot apply the adapters: {self.first_error()}.")

    def _log(self, level: int, text: bytes, _user_data: object) -> None:
        if level not in (_LOG_WARNING, _LOG_ERROR):
            return
        line = " ".join(text.decode(errors="replace").split())
        if level == _LOG_ERROR:
            self._errors.append(line)
        elif "missing pre-tokenizer type" in line:  # A banner of several lines follows.
            self._notices[_NO_PRE_TOKENIZER] = None
        elif _ABOUT_QUALITY.search(line):
            self._notices[f"llama.cpp warns: {line.split(': ', 1)[-1].rstrip('.!')}."] = None

    def _load_failure(self) -> Gguf2irError:
        cause = self.first_error()
        if re.search(r"unknown (model architecture|pre-tokenizer|tokenizer)", cause):
            return UnsupportedModelError(
                f"llama-cpp-python {ll.__version__} does not know this model ({cause})",
                "upgrade gguf2ir, which brings a newer llama-cpp-python",
            )
        return SourceError(
            f"llama.cpp cannot load this model ({cause})",
            "check that the file is a whole model, and download or convert it again",
        )


class Context:
    """`handle` is llama.cpp's, and so is `memory`, the cache, which an encoder lacks."""

    def __init__(self, session: Session, handle: Any, callback: EvalCallback | None) -> None:
        self.handle = handle
        self.memory = ll.llama_get_memory(handle)
        self._session, self._callback = session, callback

    def decode(self, tokens: np.ndarray, start: int = 0, first_sequence: int = 0) -> None:
        """Run `tokens`, [sequences, length], from position `start` on, with an output for each."""
        batch = ll.llama_batch_init(tokens.size, 0, 1)
        batch.n_tokens = tokens.size
        for index, ((sequence, offset), token) in enumerate(np.ndenumerate(tokens)):
            batch.token[index], batch.pos[index], batch.logits[index] = int(token), start + offset, 1
            batch.n_seq_id[index], batch.seq_id[index][0] = 1, first_sequence + sequence
        self._run(batch, "text")

    def decode_embeddings(self, rows: np.ndarray, positions: np.ndarray) -> None:
        """Run f32 `rows`, [length, width], as sequence 0. Of `positions`, [4, length], only M-RoPE reads all four."""
        batch = ll.llama_batch_init(positions.size, rows.shape[1], 1)
        batch.n_tokens = len(rows)
        np.ctypeslib.as_array(batch.embd, rows.shape)[...] = rows
        np.ctypeslib.as_array(batch.pos, positions.shape)[...] = positions
        for index in range(len(rows)):
            batch.logits[index], batch.n_seq_id[index], batch.seq_id[index][0] = 1, 1, 0
        self._run(batch, "images")

    def process_rows(
        self, rows: np.ndarray, tokens: Sequence[int] | None = None, start: int = 0, sequence: int = 0
    ) -> None:
        """For a draft head: decode tokens with a row of state each, or without tokens, encode rows."""
        batch = ll.llama_batch_ext_init(self.handle)
        for index, row in enumerate(np.ascontiguousarray(rows, np.float32)):
            state = ll.llama_embd(row.ctypes.data_as(ctypes.POINTER(ctypes.c_float)), 1, row.size)
            if tokens is None:
                ll.llama_batch_ext_add_embd(batch, sequence, state)
            else:
                ll.llama_batch_ext_add_token(batch, sequence, tokens[index])
                if not ll.llama_batch_ext_set_embd_state(batch, index, state):  # Only an MTP head takes it this way.
                    ll.llama_batch_ext_set_embd_token(batch, index, state)
            ll.llama_batch_ext_set_pos(batch, index, ctypes.byref(ll.llama_pos(start + index)))
            ll.llama_batch_ext_set_output_logits(batch, index, True)
        kind = ll.LLAMA_PROCESS_TYPE_ENCODE if tokens is None else ll.LLAMA_PROCESS_TYPE_DECODE
        with self._callback.watching() if self._callback else nullcontext():
            status = ll.llama_process(self.handle, kind, batch)
            ll.llama_batch_ext_free(batch)
        self._require_success(status, "hidden states")

    def _run(self, batch: Any, content: str) -> None:
        with self._callback.watching() if self._callback else nullcontext():
            status = ll.llama_decode(self.handle, batch)
            ll.llama_batch_free(batch)
        self._require_success(status, content)

    def _require_success(self, status: int, content: str) -> None:
        if status:
            raise UnsupportedModelError(f"llama.cpp cannot run this model on {content}: {self._session.first_error()}.")

    def logits(self, count: int) -> np.ndarray:
        """Of the last batch, which had `count` tokens, as its sampler sees them. Not a copy."""
        vocab, size = self._session.vocab, ctypes.c_int32()
        logits = np.ctypeslib.as_array(ll.llama_get_logits(self.handle), (count, ll.llama_vocab_n_tokens(vocab)))
        if suppressed := ll.llama_vocab_get_suppress_tokens(vocab, ctypes.pointer(size)):
            logits[:, suppressed[: size.value]] = SUPPRESSION
        return logits

    def clear(self, zero: bool = False) -> None:
        """Forget all tokens. With `zero`, the cache's bytes are cleared too."""
        if self.memory:
            ll.llama_memory_clear(self.memory, zero)
