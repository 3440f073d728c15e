"""The NPU's chunked recurrences against their definitions, token by token."""

import numpy as np
import openvino as ov
import openvino.opset13 as opset
import pytest

from gguf2ir.graph import build
from gguf2ir.lower.inputs import Inputs
from gguf2ir.lower.npu import channel_decays
from gguf2ir.lower.npu.scans import Chunks
from gguf2ir.lower.tensors import floats
from tests.lower.harness import EXACT

BATCH, HEADS, SIZE, WIDTH = 2, 3, 8, 4
LENGTHS = [1, 2, 3, 31, 33, 64, 65, 200]
# The largest logarithm of a decay. At 100, dividing by a chunk's whole decay would overflow even f32.
STRENGTHS = [0.01, 1, 100]
RATES = -np.random.default_rng(0).random((HEADS, WIDTH))


def compiled(recurrence, state, *shapes):
    inputs = Inputs([build.token_ids()], stateful=True)
    operands = [opset.parameter([-1, HEADS, *state], np.float32)]
    operands += [opset.parameter([-1, -1, *shape], np.float32) for shape in shapes]
    results = list(map(opset.result, recurrence(inputs, *operands)))
    model = ov.Core().compile_model(ov.Model(results, [inputs.new_tokens, *operands]), "CPU", EXACT)
    return lambda *values: model([np.zeros(values[1].shape[:2], np.int64), *map(np.float32, values)]).to_tuple()


@pytest.fixture(scope="module")
def delta_net():
    def recurrence(inputs, *operands):
        return channel_decays.delta_net(channel_decays.Halves(inputs), *operands)

    return compiled(recurrence, (SIZE, SIZE), *[(HEADS, SIZE)] * 4, (HEADS, 1))


@pytest.fixture(scope="module")
def state_space():
    def recurrence(inputs, past, *operands):
        chunks = Chunks(inputs, channel_decays.STATE_SPACE_CHUNK)
        return channel_decays.state_space(chunks, past, floats(RATES), *operands)

    return compiled(recurrence, (1, WIDTH), (1, HEADS), (1, HEADS), (WIDTH, 1), (WIDTH, 1))


def assert_same(actual, state, outputs):
    np.testing.assert_allclose(actual[0], state, atol=1e-4, rtol=1e-4)
    np.testing.assert_allclose(actual[1], np.stack(outputs, 1), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("repeats_one_key", [False, True])
@pytest.mark.parametrize("strength", STRENGTHS)
def test_the_delta_net(delta_net, strength, repeats_one_key):
    random = np.random.default_rng(1)
    for length in LENGTHS:
        queries, keys, values = random.normal(size=(3, BATCH, length, HEADS, SIZE))
        keys = keys[:, [0] * length] if repeats_one_key else keys
        keys /= np.linalg.norm(keys, axis=-1, keepdims=True)
        log_decay, beta = -strength * random.random(keys.shape) ** 4, random.random((BATCH, length, HEADS, 1))
        state, outputs = random.normal(size=(BATCH, HEADS, SIZE, SIZE)), []
        actual = delta_net(state, queries, keys, values, log_decay, beta)
        for token in range(length):
            key, state = keys[:, token, ..., None], state * np.exp(log_decay[:, token, ..., None])
            correction = beta[:, token] * (values[:, token] - (key * state).sum(2))
            state = state + key * correction[:, :, None]
            outputs.append((queries[:, token, ..., None] * state).sum(2) / SIZE**0.5)
        assert_same(actual, state, outputs)


@pytest.mark.parametrize("strength", STRENGTHS)
def test_the_state_space(state_space, strength):
    random = np.random.default_rng(1)
    for length in LENGTHS:
        write, read = random.normal(size=(2, BATCH, length, WIDTH, 1))
        x, step = random.normal(size=(BATCH, length, 1, HEADS)), strength * random.random((BATCH, length, 1, HEADS))
        state, outputs = random.normal(size=(BATCH, WIDTH, HEADS)), []
        actual = state_space(state.mT[:, :, None], step, x, write, read)
        for token in range(length):
            state = state * np.exp(RATES.T * step[:, token]) + step[:, token] * x[:, token] * write[:, token]
            outputs.append((state * read[:, token]).sum(1, keepdims=True))
        assert_same(actual, state.mT[:, :, None], outputs)
