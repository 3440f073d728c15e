"""Export GGUF models to OpenVINO IR. The names below are the whole public API; docs/api.md describes them."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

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
    from gguf2ir.npu.compiling import compile
    from gguf2ir.pipeline.export import convert, export
    from gguf2ir.pipeline.inspect import inspect
    from gguf2ir.pipeline.verify import verify
    from gguf2ir.progress import Progress
    from gguf2ir.results import Compilation, ExportResult, Inspection, Verification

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
    "verify",
]

# Imported on first use: the llama.cpp process imports this package too, and needs none of them.
_MODULES = {
    "compile": "npu.compiling",
    "Compilation": "results",
    "convert": "pipeline.export",
    "export": "pipeline.export",
    "inspect": "pipeline.inspect",
    "ExportResult": "results",
    "Progress": "progress",
    "Inspection": "results",
    "verify": "pipeline.verify",
    "Verification": "results",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
