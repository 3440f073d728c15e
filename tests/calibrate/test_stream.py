"""A text that goes through the model a stretch at a time must arrive as it does in llama.cpp."""

import numpy as np
import pytest

from gguf2ir.llama.process import LlamaProcess
from gguf2ir.source import open_gguf
from gguf2ir.weights import Rows
from tests.support.tiny_architectures import ARCHITECTURES, WIDTH
from tests.support.tiny_models import write_tiny_model

WINDOWS = np.random.default_rng(0).integers(0, 256, (3, 24))


def both_logits(session, path):
    from gguf2ir.calibrate.network import Stream, open_network
    from gguf2ir.reference import evaluation

    model = open_gguf(path)
    with open_network(session, WINDOWS, embeddings=False) as network:
        stream = Stream(network)
        for shared in network.shared_inputs(model.tensors):
            stream.advance(shared.position)
        final = np.concatenate([stream.rows(shared, 0, window) for window in stream.windows])
    request = evaluation.Request("text-generation", None, WINDOWS, WINDOWS.shape[1], 256, roundings=None)
    head = Rows(model, *shared.weights)
    return final @ head.values(0, head.count).T, evaluation.evaluate(session, request).outputs


def with_and_without_q6_k(session, path):
    """The inputs of the head, with one matrix replaced."""
    from gguf2ir.calibrate.network import Stream, open_network

    model, noise, results = open_gguf(path), np.random.default_rng(0), []
    rows, columns = model.tensors[name := "blk.0.ffn_down.weight"].shape
    codes, scales = noise.integers(-8, 8, (rows, columns), np.int8), np.full((rows, 2), 2**-6, np.float32)
    with open_network(session, WINDOWS, embeddings=False) as network:
        for nibbles in (False, True):
            stream, [head] = Stream(network), network.shared_inputs(["output.weight"])
            stream.replace(name, nibbles).write_codes(np.arange(rows), codes, scales)
            stream.advance(head.position)
            results.append(np.array([stream.rows(head, 0, window) for window in stream.windows]))
    return results


def error(path):
    with LlamaProcess([path]) as llama:
        found, expected = llama.call(both_logits, path)
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


# Plain and windowed attention, experts, latent attention, and three kinds of recurrent state.
@pytest.mark.parametrize("kind", ["gpt2", "gemma3", "gpt-oss", "deepseek2", "lfm2", "qwen35", "mamba"])
def test_the_head_gets_llama_cpps_activations(tmp_path, kind):
    assert error(write_tiny_model(tmp_path / "model.gguf", kind)) < 1e-5


def test_the_quicker_products_change_little_and_leave_out_the_first_token(tmp_path):
    with LlamaProcess([path := write_tiny_model(tmp_path / "model.gguf")]) as llama:
        plain, quick = llama.call(with_and_without_q6_k, path)
    errors = np.linalg.norm(quick - plain, axis=2) / np.linalg.norm(plain, axis=2)
    assert errors[:, 0].max() < 1e-5 < errors[:, 1:].min()
    assert errors.max() < 0.03


def test_wide_activations_are_kept_in_bf16(tmp_path):
    hidden, shapes = 8256, {}
    for layer in range(len(ARCHITECTURES["llama"].layers)):
        shapes |= {f"blk.{layer}.ffn_{name}.weight": (hidden, WIDTH) for name in ("gate", "up")}
        shapes[f"blk.{layer}.ffn_down.weight"] = (WIDTH, hidden)
    path = write_tiny_model(tmp_path / "m.gguf", settings={"feed_forward_length": hidden}, tensors=shapes)
    assert 1e-5 < error(path) < 2**-8
