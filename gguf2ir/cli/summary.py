"""The lines that the summaries of the commands share."""

import sys

from gguf2ir.cli.terminal import echo, echo_row
from gguf2ir.results import BackendSupport, DraftFacts, ProjectorFacts
from gguf2ir.system.resources import format_bytes

_BACKEND_NAMES = {"pa": "PagedAttention", "sdpa": "stateful SDPA", "npu": "NPU"}
_DRAFT_KINDS = {"model": "a model", "eagle3": "an EAGLE-3 head", "mtp": "an MTP head"}


def echo_program(code: str) -> None:
    """Windows PowerShell recodes what is piped, so a path's letters beyond ASCII go there as escapes."""
    echo("\n" + (code if sys.stdout.isatty() else code.encode("ascii", "backslashreplace").decode()))


def describe_projector(facts: ProjectorFacts) -> str:
    fewest, most = facts["tokens"]
    size = f"{facts['image_size']} x {facts['image_size']} pixels" if facts["image_size"] else "an image"
    tokens = f"{fewest:,} to {most:,}" if fewest < most else f"{most:,}"
    return f"{facts['source']} ({facts['type']}), {tokens} tokens for {size}"


def describe_draft(facts: DraftFacts) -> str:
    kind, trial = _DRAFT_KINDS[facts["kind"]], facts["trial"]
    result = f"; it supplied {trial['accepted_tokens']} of {trial['tokens']} tokens in a trial" if trial else ""
    return f"{facts['source']}, {kind} of {format_bytes(facts['size_bytes'])}{result}"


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
