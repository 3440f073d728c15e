"""libmtmd gives the same embeddings for the encoder of one of Ollama's combined files as for an ordinary projector."""

import numpy as np
import pytest

from gguf2ir.llama.process import LlamaProcess
from gguf2ir.progress import Reporter
from gguf2ir.source import plain_projector
from tests.source.ollama_layouts import TEXT, Layout
from tests.support.gguf_bytes import contents
from tests.support.tiny_architectures import WIDTH
from tests.support.tiny_projectors import write_tiny_projector

HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
CLIP = {"image_mean": [0.48145466, 0.4578275, 0.40821073], "image_std": [0.26862954, 0.26130258, 0.27577711]}
# Ollama's architecture: libmtmd's type, the settings that Ollama leaves unsaid, and Ollama's names for libmtmd's.
FAMILIES = {
    "gemma3": (
        "gemma3",
        HALVES,
        {"_embd": "_embedding", "post_ln": "post_layernorm", ".ln": ".layer_norm", "attn_out": "attn_output"}
        | {"ffn_up": "mlp.fc1", "ffn_down": "mlp.fc2", "mm.": "mm.mm_"},
    ),
    "gemma4": ("gemma4v", {}, {}),
    "qwen25vl": (
        "qwen2.5vl_merger",
        CLIP,
        {"embd.weight.1": "embd_1.weight", "embd.weight": "embd_0.weight", "post_ln": "merger.ln_q"}
        | {"mm.": "v.merger.mlp."},
    ),
    "qwen35": (
        "qwen3vl_merger",
        HALVES,
        {"position_embd": "pos_embed", "patch_embd": "patch_embed", "post_ln": "merger.norm", ".ln": ".norm"}
        | {"mm.0": "v.merger.linear_fc1", "mm.2": "v.merger.linear_fc2"}
        | {"ffn_up": "mlp.linear_fc1", "ffn_down": "mlp.linear_fc2"},
    ),
}


def as_ollama_writes_it(path, architecture, names):
    metadata, stored = contents(path)
    tensors = {name: np.frombuffer(data, np.float32).reshape(shape) for name, (shape, _, data) in stored.items()}
    if architecture == "qwen35":
        frames = np.stack([tensors["v.patch_embd.weight"], tensors.pop("v.patch_embd.weight.1")], axis=2)
        tensors["v.patch_embd.weight"] = frames.reshape(-1, *frames.shape[2:])
        for name in [name for name in tensors if "qkv" in name]:
            tensors |= zip((name.replace("qkv", part) for part in "qkv"), np.split(tensors.pop(name), 3), strict=True)
    for ours, theirs in names.items():
        tensors = {name.replace(ours, theirs): values for name, values in tensors.items()}
    unsaid = ("image_mean", "image_std", "projection_dim", "n_wa_pattern")
    sizes = {key[4:]: item for key, item in metadata.items() if ".vision." in key and not key.endswith(unsaid)}
    own = {".embedding_length": WIDTH, ".vision.fullatt_block_indexes": np.array([1], np.int32)}
    return Layout(architecture, sizes | own, TEXT | tensors).to_bytes()


def embeddings(session, path):
    from gguf2ir.llama.mtmd import Mtmd

    with Mtmd(session, path, threads=1) as mtmd:
        return mtmd.encode(mtmd.chunk(np.random.default_rng(0).integers(256, size=(168, 168, 3))))


@pytest.mark.parametrize("architecture", FAMILIES)
def test_the_embeddings_are_those_of_the_ordinary_projector(tmp_path, tiny_gguf, architecture):
    kind, settings, names = FAMILIES[architecture]
    ordinary = write_tiny_projector(tmp_path / "mmproj.gguf", kind, settings=settings)
    (tmp_path / "blob").write_bytes(as_ollama_writes_it(ordinary, architecture, names))
    extracted = plain_projector(tmp_path / "blob", tmp_path, Reporter())
    with LlamaProcess([tiny_gguf]) as llama:
        np.testing.assert_array_equal(llama.call(embeddings, extracted), llama.call(embeddings, ordinary))
