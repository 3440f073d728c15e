"""Image encoders on OpenVINO's GPU plugin, in f16, by way of the stand-in in `gpu-run`."""

import numpy as np
import pytest

from gguf2ir.llama.process import LlamaProcess
from gguf2ir.verification.embeddings import embedding_error, exported_embeddings
from tests.devices.gpu_plugin import on_gpu, why_unavailable
from tests.devices.gpu_trial import MAX_ERROR
from tests.support.marks import thorough
from tests.support.tiny_projectors import FEATURES, HIDDEN
from tests.vision.encoders import export_encoder

# As in Gemma 4, whose features are large when they are pooled and scaled up, and in the last layer of Qwen2.5-VL.
LARGE_WHEN_POOLED = {"v.blk.1.ffn_post_norm.weight": np.full(FEATURES, 3e4, "f4")}
LARGE_HIDDEN_LAYER = {"v.blk.1.ffn_up.bias": np.full(HIDDEN, 5e4, "f4")}


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("gemma3", {}),
        thorough("qwen2.5vl_merger", {"tensors": LARGE_HIDDEN_LAYER}),
        thorough("gemma4v", {"tensors": LARGE_WHEN_POOLED, "file_type": "Q8_0"}),
    ],
)
def test_embeddings(tiny_gguf, tmp_path, kind, options):
    if reason := why_unavailable():
        pytest.skip(f"OpenVINO's GPU plugin cannot run here: {reason}")
    with LlamaProcess([tiny_gguf]) as llama:
        exported = export_encoder(llama, tmp_path, kind, "gpu", **options)
        height, width = exported.encoder.adapter.traced_sizes()[-1]
        pixels = np.random.default_rng(1).integers(256, size=(height, width, 3), dtype=np.uint8)
        expected = exported.expected(pixels)
    assert bool(exported.encoder.files.divisors) == ("tensors" in options)
    found = on_gpu(exported_embeddings, tmp_path, exported.encoder.adapter, pixels, "GPU", {})
    assert embedding_error(expected, found) < MAX_ERROR
