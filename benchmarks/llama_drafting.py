"""Greedy decoding with a draft in llama.cpp, by the calls that its `common/speculative.cpp` makes.

llama-cpp-python has no program for this, and the ready-made ones are of another release and not built for the machine.
"""

import ctypes
import logging
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import llama_cpp as ll
import numpy as np

from gguf2ir.system.resources import physical_cores


class SmallModelDrafter:
    """It holds the models until its process ends."""

    def __init__(self, model: Path, draft: Path, borrows: bool = False) -> None:
        logging.getLogger("llama-cpp-python").setLevel(logging.ERROR)
        ll.llama_backend_init()
        self._model = _context(model)
        self._draft = _context(draft, self._model if borrows else None)
        self._vocabulary = ll.llama_vocab_n_tokens(ll.llama_model_get_vocab(ll.llama_get_model(self._model)))

    def generate(self, prompt: list[int], steps: int, proposals: int) -> tuple[list[int], float]:
        """The answer's first token and `steps` more, and the tokens a second for those. 0 proposals skip the draft."""
        for context in (self._model, self._draft):
            ll.llama_memory_clear(ll.llama_get_memory(context), False)
        text = [*prompt, self._choices(self._model, prompt, 0)[-1]]
        if proposals:
            self._follow(prompt, 0, len(prompt))
        start = time.perf_counter()
        while (wanted := len(prompt) + 1 + steps - len(text)) > 0:
            place = len(text) - 1
            batch = [text[-1], *self._guesses(text, min(proposals, wanted - 1))]
            choices = self._choices(self._model, batch, place)
            accepted = next(index for index, token in enumerate([*batch[1:], None]) if token != choices[index])
            text += choices[: accepted + 1]
            if len(batch) > 1:
                self._follow(batch, place, accepted + 1)
            _forget(self._model, len(text) - 1)
        return text[len(prompt) :], steps / (time.perf_counter() - start)

    def _choices(self, context: Any, tokens: Sequence[int], place: int) -> list[int]:
        _process(context, tokens, None, place)
        return _array(ll.llama_get_logits(context), len(tokens), self._vocabulary).argmax(1).tolist()

    def _guesses(self, text: list[int], count: int) -> list[int]:
        longer = list(text)
        for _ in range(count):
            known = ll.llama_memory_seq_pos_max(ll.llama_get_memory(self._draft), 0) + 1
            longer.append(self._choices(self._draft, longer[known:], known)[-1])
        return longer[len(text) :]

    def _follow(self, tokens: Sequence[int], place: int, kept: int) -> None:
        """The model has read these tokens, and keeps the first few."""
        if place:
            _forget(self._draft, place + kept)
        else:
            _process(self._draft, tokens, None, 0, outputs=False)


class HeadDrafter(SmallModelDrafter):
    """For an EAGLE-3 head."""

    def __init__(self, model: Path, head: Path) -> None:
        super().__init__(model, head, borrows=True)
        self._width = ll.llama_model_n_embd(ll.llama_get_model(self._model))
        self._layers = ll.llama_model_target_layer_ids(ll.llama_get_model(self._draft))[:3]
        for layer in self._layers:
            ll.llama_set_embeddings_layer_inp(self._model, layer, True)
        ll.llama_set_embeddings_nextn(self._draft, True, True)
        self._state = np.empty(0)  # at the last token that was kept

    def _guesses(self, text: list[int], count: int) -> list[int]:
        guesses, state, place = text[-1:], self._state, len(text) - 2
        _forget(self._draft, place)
        for offset in range(count):
            _process(self._draft, guesses[-1:], state[None], place + offset)
            guesses.append(int(_array(ll.llama_get_logits(self._draft), 1, self._vocabulary).argmax()))
            state = _array(ll.llama_get_embeddings_nextn(self._draft), 1, self._width)[0].copy()
        return guesses[1:]

    def _follow(self, tokens: Sequence[int], place: int, kept: int) -> None:
        """Gives the head the model's states for them."""
        addresses = (ll.llama_get_embeddings_layer_inp(self._model, layer) for layer in self._layers)
        _forget(self._draft, place)
        _process(self._draft, None, np.hstack([_array(each, len(tokens), self._width) for each in addresses]), place)
        joined = _array(ll.llama_get_embeddings_nextn(self._draft), len(tokens), self._width).copy()
        _process(self._draft, tokens[1:], joined[:-1], place, outputs=False)
        self._state = joined[kept - 1]


def _context(path: Path, lender: Any = None) -> Any:
    model_params, params = ll.llama_model_default_params(), ll.llama_context_default_params()
    model_params.n_gpu_layers = 0
    params.n_threads = params.n_threads_batch = physical_cores()
    params.n_ctx, params.ctx_other = 512, lender
    model = ll.llama_model_load_from_file(os.fsencode(path), model_params)
    if not (context := model and ll.llama_init_from_model(model, params)):
        raise RuntimeError(f"llama.cpp cannot load {path}.")
    return context


def _process(context: Any, tokens: Sequence[int] | None, states: Any, place: int, outputs: bool = True) -> None:
    """Decode tokens, with a state each for the head, or encode states."""
    batch = ll.llama_batch_ext_init(context)
    for index in range(len(states if tokens is None else tokens)):
        if states is not None:
            state = ll.llama_embd(states[index].ctypes.data_as(ctypes.POINTER(ctypes.c_float)), 1, states.shape[1])
        if tokens is None:
            ll.llama_batch_ext_add_embd(batch, 0, state)
        else:
            ll.llama_batch_ext_add_token(batch, 0, tokens[index])
            if states is not None:
                ll.llama_batch_ext_set_embd_token(batch, index, state)
        ll.llama_batch_ext_set_pos(batch, index, ctypes.byref(ll.llama_pos(place + index)))
        ll.llama_batch_ext_set_output_logits(batch, index, outputs)
    kind = ll.LLAMA_PROCESS_TYPE_ENCODE if tokens is None else ll.LLAMA_PROCESS_TYPE_DECODE
    status = ll.llama_process(context, kind, batch)
    ll.llama_batch_ext_free(batch)
    if status:
        raise RuntimeError(f"llama.cpp failed with status {status}.")


def _forget(context: Any, place: int) -> None:
    ll.llama_memory_seq_rm(ll.llama_get_memory(context), 0, place, -1)


def _array(address: Any, rows: int, width: int) -> np.ndarray:
    return np.ctypeslib.as_array(address, (rows, width))
