"""A 1B model that counts, and an EAGLE-3 head that guesses a known share of its tokens. Both cost what real ones do.

The model has the blocks of `llama_1b`. Its layers' norms are so small that a token's embedding reaches the output
matrix nearly unchanged, and row t + 1 of that matrix is the embedding of t, so t + 1 follows t.

The head's attention copies the newest token's embedding, and its output matrix is made in the same way, so it counts
too. But its map of token ids, `d2t`, is wrong for some tokens. Each stretch of ids has its own share of those.
"""

from dataclasses import replace
from pathlib import Path

import gguf
import numpy as np

from benchmarks import models
from examples.sample_model import quantize

ACCEPTANCES = (0.3, 0.5, 0.7, 0.9)
STRETCH = 60  # tokens
_FIRST_TOKEN, _SPACING = 1000, 1000
_HEAD_VOCABULARY = 32000  # as in published heads
_EMBEDDINGS = "token_embd.weight"


def prompt_for(acceptance: float) -> list[int]:
    """After it, the head guesses exactly that share of the `STRETCH` tokens that follow the answer's first."""
    start = _stretch_start(acceptance)
    return list(range(start - 17, start - 1))


def write_model(path: Path) -> Path:
    writer = models.start_file(path, "llama", models.LLAMA_1B)
    for tensor in gguf.GGUFReader(models.llama_1b("Q4_K_M")).tensors:
        is_layer_norm = tensor.name.startswith("blk.") and "_norm" in tensor.name
        data = tensor.data / np.float32(100) if is_layer_norm else tensor.data
        writer.add_tensor(tensor.name, data, raw_dtype=tensor.tensor_type)
        if tensor.name == _EMBEDDINGS:
            writer.add_tensor("output.weight", np.roll(data, 1, 0), raw_dtype=tensor.tensor_type)
    _finish(writer)
    return path


def write_head(path: Path) -> Path:
    shape, random = models.LLAMA_1B, np.random.default_rng(0)
    width, kv_width = shape.width, shape.kv_heads * models.HEAD_SIZE
    table = next(each for each in gguf.GGUFReader(models.llama_1b("Q4_K_M")).tensors if each.name == _EMBEDDINGS)
    embeddings = gguf.dequantize(table.data[:_HEAD_VOCABULARY], table.tensor_type)
    # Keys, values and queries are the first numbers of the embedding, so the newest token attends to itself.
    keys = np.eye(kv_width, 2 * width)
    query_rows = np.arange(kv_width).reshape(shape.kv_heads, -1).repeat(width // kv_width, 0).ravel()
    matrices = {
        "fc": random.standard_normal((width, 3 * width), "f4"),
        "output": np.roll(embeddings, 1, 0),
        "blk.0.attn_q": 2 * keys[query_rows],
        "blk.0.attn_k": 2 * keys,
        "blk.0.attn_v": keys,
        "blk.0.attn_output": np.eye(width)[query_rows].T,
        **{f"blk.0.ffn_{name}": random.standard_normal((shape.hidden, width), "f4") / 50 for name in ("gate", "up")},
        "blk.0.ffn_down": random.standard_normal((width, shape.hidden), "f4") / 100,
    }
    norms = {"output_norm": 1, "blk.0.attn_norm": 1, "blk.0.attn_norm_2": 0.01, "blk.0.ffn_norm": 0.01}

    floats = path.with_suffix(".floats")
    writer = models.start_file(floats, "eagle3", replace(shape, layers=1))
    writer.add_array("eagle3.target_layers", [2, shape.layers // 2, shape.layers - 3])
    writer.add_uint32("eagle3.target_hidden_size", width)
    writer.add_bool("eagle3.norm_before_residual", True)  # With that small norm, earlier tokens leave no trace.
    writer.add_tensor("d2t", _token_map(random))
    for name, values in matrices.items():
        writer.add_tensor(f"{name}.weight", np.ascontiguousarray(values, "f2"))
    for name, value in norms.items():
        writer.add_tensor(f"{name}.weight", np.full(width, value, "f4"))
    _finish(writer)
    quantize(floats, path, "Q4_K_M")
    return path


def _stretch_start(acceptance: float) -> int:
    return _FIRST_TOKEN + _SPACING * ACCEPTANCES.index(acceptance)


def _token_map(random: np.random.Generator) -> np.ndarray:
    ids = np.arange(_HEAD_VOCABULARY, dtype=np.int64)
    for acceptance in ACCEPTANCES:
        wrong = random.permutation(STRETCH)[round(acceptance * STRETCH) :]
        ids[_stretch_start(acceptance) + wrong] += _HEAD_VOCABULARY
    return ids


def _finish(writer: gguf.GGUFWriter) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
