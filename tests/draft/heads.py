"""Tiny draft heads whose guesses are often, but not always, those of their model.

A model's layers are damped, so that its next token follows mostly from the current one. An EAGLE-3 head attends to the
newest token, adds that token's embedding to a state, and scores the sum with the model's own output matrix.
"""

from unittest import mock

import gguf
import numpy as np

from tests.support.tiny_architectures import ARCHITECTURES, HEAD, HEADS, HIDDEN, VOCABULARY, WIDTH, Architecture
from tests.support.tiny_models import _SETTINGS, _add_vocabulary, _noise, _shapes, write_tiny_model

LAYERS = [1, 2, 3]
PROPOSED = np.flatnonzero(np.arange(VOCABULARY) % 9 != 4)  # The offsets in d2t differ from token to token.


def write_model(path, kind="llama", file_type="F32", repeat=2, tensors=None, **options):
    shapes = _shapes(kind, False, repeat)
    outputs = (name for name in shapes if "attn_output.weight" in name or "ffn_down" in name or "ssm_out" in name)
    damped = {name: _noise(name, shapes[name], 0) / 20 for name in outputs}
    return write_tiny_model(path, kind, file_type, repeat=repeat, tensors=damped | (tensors or {}), **options)


def write_head(path, layers=LAYERS, *, settings=None, tensors=None, special=()):
    """`settings` and `tensors` add or replace, and None leaves a tensor out."""
    identity, zeros = np.eye(WIDTH, dtype=np.float32), np.zeros((WIDTH, WIDTH), np.float32)
    embedding_only = np.concatenate([identity, zeros], 1)
    content = {
        "d2t": PROPOSED.astype(np.int64),
        "fc.weight": 3 * _noise("fc", (WIDTH, 3 * WIDTH), 0) / 4,
        "output.weight": _noise("output.weight", (VOCABULARY, WIDTH), 0)[PROPOSED],
        "output_norm.weight": _noise("output_norm.weight", (WIDTH,), 0),
        "blk.0.attn_q.weight": 2 * embedding_only,
        "blk.0.attn_k.weight": 2 * embedding_only,
        "blk.0.attn_v.weight": embedding_only + _noise("v", (WIDTH, 2 * WIDTH), 0) / 10,
        "blk.0.attn_output.weight": identity,
        "blk.0.ffn_down.weight": _noise("down", (WIDTH, HIDDEN), 0) / 10,
    }
    content |= {f"blk.0.{name}.weight": _noise(name, (HIDDEN, WIDTH), 0) for name in ("ffn_gate", "ffn_up")}
    for name in ("attn_norm", "attn_norm_2", "ffn_norm"):
        content[f"blk.0.{name}.weight"] = _noise(f"{name}.weight", (WIDTH,), 0)

    writer = gguf.GGUFWriter(path, "eagle3")
    own = {"block_count": 1, "attention.head_count_kv": HEADS, "rope.dimension_count": HEAD}
    own |= {"target_layers": layers, "target_hidden_size": WIDTH}
    for key, value in (_SETTINGS | own | (settings or {})).items():
        value_type = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(f"eagle3.{key}", value, value_type)
    _add_vocabulary(writer, [*special, "<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    for name, values in (content | (tensors or {})).items():
        if values is not None:
            writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def write_with_mtp(path, kind, *, parts="both", tensors=None, **options):
    """A model of two layers and an MTP head: a copy of its last layer, fed mostly with the token's embedding."""
    architecture = ARCHITECTURES[kind]
    head = architecture.layers[-1] | {"nextn.enorm": (WIDTH,), "nextn.hnorm": (WIDTH,)}
    joined = np.concatenate([np.eye(WIDTH), _noise("h", (WIDTH, WIDTH), 0) / 5], 1).astype(np.float32)
    tensors = {"blk.2.nextn.eh_proj.weight": joined} | (tensors or {})
    settings = architecture.settings | {"nextn_predict_layers": 1}
    with mock.patch.dict(ARCHITECTURES, {kind: Architecture([*architecture.layers, head], settings)}):
        left_out = {"both": (), "model": ("blk.2.",), "head": ("blk.0.", "blk.1.")}[parts]
        tensors |= {name: None for name in [*_shapes(kind, False, 1), *tensors] if name.startswith(left_out)}
        return write_model(path, kind, repeat=1, tensors=tensors, **options)
