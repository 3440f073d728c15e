"""Find a model, and its settings, in Ollama's local store."""

import json
import math
import os
import re
import sqlite3
import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from gguf2ir.errors import SourceError, UnsupportedModelError
from gguf2ir.source import compat
from gguf2ir.source.model import ChatSettings, Companion, GgufModel, open_gguf
from gguf2ir.source.names import CompanionKind
from gguf2ir.system.arguments import user_path

PREFIX = "ollama:"

_NAME_PART = re.compile(r"\w[\w.:-]*", re.ASCII)
_DIGEST = re.compile(r"sha256[:-]([0-9a-fA-F]{64})")
_SURROGATE = re.compile(r"[\ud800-\udfff]")  # JSON can spell half of a pair, which no answer can hold.
_LAYER_PREFIX = "application/vnd.ollama.image."
_MANIFEST_LIST = "application/vnd.ollama.manifest.list.v2+json"
_RUNNERS = ("llamacpp", "ggml")  # The first has files in llama.cpp's layout, the second in that of Ollama's converter.
_MAX_TEXT_BYTES = 16 * 2**20
_FRACTIONS = {
    "temperature": "temperature",
    "top_p": "top_p",
    "min_p": "min_p",
    "repeat_penalty": "repetition_penalty",
    "presence_penalty": "presence_penalty",
    "frequency_penalty": "frequency_penalty",
}
_COUNTS = {"top_k": "top_k", "repeat_last_n": "penalty_last_n"}
_DEFAULTS = {"temperature": 0.8, "top_k": 40, "top_p": 0.9, "min_p": 0.0}
# llama.cpp's own chat formats, each with the text that a Go template for it must have. The first that fits is taken.
_CHAT_FORMATS = {
    "phi4": ("<|im_start|>", "<|im_sep|>"),
    "chatml": ("<|im_start|>", "<|im_end|>"),
    "llama3": ("<|start_header_id|>", "<|eot_id|>"),
    "llama4": ("<|header_start|>", "<|eot|>"),
    "gemma": ("<start_of_turn>", "<end_of_turn>"),
    "gpt-oss": ("<|start|>", "<|channel|>"),
    "deepseek3": ("<｜User｜>", "<｜Assistant｜>"),
    "command-r": ("<|START_OF_TURN_TOKEN|>", "<|USER_TOKEN|>"),
    "granite": ("<|start_of_role|>", "<|end_of_text|>"),
    "exaone3": ("[|user|]", "[|endofturn|]"),
    "mistral-v7": ("[SYSTEM_PROMPT] ", "[INST] "),
    "mistral-v7-tekken": ("[SYSTEM_PROMPT]", "[INST]"),
    "llama2-sys-bos": ("<<SYS>>", "[INST]"),
    "llama2": ("[INST] ", " [/INST]"),
    "mistral-v3": ("[INST] ", "[/INST]"),
    "mistral-v3-tekken": ("[INST]", "[/INST]"),
    "chatglm4": ("[gMASK]<sop>",),
    "phi3": ("<|assistant|>", "<|end|>"),
    "zephyr": ("<|assistant|>", "<|endoftext|>"),
    "openchat": ("GPT4 Correct", "<|end_of_turn|>"),
    "deepseek": ("### Instruction:", "<|EOT|>"),
    "vicuna": ("USER: ", "ASSISTANT:"),
}
# Newer models name a renderer in Ollama's code in place of a template. These write plain turns as ChatML.
_CHATML_RENDERERS = ("qwen3-coder", "qwen3-vl-instruct", "qwen3-vl-thinking", "qwen3.5", "olmo3", "olmo3.1", "lfm2")
# llama.cpp has no format for Gemma 4. The larger sizes are told not to think by an empty thought.
_GEMMA4_TURNS = (
    "{{ bos_token }}{% for message in messages %}<|turn>"
    "{{ 'model' if message.role == 'assistant' else message.role }}\n"
    "{{ message.content | trim }}<turn|>\n{% endfor %}{% if add_generation_prompt %}<|turn>model\nTHOUGHT{% endif %}"
)
_GEMMA4_EMPTY_THOUGHT = "<|channel>thought\n<channel|>"


