"""Find a model, and its settings, in Ollama's local store."""

import json
import math
import os
import re
from pathlib import Path
from typing import Any

from gguf2ir.errors import SourceError, UnsupportedModelError
from gguf2ir.progress import Reporter
from gguf2ir.source import compat
from gguf2ir.source.model import GgufModel, open_gguf

PREFIX = "ollama:"

_NAME_PART = re.compile(r"\w[\w.:-]*", re.ASCII)
_DIGEST = re.compile(r"sha256[:-]([0-9a-fA-F]{64})")
_LAYER_PREFIX = "application/vnd.ollama.image."
_MAX_JSON_BYTES = 16 * 2**20
_FRACTIONS = {
    "temperature": "temperature",
    "top_p": "top_p",
    "min_p": "min_p",
    "repeat_penalty": "repetition_penalty",
    "presence_penalty": "presence_penalty",
    "frequency_penalty": "frequency_penalty",
}
_COUNTS = {"top_k": "top_k", "num_predict": "max_new_tokens"}  # Ollama writes "no limit" as 0 or less


def open_ollama_model(name: str, reporter: Reporter) -> GgufModel:
    """Open `llama3.2:1b`, `user/model` or `hf.co/org/repo:Q4_K_M`, as `ollama list` shows them."""
    store, manifest = _find_manifest(name)
    layers = _read_layers(store, manifest)
    if "model" not in layers:
        raise UnsupportedModelError(
            f"Ollama keeps no GGUF file for {name} (it runs in the cloud, or is in another format); "
            "take a GGUF of this model from the Hub."
        )
    weights, adapters = layers["model"][0], layers.get("adapter", [])
    if not all(path.exists() for path in (weights, *adapters)):
        raise SourceError(f"Ollama's store lacks the weights of {name}; run `ollama pull {name}`.")
    model = open_gguf(weights)
    model.origin, model.adapter_paths, model.load_advice = PREFIX + name, tuple(adapters), compat.ADVICE
    if "params" in layers:
        model.generation_overrides = _generation_settings(_read_object(layers["params"][0]))
    if "system" in layers:
        reporter.notice(
            f"Ollama gives this model a system prompt, which an export does not carry; "
            f"`ollama show --system {name}` prints it."
        )
    return model


def _stores() -> list[Path]:
    if configured := os.environ.get("OLLAMA_MODELS", "").strip().strip("\"'"):
        return [Path(configured).expanduser()]
    # The second is where the Linux installer's service keeps its models.
    return [Path.home() / ".ollama" / "models", Path("/usr/share/ollama/.ollama/models")]


def _find_manifest(name: str) -> tuple[Path, Path]:
    *prefix, last = name.split("/")
    model, separator, tag = last.partition(":")
    parts = [
        *["registry.ollama.ai", "library"][: max(2 - len(prefix), 0)],
        *prefix,
        model,
        tag if separator else "latest",
    ]
    if len(parts) != 4 or not all(map(_NAME_PART.fullmatch, parts)):
        raise SourceError(f"{name!r} is not the name of an Ollama model; write it like ollama:llama3.2:1b.")
    # The name is only compared with what the store has, in any letter case as Ollama does, and never joined to a path.
    wanted = [part.lower() for part in parts]
    stores, other_tags = _stores(), []
    for store in stores:
        for manifest in sorted(store.glob("manifests/*/*/*/*")):
            found = [part.lower() for part in manifest.parts[-4:]]
            if found == wanted:
                return store, manifest
            if found[:3] == wanted[:3]:
                other_tags.append(manifest.name)
    if other_tags:
        raise SourceError(f"Ollama has {model} only with the tags {', '.join(other_tags)}; name one, or pull {name}.")
    raise SourceError(
        f"Ollama's store at {stores[0]} has no {name}; run `ollama pull {name}`, or set OLLAMA_MODELS to the store."
    )


def _read_layers(store: Path, manifest: Path) -> dict[str, list[Path]]:
    """The blobs of each kind of layer: "model", "params" and so on."""
    blobs: dict[str, list[Path]] = {}
    layers = _read_object(manifest).get("layers") or []
    if not isinstance(layers, list) or not all(isinstance(layer, dict) for layer in layers):
        raise SourceError(f"Ollama's manifest {manifest} has no list of layers; pull the model again.")
    for layer in layers:
        digest = _DIGEST.fullmatch(str(layer.get("digest")))
        if digest is None:
            raise SourceError(f"Ollama's manifest {manifest} has a layer with no valid digest; pull the model again.")
        kind = str(layer.get("mediaType")).removeprefix(_LAYER_PREFIX)
        blobs.setdefault(kind, []).append(store / "blobs" / f"sha256-{digest[1]}")
    return blobs


def _read_object(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            value = json.loads(file.read(_MAX_JSON_BYTES))
    except (OSError, ValueError, RecursionError) as error:
        raise SourceError(f"Cannot read Ollama's file {path} ({error}); pull the model again.") from error
    if not isinstance(value, dict):
        raise SourceError(f"Ollama's file {path} is not a JSON object; pull the model again.")
    return value


def _generation_settings(parameters: dict[str, Any]) -> dict[str, Any]:
    numbers = {
        key: value
        for key, value in parameters.items()
        if type(value) in (int, float) and abs(value) < 2**31 and math.isfinite(value)
    }
    settings: dict[str, Any] = {new: float(numbers[old]) for old, new in _FRACTIONS.items() if old in numbers}
    settings |= {new: int(numbers[old]) for old, new in _COUNTS.items() if numbers.get(old, 0) >= 1}
    if "temperature" in settings:
        settings["do_sample"] = settings["temperature"] > 0
        if not settings["do_sample"]:
            del settings["temperature"]
    stops = parameters.get("stop")
    if stops := [stop for stop in (stops if isinstance(stops, list) else [stops]) if stop and isinstance(stop, str)]:
        settings["stop_strings"] = stops
    return settings
