"""The modules that are imported on first use, as `late.genai`, because they are slow to import.

So `--help` answers at once, a child process loads only what it runs, and llama.cpp reads the model while this process
imports OpenVINO. llama.cpp's library is loaded only in a child, where a crash is survived.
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
    import transformers
    from llama_cpp import mtmd_cpp

    from gguf2ir import api, cli, weights
    from gguf2ir.calibrate import network, sensitivity, text, walk
    from gguf2ir.cli import editor
    from gguf2ir.generation import host
    from gguf2ir.llama import mtmd, session
    from gguf2ir.pipeline import advice, bench, export, inspect, placement, verify
    from gguf2ir.runtime import pipelines
    from gguf2ir.server import listening
    from gguf2ir.source import hub
    from gguf2ir.tokenizer import supplied
    from gguf2ir.tokenizer.chat import check
    from gguf2ir.tokenizer.ir import encoder, graphs
else:
    _NAMES = {
        "": ("llama_cpp", "pydantic", "transformers"),
        "llama_cpp.": ("mtmd_cpp",),
        "gguf2ir.": ("api", "cli", "weights"),
        "gguf2ir.cli.": ("editor",),
        "gguf2ir.calibrate.": ("network", "sensitivity", "text", "walk"),
        "gguf2ir.generation.": ("host",),
        "gguf2ir.llama.": ("mtmd", "session"),
        "gguf2ir.pipeline.": ("advice", "bench", "export", "inspect", "placement", "verify"),
        "gguf2ir.runtime.": ("pipelines",),
        "gguf2ir.server.": ("listening",),
        "gguf2ir.source.": ("hub",),
        "gguf2ir.tokenizer.": ("supplied",),
        "gguf2ir.tokenizer.chat.": ("check",),
        "gguf2ir.tokenizer.ir.": ("encoder", "graphs"),
    }
    _MODULES = {name: package + name for package, names in _NAMES.items() for name in names}
    _MODULES |= {"ov": "openvino", "genai": "openvino_genai"}

    def __getattr__(name: str) -> ModuleType:
        if name not in _MODULES:
            raise AttributeError(name)
        return import_module(_MODULES[name])
