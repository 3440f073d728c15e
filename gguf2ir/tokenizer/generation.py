"""generation_config.json: when to stop, and how the model's makers want it sampled."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from gguf2ir.progress import Reporter
from gguf2ir.tokenizer.vocabulary import Vocabulary

_FALLBACK_LENGTH = 4096
_GGUF_NAMES = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}
_SAMPLERS = frozenset(("temperature", "top_k", "top_p", "min_p"))
# GenAI refuses to load other values. To llama.cpp they mean that the sampler is off.
_ACCEPTED: dict[str, Callable[[float], bool]] = {
    "temperature": lambda value: value > 0,
    "top_k": lambda value: value >= 1,
    "top_p": lambda value: 0 < value <= 1,
    "min_p": lambda value: 0 <= value < 1,
    "repetition_penalty": lambda value: value > 0,
}


def generation_config(
    vocabulary: Vocabulary, context_length: int | None, overrides: Mapping[str, Any], reporter: Reporter
) -> dict[str, Any]:
    roles = vocabulary.roles
    if not roles.end_of_generation:
        reporter.notice("The model has no end-of-generation token, so only max_new_tokens or a full context stops it.")
    suppressed = [int(token) for token in vocabulary.setting("suppress_tokens", ())]
    lacking = [name for name in ("mirostat", "xtc_probability") if _number(vocabulary.metadata, name)]
    if lacking := lacking + ["suppress_tokens"] * bool(suppressed):
        reporter.notice(f"The GGUF asks for sampling with {' and '.join(lacking)}, which OpenVINO GenAI does not have.")
    config = {
        "bos_token_id": roles.bos,
        "eos_token_id": sorted(roles.end_of_generation, key=lambda token: token != roles.eos) or None,
        "pad_token_id": vocabulary.pad,
        # GenAI has no limit of its own. Unlike max_new_tokens, this one yields to either that a caller sets.
        "max_length": context_length or _FALLBACK_LENGTH,
        "suppress_tokens": suppressed or None,
    }
    return {key: value for key, value in config.items() if value is not None} | _sampling(vocabulary, overrides)


def _sampling(vocabulary: Vocabulary, overrides: Mapping[str, Any]) -> dict[str, Any]:
    settings = {key: _number(vocabulary.metadata, name) for key, name in _GGUF_NAMES.items()} | dict(overrides)
    given = {key: value for key, value in settings.items() if value is not None}
    samples = given.setdefault("do_sample", bool(given.keys() & _SAMPLERS) and given.get("temperature", 1) > 0)
    return {
        key: value
        for key, value in given.items()
        if (samples or key not in _SAMPLERS) and (key not in _ACCEPTED or _ACCEPTED[key](value))
    }


def _number(metadata: Mapping[str, Any], name: str) -> float | None:
    value = metadata.get(f"general.sampling.{name}")
    if not isinstance(value, int | float) or not math.isfinite(value):
        return None
    return int(value) if name == "top_k" else float(f"{value:.7g}")  # 0.6, not the f32's 0.6000000238.
