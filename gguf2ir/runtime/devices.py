"""The devices that OpenVINO finds on this machine, and why it does not find others."""

import re
from dataclasses import dataclass
from typing import Any

from gguf2ir import late
from gguf2ir.errors import OptionError
from gguf2ir.system import hardware
from gguf2ir.system.arguments import is_present, kind_of
from gguf2ir.system.resources import physical_cores, total_memory

_HIDDEN = "the system does not show it; enable it in the BIOS, or run outside WSL or a virtual machine"


@dataclass(frozen=True)
class Device:
    device: str  # as --device takes it
    name: str
    memory_bytes: int  # the most that it can use
    is_discrete: bool = False  # If not, its memory is part of the CPU's.
    is_supported: bool = True  # OpenVINO also lists other makers' GPUs.
    units: int | None = None  # a CPU's cores, or a GPU's execution units
    has_xmx: bool = False
    driver: str | None = None

    @property
    def kind(self) -> str:
        return kind_of(self.device)


@dataclass(frozen=True)
class Missing:
    kind: str
    cause: str


def survey() -> tuple[list[Device], list[Missing]]:
    core, chips = late.ov.Core(), hardware.chips()
    devices, missing = [], []
    for name in core.available_devices:
        try:
            if kind_of(name) in ("CPU", "GPU", "NPU"):
                devices.append(_describe(core, name, chips))
        except RuntimeError as error:
            cause = str(error).strip().rpartition("\n")[2]
            missing.append(Missing(kind_of(name), f"Its driver does not answer ({cause}); update it."))
    for kind in ("GPU", "NPU"):
        if not any(each.kind == kind for each in missing):
            missing += _missing(kind, devices, [chip for chip in chips if chip.kind == kind])
    return devices, missing


def require_present(device: str) -> None:
    if device != "CPU" and not is_present(device, present := late.ov.Core().available_devices):
        cause = f"OpenVINO finds no {device}, only {', '.join(present)}"
        raise OptionError(cause, "`gguf2ir devices` says why, or use --device CPU")


def _describe(core: Any, device: str, chips: list[hardware.Chip]) -> Device:
    def fact(name: str) -> Any:
        return core.get_property(device, name)

    name = " ".join(fact("FULL_DEVICE_NAME").split())
    if device == "CPU":
        return Device(device, name, total_memory(), units=physical_cores())
    if kind_of(device) == "NPU":
        driver = next((chip.driver for chip in chips if chip.kind == "NPU" and chip.driver), None)
        memory = min(fact("NPU_DEVICE_TOTAL_MEM_SIZE"), total_memory())
        return Device("NPU", name, memory, driver=driver or str(fact("NPU_DRIVER_VERSION")))
    is_discrete, memory = fact("DEVICE_TYPE").name == "DISCRETE", fact("GPU_DEVICE_TOTAL_MEM_SIZE")
    return Device(
        device,
        name,
        memory if is_discrete else min(memory, total_memory()),
        is_discrete,
        is_supported="vendor=0x8086" in fact("DEVICE_ARCHITECTURE"),
        units=fact("GPU_EXECUTION_UNITS_COUNT"),
        has_xmx="GPU_HW_MATMUL" in fact("OPTIMIZATION_CAPABILITIES"),
        driver=next((chip.driver for chip in chips if f"{chip.pci_id:#x}" == fact("GPU_DEVICE_ID")), None),
    )


def _missing(kind: str, devices: list[Device], chips: list[hardware.Chip]) -> list[Missing]:
    """Only what the machine is known to have."""
    found = [each for each in devices if each.kind == kind and each.is_supported]
    if len(chips) > len(found):  # Those without a driver are the likeliest to be the ones.
        unfound = sorted(chips, key=lambda chip: chip.driver is not None)[: len(chips) - len(found)]
        return [Missing(kind, f"This machine has an Intel {kind}, but {chip.obstacle}.") for chip in unfound]
    processor = next((each.name for each in devices if each.kind == "CPU"), "")
    # Every Core Ultra has an NPU, and all but those whose number ends in F have a GPU.
    has_one = "Core(TM) Ultra" in processor and not (kind == "GPU" and re.search(r"\dK?F\b", processor))
    return [Missing(kind, f"The processor has one, but {_HIDDEN}.")] if has_one and not found else []
