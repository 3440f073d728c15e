"""Fit a recipe to this machine: a device that is present, and on the NPU a size, and a blob or a cache."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import platformdirs

from gguf2ir import late
from gguf2ir.errors import OptionError
from gguf2ir.npu import prompts
from gguf2ir.npu import properties as npu
from gguf2ir.npu.compiling import Blob, listed_blobs, model_digest
from gguf2ir.npu.properties import DEFAULT_RESPONSE
from gguf2ir.runtime.drafting import Drafting
from gguf2ir.runtime.export import Export
from gguf2ir.runtime.recipe import LoadRecipe, npu_obstacle, own_device
from gguf2ir.system.arguments import is_present, parse_device
from gguf2ir.system.resources import free_memory

ROOM_FOR_ANSWER = 512  # tokens


def recipe_here(
    export: Export,
    device: str | None,
    properties: Mapping[str, Any],
    *,
    drafting: Drafting | None = "draft",
    generation: Mapping[str, Any] = {},
    max_prompt: int | None = None,
    prompt_tokens: int = 0,
    new_tokens: int | None = None,
) -> LoadRecipe:
    """The user's own `properties` override all others. Without `max_prompt`, the two counts size the NPU."""
    device, remarks = choose_device(export, device, properties)
    if device == "NPU" and not export.generates and max_prompt:
        properties = {"MAX_PROMPT_LEN": npu.checked_limit(max_prompt, export.longest_npu_prompt), **properties}
    if device != "NPU" or not export.generates:
        recipe = LoadRecipe.of(export, device, properties, drafting=drafting, generation=generation)
        return replace(recipe, remarks=(*remarks, *recipe.remarks))

    if "MAX_PROMPT_LEN" in properties:
        least = limit = npu.checked_limit(properties["MAX_PROMPT_LEN"], 2**31)
    elif max_prompt is not None:
        least = limit = npu.checked_limit(max_prompt, export.longest_npu_prompt)
    else:
        least = prompt_tokens
        with_answer = least + max((new_tokens or ROOM_FOR_ANSWER) - DEFAULT_RESPONSE, 0)
        limit = npu_prompt_limit(export, with_answer)
    sized = {"MAX_PROMPT_LEN": limit, **properties}
    recipe = LoadRecipe.of(export, device, sized, drafting=drafting, generation=generation)
    recipe = recipe.reusing_prompts(platform := npu.present_platform(), properties)
    digest, objections = model_digest(export.folder), list[str]()
    # A blob has its properties built in, and would ignore the user's.
    if sized.keys() == {"MAX_PROMPT_LEN"} and (blob := _fitting_blob(export, platform, digest, least, objections)):
        return replace(recipe, properties=blob.properties(export.folder), max_prompt=blob.max_prompt)
    # Each model has a folder of its own, so that a new export never meets what was compiled from an old one.
    cache = platformdirs.user_cache_path("gguf2ir", appauthor=False) / "npu" / digest[:16]
    return replace(
        recipe, properties={"CACHE_DIR": str(cache)} | recipe.properties, remarks=(*recipe.remarks, *objections)
    )


def npu_prompt_limit(export: Export, tokens: int = 0) -> int:
    """The limit that suits the model and this machine's memory, or more for a prompt of `tokens`."""
    usual = prompts.usual_limit(export.manifest, free_memory())
    return npu.rounded_limit(min(max(tokens, usual), export.longest_npu_prompt))


def largest_npu_prompt(export: Export) -> int:
    """Up to which a limit may grow. Ask before the model is loaded, as its weights are counted."""
    return prompts.largest_limit(export.manifest, free_memory())


def choose_device(export: Export, asked: str | None, properties: Mapping[str, Any]) -> tuple[str, list[str]]:
    """The one that was asked for, or else the export's own, or the CPU with a remark on why."""
    if not asked and own_device(export) != export.device:
        return "CPU", [f"This export is not for the NPU: {npu_obstacle(export)}. It runs on the CPU."]
    device = parse_device(asked or export.device)
    if device == "CPU" or "NPUW_DEVICES" in properties:  # That tells the NPU pipeline to run on another device.
        return device, []
    if is_present(device, present := late.ov.Core().available_devices):
        return device, []
    if asked:
        cause = f"OpenVINO finds no {device}, only {', '.join(present)}"
        raise OptionError(cause, "install its driver, or use --device CPU")
    return "CPU", [f"OpenVINO finds no {device}, so the model runs on the CPU."]


def _fitting_blob(export: Export, platform: str | None, digest: str, tokens: int, objections: list[str]) -> Blob | None:
    """The largest of those that may be loaded here. The reason against each larger one is added to `objections`."""
    listed = sorted(listed_blobs(export.manifest), key=lambda blob: -blob.max_prompt)
    for blob in listed:
        objection = blob.objection(export.folder, platform, late.ov.get_version(), digest)
        if objection is None and blob.max_prompt >= tokens:
            return blob
        reason = objection or f"it takes only {blob.max_prompt:,} tokens"
        objections.append(f"{blob.name} is not used, as {reason}; `gguf2ir compile` makes one that fits.")
    return None
