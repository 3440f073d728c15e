"""The devices that an export can be for."""

import re
from collections.abc import Iterable

from gguf2ir.errors import OptionError


def parse_device(text: str) -> str:
    """The name as OpenVINO writes it: "gpu.1" becomes "GPU.1"."""
    name = text.strip().upper()
    if not re.fullmatch(r"CPU|(GPU|NPU)(\.[0-9]+)?", name):
        raise OptionError(f"There is no device {text!r}; choose CPU, GPU or NPU, or one of several, such as GPU.1.")
    return name


def is_present(device: str, available: Iterable[str]) -> bool:
    """OpenVINO lists a lone device without its number, and several each with theirs."""
    return any(device in (name, name.partition(".")[0], f"{name}.0") for name in available)
