"""Importance matrices, written as llama.cpp's tools/imatrix/imatrix.cpp writes them."""

import struct

import numpy as np
import pytest

from gguf2ir.calibrate.imatrix import read_imatrix
from gguf2ir.errors import OptionError
from gguf2ir.source import open_gguf
from tests.calibrate.models import LOUD, convert, losses, weights
from tests.support.tiny_architectures import EXPERTS, WIDTH
from tests.support.tiny_models import write_tiny_model
from tests.weights.files import write_gguf

TOKENS, QUERY = 1024, "blk.0.attn_q.weight"
NORMED = ("attn_q", "attn_k", "attn_v", "ffn_gate", "ffn_up")
# By tensor: the mean squares, [matrices, columns], and the tokens of each matrix.
ENTRIES = {f"blk.{layer}.{name}.weight": (LOUD[None] ** 2, [TOKENS]) for layer in range(2) for name in NORMED}


def write_current(path, entries):
    tensors = {}
    for name, (means, tokens) in entries.items():
        counts = np.array(tokens, np.float32)[:, None]
        tensors[f"{name}.in_sum2"] = ("F32", means.shape, means * counts)
        tensors[f"{name}.counts"] = ("F32", counts.shape, counts)
    return write_gguf(path, tensors, {"general.type": "imatrix"})


def write_legacy(path, entries):
    data = struct.pack("<i", len(entries))
    for name, (means, tokens) in entries.items():
        chunks = -(-max(tokens) // 512)
        values = np.where(np.array(tokens)[:, None], means, 1).astype("<f4") * chunks
        data += struct.pack("<i", len(name)) + name.encode() + struct.pack("<2i", chunks, values.size)
        data += values.tobytes()
    path.write_bytes(data + struct.pack("<2i", chunks, 8) + b"wiki.txt")
    return path


both_formats = pytest.mark.parametrize("write", [write_current, write_legacy])


def test_both_formats_give_the_same_better_model_without_running_it(uneven, tmp_path):
    seen = []
    current, notices = convert(
        uneven, quality="fast", imatrix=write_current(tmp_path / "a", ENTRIES), progress=seen.append
    )
    legacy, _ = convert(uneven, quality="fast", imatrix=write_legacy(tmp_path / "b", ENTRIES))
    assert weights(current) == weights(legacy)
    shifted = {name: (np.roll(means, 1), tokens) for name, (means, tokens) in ENTRIES.items()}
    misled, _ = convert(uneven, quality="fast", imatrix=write_current(tmp_path / "c", shifted))
    good, *others = losses(uneven, current, misled, convert(uneven, quality="fast")[0])
    assert good < 0.8 * min(others)
    assert "Calibrating" not in {progress.stage for progress in seen}
    assert "too little data for blk.0.attn_output.weight and 4 more" in notices


@both_formats
def test_an_expert_that_saw_nothing_has_no_tokens(tmp_path, write):
    name, tokens = "blk.0.ffn_up_exps.weight", [TOKENS, 0] * (EXPERTS // 2)
    path = write(tmp_path / "imatrix", {name: (np.tile(LOUD, (EXPERTS, 1)), tokens)})
    importance = read_imatrix(path, open_gguf(write_tiny_model(tmp_path / "model.gguf", "qwen3moe")))[name]
    assert importance.tokens.tolist() == tokens
    assert np.allclose(importance.mean_squares[::2], LOUD)


@both_formats
@pytest.mark.parametrize(
    ("name", "means", "message"),
    [
        ("blk.0.ssm_in.weight", LOUD, "names no tensor of this model"),
        (QUERY, LOUD[:64], f"has 64 values for {QUERY}, which needs {WIDTH}"),
        (QUERY, -LOUD, "negative or non-finite"),
        (QUERY, LOUD * np.nan, "negative or non-finite"),
    ],
)
def test_a_wrong_matrix_is_refused(uneven, tmp_path, write, name, means, message):
    with pytest.raises(OptionError, match=message):
        read_imatrix(write(tmp_path / "imatrix", {name: (means[None], [TOKENS])}), open_gguf(uneven))


@both_formats
@pytest.mark.parametrize("size", [0, 3, 30, 2000])
def test_a_file_that_is_cut_short_is_refused(uneven, tmp_path, write, size):
    path = tmp_path / "cut"
    path.write_bytes(write(tmp_path / "whole", ENTRIES).read_bytes()[:size])
    with pytest.raises(OptionError, match="importance matrix"):
        read_imatrix(path, open_gguf(uneven))


def test_other_files_are_refused(uneven, dataset):
    for path in (uneven, dataset):
        with pytest.raises(OptionError, match="not an importance matrix"):
            read_imatrix(path, open_gguf(uneven))
