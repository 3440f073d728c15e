"""What Intel's NPU compiler makes of popular downloads. Compile times are against the first that is named:

python -m benchmarks.npu_shapes [NAME ...] [--layers N] [--prompt 1024] [--all-experts] [--optimum-cli PATH]
"""

import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import click

import gguf2ir
from benchmarks import optimum_peer, published
from benchmarks.report import Row, lines
from gguf2ir.lower.npu import routing
from tools.npu_compiler import Compiled, compile_for_npu, why_absent

_USUAL = ("llama3.2-3b", "qwen3.5-4b", "granite4-h-micro", "gemma3n-e2b", "gemma4-e2b", "gpt-oss-20b")
_TIMEOUT = 3600


@dataclass(frozen=True)
class Trial:
    layers: int | None
    experts: int | None
    prompt: int
    profile: str
    all_experts: bool
    optimum_cli: Path | None

    def compiled(self, name: str, scratch: Path) -> Iterator[tuple[str, Compiled]]:
        """Our export, and then its peers."""
        model = published.with_experts(published.MODELS[name], self.experts)
        source = published.write(name, scratch / "model.gguf", self.layers, experts=self.experts)
        yield "gguf2ir", self._compile(self._export(source))
        if self.all_experts and model["metadata"].get("expert_count"):
            with mock.patch.object(routing, "_routed_blocks", return_value=set()):
                yield "The same, with all experts", self._compile(self._export(source))
        if self.optimum_cli and (config := _config(model, published.layer_kinds(model, self.layers))):
            group = -1 if "num_experts" in config else 128  # Only with one scale a row does the NPU skip experts.
            yield (
                "optimum-intel",
                self._compile(optimum_peer.for_npu(self.optimum_cli, config, group, scratch / "peer")),
            )

    def _export(self, source: Path) -> Path:
        folder = source.with_name("out")
        return gguf2ir.export(source, folder, profile=self.profile, quality="fast", verify=False, overwrite=True).output

    def _compile(self, folder: Path) -> Compiled:
        return compile_for_npu(folder, prompt=self.prompt, timeout=_TIMEOUT)


def estimates(names: Sequence[str], trial: Trial) -> Iterator[Row]:
    yield "Shaped like", "Layers", "Exporter", "Parts of a step", "Step", "The head's share", "Prefill", "Compile"
    first = None
    for name in names:
        depth = str(len(published.layer_kinds(published.MODELS[name], trial.layers)))
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            for exporter, compiled in trial.compiled(name, Path(scratch)):
                if compiled.error:
                    yield name, depth, exporter, "", "", "", "", f"Fails: {compiled.error}"
                    continue
                first = first or compiled.seconds
                time = f"{compiled.seconds:.0f} s ({compiled.seconds / first:.1f}×)"
                yield name, depth, exporter, *_work(compiled), time


def _work(compiled: Compiled) -> Row:
    if not compiled.step:
        return ("",) * 4
    step = compiled.whole(compiled.step)
    prefill = f"{compiled.whole(compiled.prefill) / 1000:,.0f} ms" if compiled.prefill else ""
    return str(len(compiled.step)), f"{step / 1000:.1f} ms", f"{compiled.head / step:.0%}", prefill


def _config(model: dict, kinds: str) -> dict[str, Any] | None:
    """For transformers, of one hybrid and one mixture of experts."""
    sizes = model["metadata"]
    config = {
        "vocab_size": model["vocabulary"],
        "num_hidden_layers": len(kinds),
        "hidden_size": sizes["embedding_length"],
        "intermediate_size": sizes["feed_forward_length"],
        "num_attention_heads": sizes["attention.head_count"],
        "num_key_value_heads": sizes["attention.head_count_kv"],
    }
    if model["architecture"] == "lfm2":
        layer_types = ["conv" if kind == "r" else "full_attention" for kind in kinds]
        return config | {"model_type": "lfm2", "layer_types": layer_types, "block_auto_adjust_ff_dim": False}
    if model["architecture"] == "qwen3moe":
        return config | {
            "model_type": "qwen3_moe",
            "head_dim": sizes["attention.key_length"],
            "num_experts": sizes["expert_count"],
            "num_experts_per_tok": sizes["expert_used_count"],
            "moe_intermediate_size": sizes["expert_feed_forward_length"],
            "norm_topk_prob": True,
        }
    return None


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(list(published.MODELS)))
@click.option("--layers", type=click.IntRange(1), help="Default: all.")
@click.option("--experts", type=click.IntRange(8), help="Default: all.")
@click.option("--prompt", default=1024, help="The limit. Above 1,024, only the compile time is known.")
@click.option("--profile", default="npu")
@click.option("--all-experts", is_flag=True, help="Add a peer in which every expert runs.")
@click.option("--optimum-cli", type=click.Path(exists=True, path_type=Path), help="Add peers for LFM2 and Qwen 3 MoE.")
def main(names: tuple[str, ...], **options: Any) -> None:
    if reason := why_absent():
        raise click.ClickException(reason)
    for line in lines(estimates(names or _USUAL, Trial(**options))):
        click.echo(line)


if __name__ == "__main__":
    main()
