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


def error(path):
    with LlamaProcess([path]) as llama:
        found, expected = llama.call(both_logits, path)
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


# Plain and windowed attention, experts, latent attention, and three kinds of recurrent state.
@pytest.mark.parametrize("kind", ["gpt2", "gemma3", "gpt-oss", "deepseek2", "lfm2", "qwen35", "mamba"])
def test_the_head_gets_llama_cpps_activations(tmp_path, kind):
    assert error(write_tiny_model(tmp_path / "model.gguf", kind)) < 1e-5


def test_wide_activations_are_kept_in_bf16(tmp_path):
    hidden, shapes = 8256, {}
    for layer in range(len(ARCHITECTURES["llama"].layers)):
        shapes |= {f"blk.{layer}.ffn_{name}.weight": (hidden, WIDTH) for name in ("gate", "up")}
        shapes[f"blk.{layer}.ffn_down.weight"] = (WIDTH, hidden)
    path = write_tiny_model(tmp_path / "m.gguf", settings={"feed_forward_length": hidden}, tensors=shapes)
    assert 1e-5 < error(path) < 2**-8