def open_ollama_model(name: str) -> GgufModel:
    """Open `llama3.2:1b`, `user/model` or `hf.co/org/repo:Q4_K_M`, as `ollama list` shows them."""
    store, manifest = _find_manifest(name)
    layers = _read_layers(store, manifest)
    if "model" not in layers:
        raise UnsupportedModelError(
            f"Ollama keeps no GGUF file for {name} (it runs in the cloud, or is in another format); "
            "take a GGUF of this model from the Hub."
        )
    weights, adapters = layers["model"][-1], layers.get("adapter", [])
    if not all(path.exists() for path in (weights, *adapters)):
        raise SourceError(f"Ollama's store lacks the weights of {name}; run `ollama pull {name}`.")
    parameters = _read_object(layers["params"][-1]) if "params" in layers else {}

    model = open_gguf(weights)
    model.origin, model.adapter_paths, model.load_advice = PREFIX + name, tuple(adapters), compat.ADVICE
    model.provenance = replace(model.provenance, known_digest=lambda blob: blob.name.removeprefix("sha256-").lower())
    model.generation_overrides, model.chat = _generation_settings(parameters), _chat_settings(model, layers)
    model.sampling_defaults = dict(_DEFAULTS)
    model.default_context_length = _context_length(parameters, model)
    model.companions = lambda kind: _companions(model.origin, layers, kind)
    return model


def full_name(origin: str) -> str:
    """One spelling for each model: in lower case, and with its tag."""
    return origin.lower() + ":latest" * (":" not in origin.removeprefix(PREFIX).rpartition("/")[2])


def _stores() -> list[Path]:
    """The desktop app's setting comes first, as the app puts it in the place of OLLAMA_MODELS."""
    if configured := os.environ.get("OLLAMA_MODELS", "").strip().strip("\"'"):
        usual = [user_path(configured)]
    else:  # The second is where the Linux installer's service keeps its models.
        usual = [Path.home() / ".ollama" / "models", Path("/usr/share/ollama/.ollama/models")]
    return [*_desktop_store(), *usual]


def _desktop_store() -> list[Path]:
    """The "Model location" in the app's settings, if it is set and exists."""
    if sys.platform == "win32":
        folder = Path(os.environ.get("LOCALAPPDATA", ""), "Ollama")
    else:
        folder = Path.home() / ("Library/Application Support/Ollama" if sys.platform == "darwin" else ".ollama")
    try:
        with closing(sqlite3.connect((folder / "db.sqlite").absolute().as_uri() + "?mode=ro", uri=True)) as database:
            rows = database.execute("SELECT models FROM settings").fetchall()
    except sqlite3.Error:
        return []
    return [Path(name) for (name,) in rows if isinstance(name, str) and os.path.isdir(name)]  # noqa: PTH112


def _find_manifest(name: str) -> tuple[Path, Path]:
    *prefix, last = name.split("/")
    model, separator, tag = last.partition(":")
    parts = [*["ollama.com", "library"][: max(2 - len(prefix), 0)], *prefix, model, tag if separator else "latest"]
    if len(parts) != 4 or not all(map(_NAME_PART.fullmatch, parts)):
        raise SourceError(f"{name!r} is not the name of an Ollama model; write it like ollama:llama3.2:1b.")
    # The name is only compared with what the store has, and never joined to a path.
    wanted, stores, other_tags = _comparable(parts), _stores(), {}
    for store in stores:
        for manifest in (*sorted(store.glob("manifests-v2/*/*/*/*")), *sorted(store.glob("manifests/*/*/*/*"))):
            found = _comparable(list(manifest.parts[-4:]))
            if found == wanted:
                return store, manifest
            if found[:3] == wanted[:3] and not manifest.name.startswith("."):
                other_tags[found[3]] = manifest.name
    if other_tags:
        tags = ", ".join(other_tags.values())
        raise SourceError(f"Ollama has {model} only with the tags {tags}; name one, or pull {name}.")
    raise SourceError(
        f"Ollama's store at {stores[0]} has no {name}; run `ollama pull {name}`, or set OLLAMA_MODELS to the store."
    )


def _comparable(parts: list[str]) -> list[str]:
    """Ollama ignores letter case, has two names for its own host, and escapes the colon before a port."""
    host, *rest = (part.lower() for part in parts)
    return ["ollama.com" if host == "registry.ollama.ai" else host.replace("%3a", ":"), *rest]


def _read_layers(store: Path, path: Path) -> dict[str, list[Path]]:
    """The blobs of each kind of layer: "model", "params" and so on, and "config"."""
    manifest = _read_object(path)
    if manifest.get("mediaType") == _MANIFEST_LIST:
        manifest = _choose_runner(store, path, _entries(manifest, "manifests", path))
    blobs: dict[str, list[Path]] = {}
    for layer in _entries(manifest, "layers", path):
        kind = str(layer.get("mediaType")).removeprefix(_LAYER_PREFIX)
        blobs.setdefault("template" if kind == "prompt" else kind, []).append(_blob(store, layer, path))
    if isinstance(config := manifest.get("config"), dict) and config.get("digest"):
        blobs["config"] = [_blob(store, config, path)]
    return blobs


