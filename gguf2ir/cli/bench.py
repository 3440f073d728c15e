"""`gguf2ir bench`."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from gguf2ir import late
from gguf2ir.cli import options
from gguf2ir.cli.summary import echo_notices
from gguf2ir.cli.terminal import ProgressDisplay, echo, echo_json, echo_table
from gguf2ir.options import Options
from gguf2ir.system.resources import format_bytes

if TYPE_CHECKING:
    from gguf2ir.pipeline.bench import Benchmark


@click.command("bench", short_help="Measure an export's load time, speed and memory.")
@click.argument("folder", type=click.Path(path_type=Path))
@options.running_device_option
@click.option("--source", metavar="SOURCE", help="Also time llama.cpp on the CPU, with this GGUF. As for `export`.")
@options.declared(Options, "revision")
@click.option("--prompt-tokens", type=click.IntRange(1), metavar="N", help="The length of each prompt. Default: 512.")
@click.option("--new-tokens", type=click.IntRange(2), metavar="N", help="The length of each answer. Default: 64.")
@click.option("--runs", type=click.IntRange(1, 100), default=3, metavar="N", help="Runs after the warm-up. Default: 3.")
@options.no_draft_option
@options.max_prompt_option
@options.property_option
@options.json_option
def bench_command(folder: Path, as_json: bool, **settings: Any) -> None:
    """Load the model in FOLDER as `chat` does, and measure its load time, speed and peak memory.

    An embedder or a reranker is timed on one text at a time.
    """
    with ProgressDisplay() as display:
        result = late.bench.bench(folder, progress=display, **settings)
    echo_json(dict(result)) if as_json else _echo_result(result)


def _echo_result(result: "Benchmark") -> None:
    first = "First token" if result["new_tokens"] else "One text"
    rows: dict[str, tuple[str, Callable[[Any], str]]] = {
        "load_seconds": ("Load", "{:.2f} s".format),
        "cold_first_token_seconds": (f"{first}, first request", "{:.3f} s".format),
        "first_token_seconds": (first, "{:.3f} s".format),
        "prompt_tokens_per_second": ("Prompt", "{:,.0f} tokens/s".format),
        "tokens_per_second": ("Generation", "{:,.1f} tokens/s".format),
        "peak_memory_bytes": ("Peak memory", format_bytes),
        "private_memory_bytes": ("Memory without mapped files", format_bytes),
    }
    results: list[Any] = result["results"]
    answers = f" and answers of {result['new_tokens']:,}" * bool(result["new_tokens"])
    runs = f"median of {result['runs']} runs" if result["runs"] > 1 else "one run"
    echo(f"Profile {result['profile']}, with prompts of {result['prompt_tokens']:,} tokens{answers}; {runs}\n")
    table = [["", *(f"{each['engine']}, {each['device']}" for each in results), *["Ratio"] * (len(results) - 1)]]
    for key, (label, show) in rows.items():
        ours, *peers = values = [each[key] for each in results]
        if ours is not None:
            table.append([label, *map(show, values), *(f"{ours / peer:.2f}x" for peer in peers)])
    echo_table(table)
    if (accepted := results[0]["accepted_tokens"]) is not None:
        echo(f"\nOf the {result['new_tokens']:,} tokens of an answer, {accepted:g} were accepted from the draft.")
    echo_notices(result["notices"])
