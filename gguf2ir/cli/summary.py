"""The lines that the summaries of `export` and `inspect` share."""

from typing import Any

from gguf2ir.cli.terminal import echo_row

_BACKEND_NAMES = {"pa": "PagedAttention", "sdpa": "stateful SDPA", "npu": "NPU"}


def describe_task(task: str, pooling: str | None, context_length: int | None) -> str:
    parts = [task.replace("-", " ")]
    if pooling and task == "embedding":
        parts.append(f"{pooling} pooling")
    if context_length:
        parts.append(f"context of {context_length:,} tokens")
    return ", ".join(parts)


def echo_backends(backends: dict[str, dict[str, Any]]) -> None:
    if not backends:  # They are LLMPipeline's, and say nothing of an embedder or a reranker.
        return
    names = {key: _BACKEND_NAMES.get(key, key) for key in backends}
    echo_row("Backends", ", ".join(names[key] for key in backends if backends[key]["supported"]) or "none")
    for key, backend in backends.items():
        if not backend["supported"]:
            echo_row("", f"Not {names[key]}: {backend['note']}")
        elif backend["note"]:
            echo_row("", f"{names[key]}: {backend['note']}")


def echo_notices(notices: list[str]) -> None:
    for notice in notices:
        echo_row("Note", notice)
