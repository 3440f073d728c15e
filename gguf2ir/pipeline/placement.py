"""`--device auto`: the device that suits a model best, among those of this machine."""

import math
from dataclasses import dataclass

from attrs import evolve

from gguf2ir.errors import UnsupportedModelError
from gguf2ir.graph import ops
from gguf2ir.options import Options
from gguf2ir.parts.plan import Parts
from gguf2ir.pipeline.advice import device_obstacle, needed_memory, planned, previewed
from gguf2ir.runtime.devices import Device, survey
from gguf2ir.system.arguments import PathLike
from gguf2ir.system.resources import format_bytes

_SMALL = 5e8  # weights. A CPU writes faster than one reads, and keeps the source's values.
_FEWEST_UNITS = 64  # Iris Xe has 80 or 96, and UHD Graphics 16 to 48.
_NPU_WEIGHTS = (1.5e9, 5e9)  # Below, int4 loses too much; above, Intel advises a coarser layout.
_FEWEST_SOURCE_BITS = 6


@dataclass(frozen=True)
class Choice:
    device: str
    reason: str  # a sentence


def choose_device(source: PathLike, options: Options) -> Choice:
    """A discrete GPU comes first, then an integrated one, the NPU and the CPU."""
    devices, missing = survey()
    candidates = [each for each in devices if each.kind != "CPU" and each.is_supported]
    candidates.sort(key=lambda each: (each.kind, not each.is_discrete, -each.memory_bytes))
    if not candidates:
        why = "; `gguf2ir devices` says why" * bool(missing)
        return Choice("CPU", f"The CPU is used, as OpenVINO finds no Intel GPU or NPU{why}.")
    objections: list[str] = []
    with previewed(source, options) as opened:
        tensors = opened.model.tensors.values()
        weights = sum(math.prod(tensor.shape) for tensor in tensors)
        if weights < _SMALL:
            return Choice(
                "CPU", "The CPU is used, as it is quick with a model this small, and keeps its weights exact."
            )
        bits = 8 * sum(tensor.nbytes for tensor in tensors) / weights
        for device in candidates:
            try:
                with planned(opened, evolve(options, device=device.device)) as (parts, _):
                    needed = needed_memory(parts, device)
                    objection = _objection(device, parts, needed, weights, bits)
            except UnsupportedModelError:
                objection = "cannot run this model"
            if objection is None:
                fits = f"the model takes {format_bytes(needed)} of its {format_bytes(device.memory_bytes)}"
                reasons = ", and ".join([*objections, fits])
                return Choice(device.device, f"The {device.device} is used ({device.name}), as {reasons}.")
            objections.append(f"the {device.device} {objection}")
    return Choice("CPU", f"The CPU is used, as {', and '.join(objections)}.")


def _objection(device: Device, parts: Parts, needed: int, weights: int, source_bits: float) -> str | None:
    """It completes "the GPU ..."."""
    graph = parts.language.graph
    kinds = {type(node.op) for node in graph.nodes()}
    has_experts = bool(kinds & {ops.Experts, ops.ExpertLinear})
    if device_obstacle(parts):
        return "cannot run this model"
    if needed > device.memory_bytes:
        return f"has {format_bytes(device.memory_bytes)} of the {format_bytes(needed)} that the model takes"
    if device.kind == "GPU":
        objections = {
            "has too few execution units": not device.has_xmx and (device.units or 0) < _FEWEST_UNITS,
            "lacks XMX and would run every expert": has_experts and not device.has_xmx,
            "would run the recurrent layers token by token": bool(kinds & {ops.SelectiveScan, ops.Wkv}),
        }
    else:
        objections = {
            "would take only one text at a time": graph.task != "text-generation",
            "is slow to compile a mixture of experts": has_experts,
            "needs int4, which a model this small bears badly": weights < _NPU_WEIGHTS[0],
            "suits models of up to 5 billion weights": weights > _NPU_WEIGHTS[1],
            "would round this file a second time (take Q8_0 for it)": source_bits < _FEWEST_SOURCE_BITS,
        }
    return next((text for text, applies in objections.items() if applies), None)
