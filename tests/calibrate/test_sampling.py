"""The text that a model writes for itself."""

from itertools import cycle
from unittest import mock

import numpy as np

from gguf2ir.llama.process import LlamaProcess
from tests.support.tiny_models import VOCABULARY

PROMPT, END = [65, 66, 67], VOCABULARY - 1
SEQUENCE_BYTES = 256 * 2 * 2 * 128 * 2  # cells, layers, keys and values, their width, f16


def write(session, cache_bytes):
    from gguf2ir.calibrate import text

    windows = np.zeros((8, 200), np.int32)
    with mock.patch.object(text, "_CACHE_BYTES", cache_bytes):
        return windows, list(text.sample(session, cycle([PROMPT]), windows))


def test_a_new_prompt_follows_each_end_and_the_cache_stays_within_its_bound(tiny_gguf):
    with LlamaProcess([tiny_gguf]) as llama:
        windows, steps = llama.call(write, 3 * SEQUENCE_BYTES)
    assert (set(steps), sum(steps)) == ({2}, windows.size)
    assert (windows[:, :3] == PROMPT).all()
    assert len(np.unique(windows, axis=0)) == len(windows)
    ends = np.argwhere(windows[:, :-3] == END)
    assert {tuple(windows[row, end + 1 : end + 4]) for row, end in ends} == {tuple(PROMPT)}
