"""What the header tells of an export, said before the download and the calibration."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Literal, cast

from attrs import evolve

from gguf2ir.errors import OptionError, SourceError, UnsupportedModelError
from gguf2ir.folder.manifest import ModelManifest
from gguf2ir.folder.scratch import Scratch, temporary_scratch
from gguf2ir.npu.properties import DEFAULT_PROMPT, DEFAULT_RESPONSE, npu_obstacle
from gguf2ir.opened import Opened, open_source
from gguf2ir.options import Options
from gguf2ir.parts.plan import Companions, Parts, open_companions, plan_parts
from gguf2ir.progress import Progress, Reporter
from gguf2ir.runtime.devices import Device, survey
from gguf2ir.runtime.export import Export
from gguf2ir.runtime.memory import RUNTIME_BYTES, Cache
from gguf2ir.source.identity import identify
from gguf2ir.system.arguments import PathLike, is_present, kind_of
from gguf2ir.system.resources import format_bytes, free_memory, total_memory
from gguf2ir.verification.driver import require_memory
from gguf2ir.verification.quick import WITHOUT_CHECKS, export_checks
from gguf2ir.verification.subject import Subject
from gguf2ir.weights import Role
from gguf2ir.weights.plan import TensorPlan

Purpose = Literal["export", "chat", "serve"]  # the command
_CHAT_TOKENS = 4096  # A model fits if a conversation of this length does.
_SECONDS_A_WEIGHT = 1.3e-8  # to write and check it, on two cores
_LONG = 20  # seconds. After less, the summary is soon enough.
_CODES = ("file-chosen", "foreign-profile", "projector-left-out", "slow-graph")  # of notices that may change the plan


@contextmanager
def previewed(source: PathLike, options: Options) -> Iterator[Opened]:
    """The model without its matrices. Its notices are kept apart from the export's."""

    def tell(progress: Progress) -> None:
        Reporter(options.progress).progress(progress.stage if progress.stage.endswith(".") else "Reading the header")

    with open_source(source, options, preview=True, reporter=Reporter(tell)) as opened:
        yield opened


@contextmanager
def planned(opened: Opened, options: Options) -> Iterator[tuple[Parts, Companions]]:
    """Without what needs the weights."""
    options = evolve(options, lora=(), draft=None, max_size=None)
    with temporary_scratch() as scratch, open_companions(opened, options, scratch) as companions:
        yield plan_parts(opened, options, companions, scale_for_f16=False), companions


def advise_before_download(source: str, options: Options, scratch: Scratch, purpose: Purpose) -> bool:
    """Whether it has. Raises what the export would raise after the download; a failure of the Hub is left to that."""
    with suppress(SourceError):
        identity = identify(source, options.revision)
        if identity and (download := identity.download_bytes):
            with previewed(source, options) as opened, planned(opened, options) as (parts, companions):
                scratch.require_room(min(parts.size(), options.max_size or parts.size()))
                advise(parts, options, purpose, download)
                if options.verify and not options.max_size:
                    export = Export(scratch.new_folder(), cast(ModelManifest, parts.facts() | {"files": []}))
                    require_memory(export_checks(Subject(opened, export, companions.projector)), WITHOUT_CHECKS)
            return True
    return False


