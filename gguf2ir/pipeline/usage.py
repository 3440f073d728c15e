"""A few lines of Python that load an export, for the summaries and the model card."""

import json
from pathlib import Path
from typing import Any

from gguf2ir.inference.drafts import proposal_settings
from gguf2ir.npu.properties import for_vlm, needed_by
from gguf2ir.results import DraftFacts, ExportResult

_QUESTION = '"What is the capital of France?"'
_ABOUT_IMAGE = '"What is in this picture?", image=image'
_OPEN_IMAGE = """\
import numpy as np
import openvino as ov
from PIL import Image
image = ov.Tensor(np.array(Image.open("photo.jpg").convert("RGB")))
"""
_NPU_EMBEDDING_TOKENS = 512


def example(result: ExportResult, folder: Path) -> str:
    return program(_call(result, folder), bool(result.projector))


def runs_on_npu(result: ExportResult) -> bool:
    return str(result.device).startswith("NPU") and "npu" in result.backends and result.backends["npu"]["supported"]


def _call(result: ExportResult, folder: Path) -> str:
    path = _as_python(folder)
    arguments, is_for_npu = f'{path}, "{result.device}"', str(result.device).startswith("NPU")
    match result.task:
        case None:
            call = f"Tokenizer({path}).encode({_QUESTION}).input_ids.data"
        case "embedding":
            if result.pooling:
                arguments += f", pooling_type=genai.TextEmbeddingPipeline.PoolingType.{result.pooling}"
            if is_for_npu:  # It takes only static shapes.
                length = min(result.context_length or _NPU_EMBEDDING_TOKENS, _NPU_EMBEDDING_TOKENS)
                arguments += f", batch_size=1, max_length={length}, pad_to_max_length=True"
            call = f"TextEmbeddingPipeline({arguments}).embed_query({_QUESTION})"
        case "rerank":
            if is_for_npu:  # This pipeline cannot make its shapes static.
                arguments = f'{path}, "CPU"'
            call = f'TextRerankPipeline({arguments}).rerank({_QUESTION}, ["It is Paris.", "Cats purr."])'
        case _ if result.draft:
            call = _drafted_call(folder, result, result.draft)
        case _ if runs_on_npu(result):
            call = pipeline_call(folder, str(result.device), needed_by(result.backends), bool(result.projector))
        case _:
            call = pipeline_call(folder, "CPU" if is_for_npu else str(result.device), {}, bool(result.projector))
    return call


def _as_python(value: Path | str | int | dict[str, Any]) -> str:
    return json.dumps(value.as_posix() if isinstance(value, Path) else value, ensure_ascii=False)


def pipeline_call(folder: Path, device: str, properties: dict[str, Any], takes_images: bool) -> str:
    if takes_images:
        return f"VLMPipeline({_arguments(folder, device, for_vlm(device, properties))}).generate({_ABOUT_IMAGE})"
    return f"LLMPipeline({_arguments(folder, device, properties)}).generate({_QUESTION})"


def _drafted_call(folder: Path, result: ExportResult, draft: DraftFacts) -> str:
    device = str(result.device)
    own, drafts = (needed_by(each) if device.startswith("NPU") else {} for each in (result.backends, draft["backends"]))
    arguments = _arguments(folder, device, own)
    arguments += f", draft_model=genai.draft_model({_arguments(folder / draft['folder'], device, drafts)})"
    arguments += ", scheduler_config=genai.SchedulerConfig()" * (draft["kind"] == "mtp")  # without the prefix cache
    request = _ABOUT_IMAGE if result.projector else _QUESTION
    request += ", do_sample=False" * (draft["kind"] != "model")
    request += "".join(f", {key}={value}" for key, value in proposal_settings(draft["kind"], device).items())
    return f"{'VLM' if draft['kind'] == 'mtp' else 'LLM'}Pipeline({arguments}).generate({request})"


def _arguments(folder: Path, device: str, properties: dict[str, Any]) -> str:
    return ", ".join([_as_python(folder), _as_python(device), *(f"{k}={_as_python(x)}" for k, x in properties.items())])


def program(call: str, takes_images: bool) -> str:
    return f"import openvino_genai as genai\n{_OPEN_IMAGE * takes_images}print(genai.{call})"
