"""The modules that are imported on first use, as `late.genai`, because they are slow to import.

So `--help` answers at once, a child process loads only what it runs, and llama.cpp reads the model while this process
imports OpenVINO.
"""

# ruff: noqa: F401
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import llama_cpp
    import openvino as ov
    import openvino_genai as genai
    import pydantic

    from gguf2ir import api, cli, results, weights
    from gguf2ir.pipeline import bench, export, inspect, verify
    from gguf2ir.runtime import conversation, pipelines
else:
    _MODULES = {
        "ov": "openvino",
        "genai": "openvino_genai",
        "llama_cpp": "llama_cpp",
        "pydantic": "pydantic",
        **{name: f"gguf2ir.{name}" for name in ("api", "cli", "results", "weights")},
        **{name: f"gguf2ir.pipeline.{name}" for name in ("bench", "export", "inspect", "verify")},
        **{name: f"gguf2ir.runtime.{name}" for name in ("conversation", "pipelines")},
    }

    def __getattr__(name: str) -> ModuleType:
        if name not in _MODULES:
            raise AttributeError(name)
        return import_module(_MODULES[name])
