"""The lines that the summaries of the commands share."""

import json
from pathlib import Path
from typing import Any

from gguf2ir.cli.terminal import echo_row
from gguf2ir.results import BackendSupport

_BACKEND_NAMES = {"pa": "PagedAttention", "sdpa": "stateful SDPA", "npu": "NPU"}
QUESTION = '"What is the capital of France?"'


def as_python(value: Path | str | int) -> str:
    return json.dumps(value.as_posix() if isinstance(value, Path) else value, ensure_ascii=False)


def pipeline_call(folder: Path, device: str, properties: dict[str, Any]) -> str:
    arguments = [as_python(folder), as_python(device), *(f"{key}={as_python(x)}" for key, x in properties.items())]
    return f"LLMPipeline({', '.join(arguments)}).generate({QUESTION})"


def describe_task(task: str, pooling: str | None, context_length: int | None) -> str:
    parts = [task.replace("-", " ")]
    if pooling and task == "embedding":
        parts.append(f"{pooling} pooling")
    if context_length:
        parts.append(f"context of {context_length:,} tokens")
    return ", ".join(parts)


def echo_backends(backends: dict[str, BackendSupport]) -> None:
    if not backends:  # Embedding and reranking models have none.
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
