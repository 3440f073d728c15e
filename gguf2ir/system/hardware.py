"""Intel's GPUs and NPUs as the operating system sees them, whether or not OpenVINO can use them."""

import os
import platform
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

if sys.platform == "win32":
    import winreg

_INTEL, _DISPLAY_CLASS = 0x8086, 0x03
_NPU_IDS = (0x7D1D, 0xAD1D, 0x643E, 0xB03E, 0xFD3E, 0xD71D)  # as in Linux's ivpu_drv.h
_REGISTRY = r"SYSTEM\CurrentControlSet"
_DISABLED = 1  # CONFIGFLAG_DISABLED
_WINDOWS_DRIVERS = {"GPU": "Intel's graphics driver", "NPU": "Intel's NPU driver"}
_LINUX_DRIVERS = {
    "GPU": "Intel's OpenCL runtime, the package intel-opencl-icd",
    "NPU": "the libraries from github.com/intel/linux-npu-driver",
}
_LINUX_NODES = {"GPU": ("drm/renderD*", "dev/dri"), "NPU": ("accel/accel*", "dev/accel")}


@dataclass(frozen=True)
class Chip:
    kind: str  # "GPU" or "NPU"
    pci_id: int
    driver: str | None
    obstacle: str  # why OpenVINO does not find it, if it does not


def chips() -> list[Chip]:
    if sys.platform == "win32":
        return list(windows_chips(winreg))
    return list(linux_chips(Path("/")))


def linux_chips(root: Path) -> Iterator[Chip]:
    for place in sorted(root.glob("sys/bus/pci/devices/*")):
        with suppress(OSError, ValueError):
            vendor, pci_id, pci_class = (int((place / x).read_bytes(), 16) for x in ("vendor", "device", "class"))
            if vendor == _INTEL and (kind := _kind(pci_id, pci_class >> 16 == _DISPLAY_CLASS)):
                module = (place / "driver").resolve().name if (place / "driver").exists() else None
                pattern, folder = _LINUX_NODES[kind]
                node = next((root / folder / each.name for each in place.glob(pattern)), None)
                driver = module and f"{module} of Linux {platform.release()}"
                yield Chip(kind, pci_id, driver, _linux_obstacle(kind, node))


def _linux_obstacle(kind: str, node: Path | None) -> str:
    if node is None:
        return "Linux has no working driver for it; install a newer kernel and its firmware"
    if not node.exists():
        return f"there is no {node}; give a container --device {node.parent}"
    if not os.access(node, os.R_OK | os.W_OK):
        return f"you may not open {node}; run `sudo usermod -aG render $USER`, and log in again"
    return f"only the kernel's half of its driver works; install or update {_LINUX_DRIVERS[kind]}"


def windows_chips(registry: Any) -> Iterator[Chip]:
    """`registry` is the module winreg."""

    def keys(path: str) -> list[str]:
        with suppress(OSError), registry.OpenKey(registry.HKEY_LOCAL_MACHINE, path) as key:
            return [rf"{path}\{registry.EnumKey(key, place)}" for place in range(registry.QueryInfoKey(key)[0])]
        return []

    def value(path: str, name: str) -> Any:
        with suppress(OSError), registry.OpenKey(registry.HKEY_LOCAL_MACHINE, path) as key:
            return registry.QueryValueEx(key, name)[0]
        return None

    for model in keys(rf"{_REGISTRY}\Enum\PCI"):
        if not (match := re.search(rf"VEN_{_INTEL:X}&DEV_([0-9A-F]{{4}})", model.upper())):
            continue
        for instance in keys(model):
            is_display = f"CC_{_DISPLAY_CLASS:02X}" in str(value(instance, "CompatibleIDs")).upper()
            if kind := _kind(pci_id := int(match[1], 16), is_display):
                software = rf"{_REGISTRY}\Control\Class\{value(instance, 'Driver')}"
                # Without Intel's driver, a GPU gets Microsoft's Basic Display Adapter.
                is_intels = "intel" in str(value(software, "ProviderName")).lower()
                driver = value(software, "DriverVersion") if is_intels else None
                is_disabled = bool((value(instance, "ConfigFlags") or 0) & _DISABLED)
                yield Chip(kind, pci_id, driver, _windows_obstacle(kind, driver, is_disabled))


def _windows_obstacle(kind: str, driver: str | None, is_disabled: bool) -> str:
    if is_disabled:
        return "it is disabled; enable it in the Device Manager"
    if driver is None:
        return f"it has no driver; install {_WINDOWS_DRIVERS[kind]} from intel.com"
    return f"OpenVINO cannot use its driver, {driver}; update {_WINDOWS_DRIVERS[kind]} from intel.com"


def _kind(pci_id: int, is_display: bool) -> str | None:
    return "NPU" if pci_id in _NPU_IDS else "GPU" if is_display else None
