"""How llama.cpp or Ollama would sample from a model, in the terms of generation_config.json."""

import math
from collections.abc import Mapping
from typing import Any

from gguf2ir.progress import Reporter
from gguf2ir.source import GgufModel

_GGUF_NAMES = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
    "penalty_last_n": "penalty_last_n",
}
_SAMPLERS = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05}  # llama.cpp's defaults
_PENALTIES = ("repetition_penalty", "presence_penalty", "frequency_penalty")
_DEFAULT_WINDOW = 64
# GenAI penalizes the whole prompt. That is closer than no penalty only in a text of up to four windows or so.
_LEAST_WINDOW = 256


def sampling(model: GgufModel, reporter: Reporter) -> dict[str, Any]:
    """Without `do_sample` where nothing chooses. GenAI refuses the values that turn a sampler off in llama.cpp."""
    metadata = model.metadata
    if lacking := [name for name in ("mirostat", "xtc_probability") if _number(metadata, name)]:
        reporter.notice(
            f"The GGUF asks for sampling with {' and '.join(lacking)}, which OpenVINO GenAI does not have.",
            code="sampler-missing",
        )
    stored = {key: value for key, name in _GGUF_NAMES.items() if (value := _number(metadata, name)) is not None}
    given = model.sampling_defaults | stored | model.generation_overrides
    settings = _SAMPLERS | given
    leaves_a_choice = settings["temperature"] > 0 and settings["top_p"] > 0 and settings["min_p"] < 1
    config: dict[str, Any] = {} if given.keys().isdisjoint(_SAMPLERS) else {"do_sample": leaves_a_choice}
    if config.get("do_sample"):
        config |= {"temperature": settings["temperature"], "top_p": min(settings["top_p"], 1.0)}
        config |= {"top_k": int(settings["top_k"])} if settings["top_k"] >= 1 else {}
        config |= {"min_p": settings["min_p"]} if settings["min_p"] > 0 else {}
    return config | _penalties(settings, reporter)


def at_temperature(config: Mapping[str, Any], temperature: float | None) -> dict[str, Any]:
    """What a request adds to generation_config.json. Where neither chooses, it samples as llama.cpp's server does."""
    if temperature == 0 or (temperature is None and not config.get("do_sample", True)):
        return {"do_sample": False}
    defaults = {} if config.get("do_sample") else {key: config.get(key, value) for key, value in _SAMPLERS.items()}
    return defaults | {"do_sample": True} | ({"temperature": temperature} if temperature else {})


def _penalties(settings: Mapping[str, Any], reporter: Reporter) -> dict[str, float]:
    window = settings.get("penalty_last_n", _DEFAULT_WINDOW)
    penalties = {key: settings[key] for key in _PENALTIES if window and key in settings}
    repetition = penalties.pop("repetition_penalty", 1)
    if repetition <= 0 or repetition == 1:
        return penalties
    if 0 < window < _LEAST_WINDOW:
        reporter.notice(
            f"The repetition penalty of {repetition:g} is off: it is meant for the last {window:g} tokens, "
            "and OpenVINO GenAI would apply it to the whole prompt.",
            code="penalty-off",
        )
        return penalties
    return penalties | {"repetition_penalty": repetition}


def _number(metadata: Mapping[str, Any], name: str) -> float | None:
    value = metadata.get(f"general.sampling.{name}")
    if not isinstance(value, int | float) or not math.isfinite(value):
        return None
    return float(f"{value:.7g}")  # 0.6, not the f32's 0.6000000238.
