"""The work that an export gives the NPU, by its compiler's estimates, beside optimum-intel's export."""

import json
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import gguf2ir
from benchmarks import models
from benchmarks.report import Row, Setup
from examples.sample_model import REPOSITORY, sample_gguf
from tools.npu_compiler import Compiled, compile_for_npu, why_absent

_RANDOM_CHECKPOINT = """
import json, sys, transformers
config = transformers.LlamaConfig(**json.loads(sys.argv[1]))
transformers.LlamaForCausalLM(config).half().save_pretrained(sys.argv[2])
"""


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
            checkpoint = REPOSITORY if name == "SmolLM2" else _checkpoint_of_1b(optimum, setup.scratch / "checkpoint")
            folder = setup.scratch / f"{name}-optimum"
            options = ["--task", "text-generation-with-past", "--weight-format", "int4", "--sym", "--group-size"]
            command = [optimum, "export", "openvino", "-m", checkpoint, *options, str(group), folder]
            subprocess.run(list(map(str, command)), check=True, capture_output=True)
            peer = compile_for_npu(folder)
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


def _checkpoint_of_1b(optimum_cli: Path, folder: Path) -> Path:
    """Made by the Python beside `optimum-cli`, which has PyTorch."""
    shape = models.LLAMA_1B
    config = {
        "hidden_size": shape.width,
        "intermediate_size": shape.hidden,
        "num_attention_heads": shape.width // models.HEAD_SIZE,
        "num_key_value_heads": shape.kv_heads,
        "num_hidden_layers": shape.layers,
        "vocab_size": models.VOCABULARY,
        "tie_word_embeddings": True,
    }
    subprocess.run([optimum_cli.with_stem("python"), "-c", _RANDOM_CHECKPOINT, json.dumps(config), folder], check=True)
    return folder
