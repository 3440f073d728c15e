"""The generations of Intel's NPU, and the names that people know them by."""

import re

from gguf2ir.errors import OptionError

FAMILIES = {"3720": ("Meteor Lake", "Arrow Lake"), "4000": ("Lunar Lake",), "5010": ("Panther Lake",)}
# By the number of a Core Ultra processor, such as 155H or 258V.
_PROCESSORS = {r"2\d\dV": "4000", r"[12]\d\d[A-Z]*": "3720", r"3\d\d[A-Z]*": "5010"}


def parse_platform(text: str) -> str:
    """The compiler's number for "4000", "NPU4000", "Lunar Lake" or "Intel(R) Core(TM) Ultra 7 258V"."""
    letters = re.sub(r"[\W_]", "", text).upper().removeprefix("NPU")
    for platform, names in FAMILIES.items():
        if letters in (platform, *(name.replace(" ", "").upper() for name in names)):
            return platform
    if processor := re.search(r"(?:^|ULTRA[ _-]*X?[579][ _-]*(?:PROCESSOR )?)(\d{3}[A-Z]*)\b", text.strip().upper()):
        for pattern, platform in _PROCESSORS.items():
            if re.fullmatch(pattern, processor[1]):
                return platform
    known = ", ".join(map(describe_platform, FAMILIES))
    raise OptionError(f"There is no NPU platform {text!r}; choose {known}, or name a processor: Core Ultra 7 258V.")


def describe_platform(platform: str) -> str:
    return f"{platform} ({' and '.join(FAMILIES[platform])})" if platform in FAMILIES else platform


def present_platform() -> str | None:
    """That of this machine's NPU, if it has one with a driver."""
    import openvino as ov

    core = ov.Core()
    has_npu = any(device.startswith("NPU") for device in core.available_devices)
    return str(core.get_property("NPU", "DEVICE_ARCHITECTURE")) if has_npu else None
