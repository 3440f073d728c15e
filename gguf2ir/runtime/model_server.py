"""A recipe as the options of OpenVINO Model Server."""

import json

from gguf2ir.results import Serving
from gguf2ir.runtime.export import Export
from gguf2ir.runtime.recipe import LoadRecipe, whole_prompts

_PARSER_NOTES = {
    "none": "the server has no parser for this model's tool calls, so they arrive as text",
    "mistral": "the server parses this model's tool calls only in streamed answers",
}


def serving(export: Export) -> Serving | None:
    """None for a reranker whose query and document the server would join wrongly.

    There is never a draft, as any client may ask for sampling or a stop string, which GenAI gets wrong with one.
    """
    recipe, tokenizer = LoadRecipe.of(export, drafting=None), export.manifest["tokenizer"]
    device = ["--target_device", recipe.device]
    if export.task == "rerank":
        return Serving(options=["--task", "rerank", *device], note="") if tokenizer["served_pairs"] == "same" else None
    if export.task == "embedding":
        pooling = ["--pooling", export.pooling.removesuffix("_TOKEN")] if export.pooling else []
        return Serving(options=["--task", "embeddings", *device, *pooling], note="")
    options = ["--task", "text_generation", *device, *_pipeline_options(recipe)]
    if not (parsers := tokenizer["parsers"]):
        return Serving(options=options, note="")
    options += ["--tool_parser", parsers["tools"], "--reasoning_parser", parsers["reasoning"]]
    return Serving(options=options, note=_PARSER_NOTES.get(parsers["tools"], ""))


def _pipeline_options(recipe: LoadRecipe) -> list[str]:
    export, paged = recipe.export, recipe.export.manifest["backends"]["pa"]
    if recipe.device == "NPU":
        # The server would switch on the NPU's prefix cache, which fails on a long prompt with recurrent layers,
        # and is wrong for a prompt of one length unless it is sized for the limit, which the user may change.
        plugin = ["--plugin_config", json.dumps(recipe.keywords)] if recipe.keywords else []
        return ["--enable_prefix_caching", "false", *plugin]
    if not paged["supported"]:
        return ["--pipeline_type", "VLM" if export.is_split else "LM"]
    # The server's scheduler has the prefix cache on, and cuts a prompt every 256 tokens.
    scheduler = {"enable_prefix_caching": False} if recipe.scheduler is not None else {}
    scheduler |= whole_prompts(export) if paged["needs_whole_images"] else {}
    return [word for name, value in scheduler.items() for word in (f"--{name}", json.dumps(value))]
