"""Devices and files, as the user names them."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from gguf2ir.errors import OptionError

PathLike = str | os.PathLike[str]


def parse_device(text: str) -> str:
    """The name as OpenVINO writes it: "gpu.1" becomes "GPU.1"."""
    name = text.strip().upper()
    if not re.fullmatch(r"CPU|(GPU|NPU)(\.[0-9]+)?", name):
        raise OptionError(f"There is no device {text!r}; choose CPU, GPU or NPU, or one of several, such as GPU.1.")
    return name


def is_present(device: str, available: Iterable[str]) -> bool:
    """OpenVINO lists a lone device without its number, and several each with theirs."""
    return any(device in (name, name.partition(".")[0], f"{name}.0") for name in available)


def existing_file(name: PathLike | None, option: str) -> Path | None:
    if name is None:
        return None
    if not os.path.isfile(path := os.path.expanduser(name)):  # noqa: PTH111, PTH113 (Path's forms raise on odd names)
        raise OptionError(f"There is no file {os.fspath(name)!r} for {option}; check the path.")
    return Path(path)
