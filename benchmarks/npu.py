"""The work that an export gives the NPU, by its compiler's estimates, beside optimum-intel's export."""

import sys
from collections.abc import Iterator

import gguf2ir
from benchmarks import models, optimum_peer
from benchmarks.report import Row, Setup
from examples.sample_model import REPOSITORY, sample_gguf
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


def describe(compiled: Compiled, peer: Compiled | None) -> Iterator[str]:
    if compiled.error:
        raise RuntimeError(compiled.error)
    for parts, peers in ((compiled.step, peer and peer.step), (compiled.prefill, peer and peer.prefill)):
        yield " + ".join(f"{calls} × {time:,.0f}" if calls > 1 else f"{time:,.0f}" for time, calls in parts)
        whole = compiled.whole(parts)
        yield f"{whole:,.0f}" + (f" ({whole / peer.whole(peers):.2f}×)" if peer and peers else "")
    yield f"{compiled.head:,.0f}"
    yield f"{compiled.seconds:.0f} s" + (f" ({compiled.seconds / peer.seconds:.2f}×)" if peer else "")


def _profile(group: int) -> str:
    roles = '["attention", "feed_forward"]'
    return f'version = 1\nextends = "npu"\n[[rule]]\nroles = {roles}\nformat = "int4"\ngroup_size = {group}\n'