def advise(parts: Parts, options: Options, purpose: Purpose, download: int = 0) -> None:
    """An export may be meant for another machine. For one that runs here, what would stop it is an error."""
    language, reporter = parts.language, parts.language.translation.source.reporter
    sentences, runs_here = [], purpose != "export"
    if purpose == "chat" and (task := language.graph.task) != "text-generation":
        raise OptionError(f"This is a model for the task {task!r}, which cannot chat", "`gguf2ir serve` serves it")
    if obstacle := device_obstacle(parts):
        if runs_here:
            raise UnsupportedModelError(f"The NPU cannot run this model: {obstacle}", "leave out --device")
        sentences.append(f"The NPU cannot run this model: {obstacle}.")
    name = language.translation.device
    device = next((each for each in survey()[0] if is_present(name, [each.device])), None) if name != "CPU" else None
    sentences += _experts_advice(parts, device)
    if not options.max_size:
        sentences += _memory_advice(parts, device, runs_here)
    seconds = _SECONDS_A_WEIGHT * sum(plan.weights for part in parts for plan in part.plans())
    is_calibrated = language.calibrator.quality != "fast"
    if download or is_calibrated or seconds > _LONG:
        sentences += [text for text, code in reporter.codes.items() if code in _CODES]
        for plan in language.plans():
            reasons = {tensor.fallback for tensor in plan.tensors} - {""}
            sentences += [text for text in plan.notices if not any(reason in text for reason in reasons)]
    size = format_bytes(min(parts.size(), options.max_size or parts.size()))
    if download:
        seconds += language.calibrator.expected_seconds()
        time = f"over {_duration(seconds)}" if options.max_size else f"about {_duration(seconds)}"
        sentences.append(f"The download is {format_bytes(download)}. Then the export takes {time}, and {size} of disk.")
    elif seconds > _LONG and not is_calibrated:  # Calibration gives its own estimate.
        sentences.append(f"The export takes about {_duration(seconds)}, and {size} of disk.")
    for sentence in sentences:
        reporter.progress(sentence)


def device_obstacle(parts: Parts) -> str | None:
    facts = parts.language.facts()
    return npu_obstacle(facts["task"], facts["backends"]) if facts["device"] == "NPU" else None


def needed_memory(parts: Parts, device: Device | None) -> int:
    language, facts = parts.language, parts.language.facts()
    is_paged = facts["backends"].get("pa", {}).get("supported", False)
    cache = Cache.of(language.lowered.model, language.graph, language.store.profile, is_paged)
    tokens = DEFAULT_PROMPT + DEFAULT_RESPONSE if facts["device"] == "NPU" else _CHAT_TOKENS
    needed = parts.weight_bytes() + RUNTIME_BYTES + cache.bytes_at(min(tokens, facts["context_length"]))
    return needed + (_expanded_experts(parts) if device and device.kind == "GPU" and not device.has_xmx else 0)


def _expanded_experts(parts: Parts) -> int:
    """The bytes of the copies in f16 that a GPU without a matrix engine makes."""
    return sum(2 * math.prod(each.shape) - each.bytes for each in _experts(parts) if each.bits < 16)


def _experts(parts: Parts) -> list[TensorPlan]:
    return [tensor for plan in parts.language.plans() for tensor in plan.tensors if Role.expert in tensor.roles]


def _experts_advice(parts: Parts, device: Device | None) -> Iterator[str]:
    if _experts(parts) and kind_of(parts.language.translation.device) == "GPU" and not (device and device.has_xmx):
        subject = f"{device.name} has no XMX, so it" if device else "A GPU without XMX, such as Iris Xe,"
        size = format_bytes(parts.weight_bytes() + _expanded_experts(parts))
        yield f"{subject} runs every expert for every token, in {size} of memory; --device CPU is faster there."


def _memory_advice(parts: Parts, device: Device | None, runs_here: bool) -> Iterator[str]:
    name, needed = parts.language.translation.device, needed_memory(parts, device)
    most, place = (device.memory_bytes, f"the {name} here") if device else (total_memory(), "this machine")
    takes = f"Running this model takes {format_bytes(needed)} of memory"
    if needed > most:
        cause = f"{takes}, and {place} has {format_bytes(most)}"
        remedy = "take a smaller file, or a profile that `gguf2ir inspect --compare` shows to fit"
        if needed_memory(parts, None) <= most:
            remedy = "use --device CPU, which does not expand the experts"
        if runs_here:
            raise OptionError(cause, remedy)
        yield f"{cause}; to run it here, {remedy}."
    elif needed > (free := free_memory()) and not (device and device.is_discrete):
        yield f"{takes}, and {format_bytes(free)} is free; close other programs first."


def _duration(seconds: float) -> str:
    return f"{seconds / 60:.0f} minutes" if seconds > 100 else f"{max(round(seconds, -1), 10):.0f} seconds"
