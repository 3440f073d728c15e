"""Export GGUF models to OpenVINO IR. The names below are the whole public API; docs/api.md describes them."""

import os
from typing import TYPE_CHECKING, Any

from gguf2ir import late
from gguf2ir.errors import (
    Gguf2irError,
    InstallationError,
    OptionError,
    OutputError,
    ProfileError,
    SourceError,
    UnsupportedModelError,
    VerificationError,
)
from gguf2ir.version import __version__

if TYPE_CHECKING:
    from gguf2ir.api import compile, convert, export, inspect, load, verify
    from gguf2ir.progress import Progress
    from gguf2ir.results import Compilation, ExportResult, Inspection, Verification

# Importing OpenVINO sends an event, so these are set before anything can, and child processes inherit them.
os.environ.update(OPENVINO_TELEMETRY_OPTOUT="1", HF_HUB_DISABLE_TELEMETRY="1")

__all__ = [
    "Compilation",
    "ExportResult",
    "Gguf2irError",
    "Inspection",
    "InstallationError",
    "OptionError",
    "OutputError",
    "ProfileError",
    "Progress",
    "SourceError",
    "UnsupportedModelError",
    "Verification",
    "VerificationError",
    "__version__",
    "compile",
    "convert",
    "export",
    "inspect",
    "load",
    "verify",
]


def __getattr__(name: str) -> Any:
    """The llama.cpp process imports this package too, and needs none of these."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(late.api, name)


def __dir__() -> list[str]:
    return __all__
