"""Devices and files, as the user names them."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from gguf2ir.errors import OptionError

PathLike = str | os.PathLike[str]


def parse_device(text: str) -> str:
    """The name as OpenVINO writes it: "gpu.1" becomes "GPU.1". A machine has one NPU, which GenAI knows as "NPU"."""
    name = text.strip().upper()
    if not re.fullmatch(r"CPU|(GPU|NPU)(\.[0-9]+)?", name):
        raise OptionError(f"There is no device {text!r}; choose CPU, GPU or NPU, or one of several, such as GPU.1.")
    return "NPU" if kind_of(name) == "NPU" else name


def is_auto(device: str | None) -> bool:
    return device is not None and device.strip().upper() == "AUTO"


def kind_of(device: str) -> str:
    return device.partition(".")[0]


def is_present(device: str, available: Iterable[str]) -> bool:
    """OpenVINO lists a lone device without its number, and several each with theirs."""
    return any(device in (name, kind_of(name), f"{name}.0") for name in available)


def user_path(name: PathLike) -> Path:
    """With `~` for the home folder, which Windows shells leave unexpanded.

    `~old.gguf` is a file's name, unless nothing has that name and `old.gguf` is a user with a home folder.
    """
    path = Path(name)
    if not os.fspath(name).startswith("~"):
        return path
    first = path.parts[0]
    home = os.path.expanduser(first)  # noqa: PTH111 (Path's form raises on an unknown user, and Windows invents one)
    is_home = first == "~" or (not os.path.lexists(first) and os.path.isdir(home))  # noqa: PTH112 (never raises)
    return Path(home, *path.parts[1:]) if is_home else path


def existing_file(name: PathLike | None, option: str) -> Path | None:
    if name is None:
        return None
    if not os.path.isfile(path := user_path(name)):  # noqa: PTH113 (Path's form raises on odd names)
        raise OptionError(f"There is no file {os.fspath(name)!r} for {option}; check the path.")
    return path
