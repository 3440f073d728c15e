"""A recipe as a few lines of Python, for the summaries and the model card."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gguf2ir.folder.manifest import DRAFT_FOLDER, GENERATION_NAME
from gguf2ir.runtime.recipe import LoadRecipe

_IMPORT = "import openvino_genai as genai"
_QUESTION = '"What is the capital of France?"'
_OPEN_IMAGE = (
    "import numpy as np",
    "import openvino as ov",
    "from PIL import Image",
    'image = ov.Tensor(np.array(Image.open("photo.jpg").convert("RGB")))',
)


def as_python(recipe: LoadRecipe, folder: Path) -> str:
    """`folder` is the name that the program has for the export."""
    export, lines, arguments = recipe.export, [_IMPORT], _arguments(folder, recipe.device, recipe.keywords)
    if export.pooling:
        arguments += f", pooling_type=genai.TextEmbeddingPipeline.PoolingType.{export.pooling}"
    if recipe.drafting == "draft":
        draft = _arguments(folder / DRAFT_FOLDER, recipe.device, {})
        arguments += f", draft_model=genai.draft_model({draft})"
    if recipe.scheduler is not None:
        lines += _object("scheduler", "SchedulerConfig()", recipe.scheduler)
        arguments += ", scheduler_config=scheduler"
    request = _QUESTION
    if export.takes_images:
        lines += _OPEN_IMAGE
        request = '"What is in this picture?", image=image'
    if recipe.generation:
        lines += _object("config", f"GenerationConfig({_literal(folder / GENERATION_NAME)})", recipe.generation)
        request += ", generation_config=config"
    call = {
        "text-generation": f"generate({request})",
        "embedding": f"embed_query({request})",
        "rerank": f'rerank({request}, ["It is Paris.", "Cats purr."])',
    }[export.task]
    return "\n".join([*lines, f"print(genai.{recipe.class_name}({arguments}).{call})"])


def tokenizer_as_python(folder: Path) -> str:
    return f"{_IMPORT}\nprint(genai.Tokenizer({_literal(folder)}).encode({_QUESTION}).input_ids.data)"


def _object(name: str, call: str, attributes: Mapping[str, Any]) -> list[str]:
    return [f"{name} = genai.{call}", *(f"{name}.{key} = {_literal(value)}" for key, value in attributes.items())]


def _arguments(folder: Path, device: str, keywords: Mapping[str, Any]) -> str:
    return ", ".join([_literal(folder), _literal(device), *(f"{key}={_literal(x)}" for key, x in keywords.items())])


def _literal(value: object) -> str:
    if isinstance(value, bool):
        return str(value)
    return json.dumps(value.as_posix() if isinstance(value, Path) else value, ensure_ascii=False)
