"""The work that an export gives the NPU, by its compiler's estimates, and what its prefix cache saves."""

import sys
import time
from collections.abc import Iterator

import numpy as np
import openvino as ov

import gguf2ir
from benchmarks import models, optimum_peer
from benchmarks.report import Row, Setup
from examples.sample_model import REPOSITORY, sample_gguf
from gguf2ir.npu.properties import ON_THE_CPU
from tools.npu_compiler import Compiled, compile_for_npu, why_absent

_CONFIG_OF_1B = {
    "model_type": "llama",
    "hidden_size": models.LLAMA_1B.width,
    "intermediate_size": models.LLAMA_1B.hidden,
    "num_attention_heads": models.LLAMA_1B.width // models.HEAD_SIZE,
    "num_key_value_heads": models.LLAMA_1B.kv_heads,
    "num_hidden_layers": models.LLAMA_1B.layers,
    "vocab_size": models.VOCABULARY,
    "tie_word_embeddings": True,
}


def estimates(setup: Setup) -> Iterator[Row]:
    yield "Model", "Exporter", "Parts of a step", "Step", "Parts of a prefill", "Prefill", "Head", "Compile"
    if reason := why_absent():
        print(f"Not measured: {reason}.", file=sys.stderr)
        return
    # 128 does not divide SmolLM2's rows, so both exporters take 64 there.
    for name, source, group in (("SmolLM2", sample_gguf("F16"), 64), ("1B", models.llama_1b("F16"), 128)):
        (profile := setup.scratch / "profile.toml").write_text(_profile(group), encoding="utf-8")
        ours = compile_for_npu(
            gguf2ir.export(source, setup.scratch / name, profile=profile, quality="fast", verify=False).output
        )
        peer = None
        if optimum := setup.optimum_cli:
            model = REPOSITORY if name == "SmolLM2" else _CONFIG_OF_1B
            peer = compile_for_npu(optimum_peer.for_npu(optimum, model, group, setup.scratch / f"{name}-optimum"))
        yield name, "gguf2ir", *describe(ours, peer)
        if peer:
            yield name, "optimum-intel", *describe(peer, None)


def turns(setup: Setup) -> Iterator[Row]:
    """The time until each turn's first token, in the NPU's pipeline on the CPU, as `gguf2ir.load` sets it up."""
    folder = gguf2ir.export(
        sample_gguf("Q8_0"), setup.scratch / "out", device="NPU", quality="fast", verify=False
    ).output
    pipeline = gguf2ir.load(folder, "NPU", max_prompt=4096, properties=ON_THE_CPU | {"CACHE_DIR": ""})
    history, seconds = np.random.default_rng(0).integers(100, models.VOCABULARY, (1, 2200)), []
    pipeline.generate(ov.Tensor(history[:, :-11:-1].copy()), max_new_tokens=1)
    yield "Turn", "Tokens", "Seconds", "Against the first"
    for length in range(2000, 2201, 50):
        start = time.perf_counter()
        pipeline.generate(ov.Tensor(history[:, :length].copy()), max_new_tokens=1)
        seconds.append(time.perf_counter() - start)
        yield str(len(seconds)), f"{length:,}", f"{seconds[-1]:.1f}", f"{seconds[-1] / seconds[0]:.2f}×"


def describe(compiled: Compiled, peer: Compiled | None) -> Iterator[str]:
    if compiled.error:
        raise RuntimeError(compiled.error)
    for parts, peers in ((compiled.step, peer and peer.step), (compiled.prefill, peer and peer.prefill)):
        yield " + ".join(f"{calls} × {cost:,.0f}" if calls > 1 else f"{cost:,.0f}" for cost, calls in parts)
        whole = compiled.whole(parts)
        yield f"{whole:,.0f}" + (f" ({whole / peer.whole(peers):.2f}×)" if peer and peers else "")
    yield f"{compiled.head:,.0f}"
    yield f"{compiled.seconds:.0f} s" + (f" ({compiled.seconds / peer.seconds:.2f}×)" if peer else "")


def _profile(group: int) -> str:
    roles = '["attention", "feed_forward"]'
    return f'version = 1\nextends = "npu"\n[[rule]]\nroles = {roles}\nformat = "int4"\ngroup_size = {group}\n'
