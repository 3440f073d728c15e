"""`inspect`: what an export would do, found by doing all of it but the writing."""

import math
from contextlib import ExitStack
from dataclasses import fields
from typing import Any

from gguf2ir.errors import SourceError, UnsupportedModelError
from gguf2ir.folder.config import model_sizes
from gguf2ir.folder.scratch import temporary_scratch
from gguf2ir.lift.lifting import lift
from gguf2ir.npu.properties import npu_obstacle
from gguf2ir.opened import open_source
from gguf2ir.options import InspectOptions
from gguf2ir.parts.language import Translation, target_of
from gguf2ir.parts.plan import Parts, open_companions, plan_parts
from gguf2ir.parts.sizing import within_size
from gguf2ir.progress import Reporter
from gguf2ir.results import Inspection, ProfileEstimate
from gguf2ir.runtime.memory import RUNTIME_BYTES, Cache
from gguf2ir.source import GgufModel
from gguf2ir.system.arguments import PathLike
from gguf2ir.weights import load_profile, profile_names


def inspection(source: PathLike, options: InspectOptions, free_memory: int) -> Inspection:
    preview = not (options.max_size or options.draft or options.lora)  # These read the weights.
    reporter, facts = Reporter(options.progress), dict[str, Any]()
    try:
        with ExitStack() as stack:
            scratch = stack.enter_context(temporary_scratch())
            opened = stack.enter_context(open_source(source, options, preview=preview, reporter=reporter))
            facts = _describe(opened.model) | _stated_target(options)
            facts |= {"profile": target_of(opened, options)[1].name}
            companions = stack.enter_context(open_companions(opened, options, scratch))
            facts["projector"] = companions.projector and companions.projector.describe()
            parts = plan_parts(opened, options, companions, scale_for_f16=not preview)
            parts, size = within_size(parts, options.max_size, reporter) if options.max_size else (parts, parts.size())
            parts.tell_fallbacks(reporter)
            names = {field.name for field in fields(Inspection)}
            facts |= {name: value for name, value in parts.facts().items() if name in names} | {"size_bytes": size}
            if options.compare:
                facts |= {"free_memory_bytes": free_memory, "profiles": _compare_profiles(parts, free_memory, reporter)}
    except (SourceError, UnsupportedModelError) as error:
        if not facts:
            raise
        facts["refusal"] = str(error)
    codes = list(reporter.codes.values())
    return Inspection(**facts, exportable="refusal" not in facts, notices=reporter.notices, notice_codes=codes)


def graph_text(source: PathLike, options: InspectOptions) -> str:
    """The traced graph in its text form, which may change between releases."""
    with open_source(source, options, preview=True) as opened:
        return str(lift(Translation.of(opened, options).traced))


def _stated_target(options: InspectOptions) -> dict[str, str]:
    """For a model that is refused before its task is known."""
    profile = load_profile(options.profile or (options.device or "CPU").partition(".")[0])
    return {"device": options.device or profile.device, "profile": profile.name}


def _compare_profiles(chosen: Parts, free: int, reporter: Reporter) -> list[ProfileEstimate]:
    """The graph that was traced for the `chosen` profile is lowered again for each built-in one."""
    profiles, estimates = list(map(load_profile, profile_names())), []
    profiles += [own] if (own := chosen.language.store.profile) not in profiles else []
    for done, profile in enumerate(profiles):
        reporter.progress("Comparing the profiles", done, len(profiles))
        try:
            estimates.append(_estimate(chosen.for_profile(profile), free, reporter))
        except UnsupportedModelError as error:
            reporter.notice(f"It will not export with the profile {profile.name}. {error}", code="unfit-profile")
    return estimates


def _estimate(parts: Parts, free: int, reporter: Reporter) -> ProfileEstimate:
    language, facts = parts.language, parts.language.facts()
    profile, tokens, paged = language.store.profile, facts["context_length"], facts["backends"].get("pa")
    if paged and not paged["supported"]:
        reporter.notice(
            "Without PagedAttention, reading a long prompt at once takes further memory, "
            "which grows with the square of its length and is not in these figures.",
            code="unpaged-memory",
        )
    cache = Cache.of(language.lowered.model, language.graph, profile, bool(paged and paged["supported"]))
    loaded = parts.weight_bytes() + RUNTIME_BYTES
    return ProfileEstimate(
        profile=profile.name,
        device=profile.device,
        size_bytes=parts.size(),
        bits_per_weight=facts["bits_per_weight"],
        exact=facts["exact"],
        cache_bytes=cache.bytes_at(tokens),
        memory_bytes=loaded + cache.bytes_at(tokens),
        fits=loaded + cache.bytes_at(tokens) <= free,
        longest_context=cache.tokens_within(free - loaded, most=tokens),
        obstacle=npu_obstacle(facts["task"], facts["backends"]) if profile.device == "NPU" else None,
    )


def _describe(model: GgufModel) -> dict[str, Any]:
    types: dict[str, dict[str, int]] = {}
    for tensor in model.tensors.values():
        totals = types.setdefault(tensor.type_name, {"tensors": 0, "bytes": 0})
        totals["tensors"] += 1
        totals["bytes"] += tensor.nbytes
    return {
        "source": model.origin,
        "name": model.name,
        "architecture": model.architecture,
        "source_bytes": sum(totals["bytes"] for totals in types.values()),
        "parameters": sum(math.prod(tensor.shape) for tensor in model.tensors.values()),
        "sizes": model_sizes(model),
        "tensor_types": dict(sorted(types.items(), key=lambda item: -item[1]["bytes"])),
    }
