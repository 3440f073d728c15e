"""`inspect`: what an export would do, found by doing all of it but the writing."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import psutil

from gguf2ir.errors import SourceError, UnsupportedModelError
from gguf2ir.folder.config import model_sizes
from gguf2ir.pipeline.conversion import Conversion, bytes_beside_weights, plan_conversion
from gguf2ir.pipeline.loading import load_source
from gguf2ir.pipeline.settings import Settings
from gguf2ir.pipeline.vision import open_projector
from gguf2ir.progress import Progress, Reporter
from gguf2ir.results import Inspection, ProfileEstimate
from gguf2ir.source import GgufModel
from gguf2ir.system.arguments import PathLike


def inspect(
    source: PathLike,
    *,
    device: str | None = None,
    profile: PathLike | None = None,
    context_length: int | None = None,
    max_size: int | str | None = None,
    compare: bool = False,
    mmproj: PathLike | None = None,
    revision: str | None = None,
    progress: Callable[[Progress], None] | None = None,
) -> Inspection:
    """Describe a model and its export. A sound file that will not export is no error: see `Inspection.refusal`."""
    settings = Settings.checked(
        device=device, profile=profile, context_length=context_length, mmproj=mmproj, max_size=max_size
    )
    preview = max_size is None  # Choosing within a size runs the model.
    reporter = Reporter(progress)
    facts: dict[str, Any] = {}
    free = psutil.virtual_memory().available  # before this process takes its share
    try:
        with load_source(source, reporter, revision=revision, preview=preview) as (model, llama), ExitStack() as stack:
            chosen_device, chosen_profile = settings.target(reporter)
            facts = _describe(model) | {"device": chosen_device, "profile": chosen_profile.name}
            projector = stack.enter_context(open_projector(model, settings.mmproj, reporter))
            facts["projector"] = projector and projector.describe()
            conversion = plan_conversion(model, llama, settings, reporter, projector, scale_for_f16=not preview)
            from gguf2ir.tokenizer import require_supported

            require_supported(model.metadata)
            conversion, bound = conversion.within_size(llama, settings, reporter)
            plan = conversion.store.plan()
            reporter.notice(*plan.notices)
            size = bound or conversion.weight_bytes + bytes_beside_weights(model)
            facts |= {**conversion.facts(plan), "size_bytes": size, "tensors": conversion.records(plan)}
            if compare:
                facts["free_memory_bytes"] = free
                facts["profiles"] = _compare_profiles(model, conversion, free, reporter)
    except (SourceError, UnsupportedModelError) as error:
        if not facts:
            raise
        return Inspection(**facts, exportable=False, refusal=str(error), notices=reporter.notices)
    return Inspection(**facts, exportable=True, notices=reporter.notices)


def graph_text(
    source: PathLike, *, context_length: int | None, revision: str | None, progress: Callable[[Progress], None]
) -> str:
    """The traced graph in its text form, which may change between releases."""
    settings = Settings.checked(context_length=context_length)
    with load_source(source, Reporter(progress), revision=revision, preview=True) as (model, llama):
        from gguf2ir.lift.lifting import lift
        from gguf2ir.trace.model import TracedModel
        from gguf2ir.weights import WeightStore, profile_for_device

        weights = WeightStore(model, profile_for_device("CPU"))
        return str(lift(TracedModel.of(model, llama, weights.values, settings.context_length_for(model, Reporter()))))


def _compare_profiles(model: GgufModel, chosen: Conversion, free: int, reporter: Reporter) -> list[ProfileEstimate]:
    """The graph that was traced for the `chosen` profile is lowered again for each built-in one."""
    from gguf2ir.weights import load_profile, profile_names

    conversions = []
    for done, name in enumerate(names := profile_names()):
        reporter.progress("Comparing the profiles", done, len(names))
        try:
            conversions.append(chosen.for_profile(load_profile(name)))
        except UnsupportedModelError as error:
            reporter.notice(f"It will not export with the profile {name}. {error}")
    if all(each.store.profile != chosen.store.profile for each in conversions):
        conversions.append(chosen)
    if any("pa" in each.backends and not each.backends["pa"].supported for each in conversions):
        reporter.notice(
            "Without PagedAttention, reading a long prompt at once takes further memory, "
            "which grows with the square of its length and is not in these figures."
        )
    return [_estimate(model, each, free) for each in conversions]


def _estimate(model: GgufModel, conversion: Conversion, free: int) -> ProfileEstimate:
    from gguf2ir.inference.memory import RUNTIME_BYTES, Cache
    from gguf2ir.npu.properties import npu_obstacle

    profile, plan, tokens = conversion.store.profile, conversion.store.plan(), conversion.context_length
    facts = conversion.facts(plan)
    is_paged = "pa" in conversion.backends and conversion.backends["pa"].supported
    cache = Cache.of(conversion.model, conversion.graph, profile, is_paged)
    loaded = conversion.weight_bytes + RUNTIME_BYTES
    return ProfileEstimate(
        profile=profile.name,
        device=profile.device,
        size_bytes=conversion.weight_bytes + bytes_beside_weights(model),
        bits_per_weight=facts["bits_per_weight"],
        exact=plan.exact,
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
