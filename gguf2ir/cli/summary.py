"""The lines that the summaries of the commands share."""

import json
from pathlib import Path
from typing import Any

from gguf2ir.cli.terminal import echo_row
from gguf2ir.inference.drafts import MTP_TOKENS
from gguf2ir.npu.properties import for_vlm, needed_by
from gguf2ir.results import BackendSupport, DraftFacts, ExportResult, ProjectorFacts
from gguf2ir.system.resources import format_bytes

_BACKEND_NAMES = {"pa": "PagedAttention", "sdpa": "stateful SDPA", "npu": "NPU"}
QUESTION = '"What is the capital of France?"'
_ABOUT_IMAGE = '"What is in this picture?", image=image'
_DRAFT_KINDS = {"model": "a model", "eagle3": "an EAGLE-3 head", "mtp": "an MTP head"}
_OPEN_IMAGE = """\
import numpy as np
import openvino as ov
from PIL import Image
image = ov.Tensor(np.array(Image.open("photo.jpg").convert("RGB")))
"""


def as_python(value: Path | str | int | dict[str, Any]) -> str:
    return json.dumps(value.as_posix() if isinstance(value, Path) else value, ensure_ascii=False)


def pipeline_call(folder: Path, device: str, properties: dict[str, Any], takes_images: bool) -> str:
    properties = for_vlm(device, properties) if takes_images else properties
    if takes_images:
        return f"VLMPipeline({_arguments(folder, device, properties)}).generate({_ABOUT_IMAGE})"
    return f"LLMPipeline({_arguments(folder, device, properties)}).generate({QUESTION})"


def drafted_call(folder: Path, result: ExportResult, draft: DraftFacts) -> str:
    device = str(result.device)
    own, drafts = (needed_by(each) if device.startswith("NPU") else {} for each in (result.backends, draft["backends"]))
    arguments = _arguments(folder, device, own)
    arguments += f", draft_model=genai.draft_model({_arguments(folder / draft['folder'], device, drafts)})"
    arguments += ", scheduler_config=genai.SchedulerConfig()" * (draft["kind"] == "mtp")  # without the prefix cache
    request = _ABOUT_IMAGE if result.projector else QUESTION
    request += ", do_sample=False" * (draft["kind"] != "model")
    if draft["kind"] == "mtp":
        return f"VLMPipeline({arguments}).generate({request}, num_assistant_tokens={MTP_TOKENS})"
    return f"LLMPipeline({arguments}).generate({request})"


def _arguments(folder: Path, device: str, properties: dict[str, Any]) -> str:
    return ", ".join([as_python(folder), as_python(device), *(f"{k}={as_python(x)}" for k, x in properties.items())])


def program(call: str, takes_images: bool) -> str:
    return f"import openvino_genai as genai\n{_OPEN_IMAGE * takes_images}print(genai.{call})"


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
