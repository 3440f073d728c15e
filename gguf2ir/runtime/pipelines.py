"""The one place that builds GenAI's pipelines."""

import re
from collections.abc import Callable
from contextlib import ExitStack, chdir
from dataclasses import replace
from pathlib import Path
from typing import Any

import openvino_genai as genai

from gguf2ir.errors import OptionError, OutputError
from gguf2ir.folder.manifest import GENERATION_NAME, MANIFEST_NAME, TEMPLATE_NAME
from gguf2ir.runtime import drafting
from gguf2ir.runtime.export import Export
from gguf2ir.runtime.recipe import LoadRecipe

_PLACE_IN_SOURCE = re.compile(r"(Exception from|Check '.*' failed at) \S+:\d+:?")
# A graph refuses through the name of a node that fails.
_REFUSAL = re.compile(r"\[((?:This|The) [^\]]*)\.\]")
# GenAI's advice to programmers comes before the template's own words, and excerpts of the template follow them.
_TEMPLATE_ERROR = re.compile(r"Minja's error: (.*?)(?: at row \d+, column \d+:|\Z)", re.DOTALL)


def load(recipe: LoadRecipe) -> Any:
    recipe.require_draft()
    return _loaded(recipe, _build)


def load_batching(recipe: LoadRecipe, scheduler: dict[str, Any]) -> Any:
    """Without drafting."""
    arguments = recipe.export.folder, _scheduler_config(scheduler), recipe.device, recipe.properties
    return _loaded(recipe, lambda _: genai.ContinuousBatchingPipeline(*arguments))


def _build(recipe: LoadRecipe) -> Any:
    folder = recipe.export.folder
    with ExitStack() as stack:
        blob = recipe.properties.get("BLOB_PATH")
        if blob and not blob.isascii():  # On Windows, GenAI does not find it by such a path.
            stack.enter_context(chdir(Path(blob).parent))
            recipe = replace(recipe, properties=recipe.properties | {"BLOB_PATH": Path(blob).name})
        pipeline = _class_for(recipe)(folder, recipe.device, **recipe.keywords, **_objects(recipe))
    if recipe.generation:
        # With a draft or prompt lookup, GenAI forgets the folder's settings.
        config = genai.GenerationConfig(folder / GENERATION_NAME)
        config.update_generation_config(**recipe.generation)
        pipeline.set_generation_config(config)
    return pipeline


def _loaded(recipe: LoadRecipe, build: Callable[[LoadRecipe], Any]) -> Any:
    export = recipe.export
    template = _template(export)
    try:
        pipeline = build(recipe)
    except RuntimeError as error:
        raise OutputError(f"OpenVINO cannot load {export.folder} on the {recipe.device}: {cause_of(error)}.") from error
    if template and export.generates:
        pipeline.get_tokenizer().set_chat_template(template)
    return pipeline


def load_tokenizer(export: Export) -> genai.Tokenizer:
    template = _template(export)
    try:
        tokenizer = genai.Tokenizer(export.folder)
    except RuntimeError as error:
        raise OutputError(f"The tokenizer in {export.folder} is damaged", "export again") from error
    if template:
        tokenizer.set_chat_template(template)
    return tokenizer


def cause_of(error: Exception) -> str:
    """All of OpenVINO's message on one line, without the places in its source that the error passed."""
    if refusal := _REFUSAL.search(str(error)):
        return refusal[1][0].lower() + refusal[1][1:]
    in_template = _TEMPLATE_ERROR.search(str(error))
    text = f"its chat template failed: {in_template[1]}" if in_template else str(error)
    lines = [line for line in map(str.strip, text.splitlines()) if line]
    told = [line for line in lines if not _PLACE_IN_SOURCE.fullmatch(line)]
    return " ".join(dict.fromkeys(told or lines[-1:])).rstrip(".:") or "no reason given"


def _template(export: Export) -> str | None:
    """GenAI would put Notepad's byte order mark and line ends into the prompt, and name no file that is damaged."""
    for name in export.manifest["files"]:
        if name.endswith("config.json") and name != MANIFEST_NAME:
            export.json(name)
    if (path := export.folder / GENERATION_NAME).exists():
        try:
            genai.GenerationConfig(path)
        except RuntimeError as error:
            raise OutputError(f"GenAI cannot read {path} ({cause_of(error)})", "correct it") from error
    return export.text(TEMPLATE_NAME)


def _objects(recipe: LoadRecipe) -> dict[str, Any]:
    """The keyword arguments that `snippets` writes as expressions."""
    objects = {}
    if recipe.export.pooling:
        objects["pooling_type"] = getattr(genai.TextEmbeddingPipeline.PoolingType, recipe.export.pooling)
    if recipe.drafting == "draft":
        objects["draft_model"] = genai.draft_model(recipe.export.draft.folder, recipe.device)
    if recipe.scheduler is not None:
        objects["scheduler_config"] = _scheduler_config(recipe.scheduler)
    return objects


def _scheduler_config(settings: dict[str, Any]) -> genai.SchedulerConfig:
    config = genai.SchedulerConfig()
    for name, value in settings.items():
        setattr(config, name, value)
    return config


def _class_for(recipe: LoadRecipe) -> Any:
    """With drafting, a subclass that raises where GenAI would change the answer."""
    base: Any = getattr(genai, recipe.class_name)
    if recipe.drafting is None:
        return base
    way = recipe.drafting

    class Drafted(base):
        def generate(self, *args: Any, **kwargs: Any) -> Any:
            given = (each for each in (*args, *kwargs.values()) if isinstance(each, genai.GenerationConfig))
            config = next(given, self.get_generation_config())
            settings = {name: kwargs.get(name, getattr(config, name)) for name in drafting.GREEDY}
            if obstacle := drafting.obstacle(recipe.export, way, recipe.device, settings):
                raise OptionError(f"This request cannot use the draft, as {obstacle}", "load with draft=False")
            proposals = drafting.proposals(recipe.export, way, recipe.device)
            absent = {name: count for name, count in proposals.items() if not getattr(config, name)}
            return super().generate(*args, **absent | kwargs)

        __call__ = generate

    return Drafted