def _choose_runner(store: Path, path: Path, entries: list[dict[str, Any]]) -> dict[str, Any]:
    """A manifest list has an entry for each runner, written out or as a digest, and a pull fetches only one of them."""
    for runner in _RUNNERS:
        for entry in entries:
            if str(entry.get("runner")).strip().lower() == runner:
                if entry.get("layers"):
                    return entry
                if (blob := _blob(store, entry, path)).exists():
                    return _read_object(blob)
    return {}


def _entries(manifest: dict[str, Any], key: str, path: Path) -> list[dict[str, Any]]:
    entries = manifest.get(key) or []
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise SourceError(f"Ollama's manifest {path} has no list of {key}; pull the model again.")
    return entries


def _blob(store: Path, entry: dict[str, Any], path: Path) -> Path:
    if not (digest := _DIGEST.fullmatch(str(entry.get("digest")))):
        raise SourceError(f"Ollama's manifest {path} has an entry with no valid digest; pull the model again.")
    return store / "blobs" / f"sha256-{digest[1]}"


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return file.read(_MAX_TEXT_BYTES).decode("utf-8-sig", "replace")
    except OSError as error:
        raise SourceError(f"Cannot read Ollama's file {path} ({error.strerror}); pull the model again.") from error


def _read_json(path: Path) -> Any:
    try:
        return json.loads(_read_text(path))
    except (ValueError, RecursionError):
        return None


def _read_object(path: Path) -> dict[str, Any]:
    if not isinstance(value := _read_json(path), dict):
        raise SourceError(f"Ollama's file {path} is not a JSON object; pull the model again.")
    return value


def _read_messages(path: Path) -> tuple[dict[str, str], ...]:
    try:
        return tuple(
            {key: _SURROGATE.sub("\ufffd", each[key]) for key in ("role", "content")} for each in _read_json(path)
        )
    except (TypeError, KeyError) as error:
        raise SourceError(f"Ollama's file {path} is not a list of messages; pull the model again.") from error


def _companions(origin: str, layers: dict[str, list[Path]], kind: CompanionKind) -> list[Companion]:
    return [Companion(origin, path.stat().st_size, path.absolute) for path in layers.get(kind, []) if path.is_file()]


def _chat_settings(model: GgufModel, layers: dict[str, list[Path]]) -> ChatSettings:
    """For a file without a template, the format that Ollama's renderer, or else its Go template, stands for."""
    chat = ChatSettings(
        _read_text(layers["system"][-1]) if "system" in layers else "",
        _read_messages(layers["messages"][-1]) if "messages" in layers else (),
    )
    if model.text("tokenizer.chat_template") or f"{model.architecture}.pooling_type" in model.metadata:
        return chat
    configs = [_read_object(path) for path in layers.get("config", []) if path.exists()]
    if configs and (renderer := configs[0].get("renderer")):
        return replace(chat, has_template=True, template=_rendered_format(model, str(renderer)), has_tools=True)
    template = _read_text(layers["template"][-1]) if "template" in layers else ""
    if re.fullmatch(r"\s*({{-? *\.Prompt *-?}}\s*)?", template):
        return chat  # Ollama has no template either.
    name = next((name for name, marks in _CHAT_FORMATS.items() if all(mark in template for mark in marks)), None)
    return replace(chat, has_template=True, template=name, has_tools=".Tools" in template)


def _rendered_format(model: GgufModel, renderer: str) -> str | None:
    if not renderer.startswith("gemma4"):
        return "chatml" if renderer in _CHATML_RENDERERS else None
    is_small = "per_layer_token_embd.weight" in model.tensors
    return _GEMMA4_TURNS.replace("THOUGHT", "" if is_small else _GEMMA4_EMPTY_THOUGHT)


def _context_length(parameters: dict[str, Any], model: GgufModel) -> int | None:
    """`num_ctx`, which Ollama limits to the length that the model was trained on."""
    asked, trained = parameters.get("num_ctx"), model.integer(f"{model.architecture}.context_length")
    return int(min(asked, trained)) if isinstance(asked, int | float) and 2 <= asked < 2**31 and trained else None


def _generation_settings(parameters: dict[str, Any]) -> dict[str, Any]:
    numbers = {
        key: value
        for key, value in parameters.items()
        if type(value) in (int, float) and abs(value) < 2**31 and math.isfinite(value)
    }
    settings: dict[str, Any] = {new: float(numbers[old]) for old, new in _FRACTIONS.items() if old in numbers}
    settings |= {new: int(numbers[old]) for old, new in _COUNTS.items() if old in numbers}
    if numbers.get("num_predict", 0) >= 1:  # Ollama writes "no limit" as 0 or less.
        settings["max_new_tokens"] = int(numbers["num_predict"])
    stops = parameters.get("stop")
    texts = [stop for stop in (stops if isinstance(stops, list) else [stops]) if stop and isinstance(stop, str)]
    if texts := [text for text in texts if not _SURROGATE.search(text)]:
        settings["stop_strings"] = texts
    return settings
