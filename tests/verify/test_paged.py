"""The verifier plays GenAI's scheduler, and must carry each kind of state from one step to the next as that does."""

import numpy as np
import pytest

import gguf2ir
from gguf2ir.runtime.export import Export
from gguf2ir.verification import runners
from gguf2ir.verification.backends import Backend
from gguf2ir.verification.passages import Passage
from tests.support.tiny_models import write_tiny_model


@pytest.mark.parametrize("kind", ["llama", "lfm2", "qwen35"])
def test_paged_logits_are_the_stateful_ones(tmp_path, kind):
    folder = gguf2ir.export(
        write_tiny_model(tmp_path / "tiny.gguf", kind), tmp_path / "out", paged_attention=True, verify=False
    ).output
    export, random = Export.open(folder), np.random.default_rng(0)
    passages = [Passage((random.integers(0, 256, size),), size) for size in (96, 40)]
    stateful, paged = (np.concatenate(runners.outputs(export, Backend(x), passages)) for x in ("sdpa", "pa"))
    np.testing.assert_allclose(paged, stateful, atol=1e-4 * stateful.std())
