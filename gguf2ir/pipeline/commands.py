"""The command lines that make an export again, and that serve it with OpenVINO Model Server."""

import json
import os
import re
import shlex
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from gguf2ir.folder.manifest import MODEL_NAME, Manifest, forbids_prefix_cache, model_name
from gguf2ir.npu.properties import for_vlm, needed_by, npu_obstacle
from gguf2ir.results import Serving
from gguf2ir.system.arguments import user_path

# These say where the model comes from and goes to, and not how it is made.
_NOT_SETTINGS = ("revision", "overwrite", "progress")


def chosen_settings(arguments: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Every keyword argument that differs from its default, so that a new option needs no entry here."""
    given = {name: _shareable(arguments[name]) for name in sorted(defaults) if name not in _NOT_SETTINGS}
    return {name: value for name, value in given.items() if value != defaults[name]}


def _shareable(value: Any) -> Any:
    """As JSON, with a local file named without its folder."""
    if isinstance(value, list | tuple):
        return _shareable(value[0]) if len(value) == 1 else list(map(_shareable, value)) or None
    if not isinstance(value, str | os.PathLike):
        return value
    text = os.fspath(value)
    for name in filter(None, (text, text.rpartition(":")[0])):  # The second is for FILE:SCALE.
        if os.path.exists(path := user_path(name)):  # noqa: PTH110 (Path's form raises on odd names)
            return Path(os.path.normpath(path.absolute())).name + text.removeprefix(name)
    return text


def export_command(manifest: Manifest, folder: Path) -> str:
    source = manifest["source"]
    words = [
        "gguf2ir",
        "export",
        _operand(source.get("pinned_origin") or source["origin"]),
        _operand(folder.as_posix()),
    ]
    for name, value in (manifest["settings"] if "settings" in manifest else _evident_settings(manifest)).items():
        option = name.replace("_", "-")
        if isinstance(value, bool):
            words.append(f"--{option}" if value else f"--no-{option}")
        else:
            words += [
                word for each in (value if isinstance(value, list) else [value]) for word in (f"--{option}", each)
            ]
    return _joined(words)


def _evident_settings(manifest: Manifest) -> dict[str, Any]:
    """Those that show in a manifest from before settings were recorded."""
    from gguf2ir.weights import profile_names

    if "task" not in manifest:
        return {"tokenizer_only": True}
    profile = manifest["profile"]
    return {
        "device": manifest["device"],
        "profile": profile if profile in profile_names() else f"{profile}.toml",
        "context_length": manifest["context_length"],
        "quality": manifest["quality"],
        "lora": [f"{each['name']}:{each['scale']:g}" for each in manifest["adapters"]],
    }


def serving(manifest: Manifest) -> Serving | None:
    """None for a tokenizer alone."""
    if "task" not in manifest:
        return None
    task, device, tokenizer = manifest["task"], manifest["device"], manifest["tokenizer"]
    if device.startswith("NPU") and npu_obstacle(task, manifest["backends"]):
        device = "CPU"
    options, note = ["--target_device", device], ""
    if task == "embedding":
        pooling = ["--pooling", manifest["pooling"].removesuffix("_TOKEN")] if manifest["pooling"] else []
        options = ["--task", "embeddings", *options, *pooling]
    elif task == "rerank":
        options, note = ["--task", "rerank", *options], _RERANK_NOTES[tokenizer.get("served_pairs")]
    else:
        options = ["--task", "text_generation", *options, *_pipeline_options(manifest, device)]
        if parsers := tokenizer.get("parsers"):
            options += ["--tool_parser", parsers["tools"], "--reasoning_parser", parsers["reasoning"]]
            note = _PARSER_NOTES.get(parsers["tools"], "")
    return Serving(options=options, note=note)


_RERANK_NOTES = {
    "same": "",
    "different": "the server joins query and document with other special tokens than llama.cpp, so its scores differ",
    "unformatted": "the server only concatenates query and document, so the client must add the rerank template",
    None: "the server would add special tokens twice; export again with --tokenizer-only --overwrite",
}
_PARSER_NOTES = {
    "none": "the server has no parser for this model's tool calls, so they arrive as text",
    "mistral": "the server parses this model's tool calls only in streamed answers",
}


def _pipeline_options(manifest: Manifest, device: str) -> list[str]:
    backends, is_vlm = manifest["backends"], model_name(manifest) != MODEL_NAME
    if device.startswith("NPU"):
        needed = for_vlm(device, needed_by(backends)) if is_vlm else needed_by(backends)
        # The server would switch on the NPU's prefix cache, which fails on a long prompt with recurrent layers.
        return ["--enable_prefix_caching", "false", *(["--plugin_config", json.dumps(needed)] if needed else [])]
    if not backends["pa"]["supported"]:
        return ["--pipeline_type", "VLM" if is_vlm else "LM"]
    return ["--enable_prefix_caching", "false"] if forbids_prefix_cache(backends) else []


def serve_command(options: Iterable[str], folder: Path) -> str:
    place = ["--model_name", "model", "--model_path", _operand(folder.as_posix())]
    # By default it would answer anyone on the network.
    return _joined(["ovms", "--rest_bind_address", "127.0.0.1", "--rest_port", "8000", *place, *options])


def _operand(name: str) -> str:
    return f"./{name}" if name.startswith("-") else name


def _joined(words: Iterable[object]) -> str:
    return " ".join(_quoted(str(word)) for word in words)


def _quoted(word: str) -> str:
    """In a form that sh, PowerShell and cmd all read alike, or else in that of sh."""
    if re.fullmatch(r"[\w./-][\w./:@=+-]*", word):
        return word
    return shlex.quote(word) if re.search(r'["“”„$`\\!%]', word) else f'"{word}"'
