"""`inspect`: what an export would do, found by doing all of it but the writing."""

import math
from collections.abc import Callable
from typing import Any

from gguf2ir.errors import SourceError, UnsupportedModelError
from gguf2ir.folder.config import model_sizes
from gguf2ir.pipeline.conversion import bytes_beside_weights, plan_conversion
from gguf2ir.pipeline.loading import load_source
from gguf2ir.pipeline.settings import Settings
from gguf2ir.progress import Progress, Reporter
from gguf2ir.results import Inspection
from gguf2ir.source import GgufModel
from gguf2ir.system.arguments import PathLike


def inspect(
    source: PathLike,
    *,
    device: str | None = None,
    profile: PathLike | None = None,
    context_length: int | None = None,
    revision: str | None = None,
    progress: Callable[[Progress], None] | None = None,
) -> Inspection:
    """Describe a model and its export. A sound file that will not export is no error: see `Inspection.refusal`."""
    settings = Settings.checked(device=device, profile=profile, context_length=context_length)
    reporter = Reporter(progress)
    facts: dict[str, Any] = {}
    try:
        with load_source(source, reporter, revision=revision, preview=True) as (model, llama):
            chosen_device, chosen_profile = settings.target(reporter)
            facts = _describe(model) | {"device": chosen_device, "profile": chosen_profile.name}
            conversion = plan_conversion(model, llama, settings, reporter, scale_for_f16=False)
            from gguf2ir.tokenizer import require_supported

            require_supported(model.metadata)
            plan = conversion.store.plan()
            reporter.notice(*plan.notices)
            size = plan.total_bytes + bytes_beside_weights(model)
            facts |= {**conversion.facts(plan), "size_bytes": size, "tensors": plan.records()}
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
