"""generation_config.json: when to stop, and how the model's makers want it sampled."""

import math
import re
from collections.abc import Callable, Mapping
from typing import Any

from gguf2ir.progress import Reporter
from gguf2ir.tokenizer.vocabulary import HIDDEN, Attribute, Vocabulary

_FALLBACK_LENGTH = 4096
_TAG = re.compile(r"<.+>|\[.+\]")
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


def stop_tokens(vocabulary: Vocabulary, overrides: Mapping[str, Any]) -> list[int]:
    """llama.cpp's, with the EOS token first, and then those that a stop string names."""
    named = (_control_token(vocabulary, text) for text in overrides.get("stop_strings", ()))
    own = sorted(vocabulary.roles.end_of_generation, key=lambda token: token != vocabulary.roles.eos)
    return list(dict.fromkeys((*own, *(token for token in named if token is not None))))


def preserved_tokens(vocabulary: Vocabulary, answer_markup: str, overrides: Mapping[str, Any]) -> list[int]:
    """The control tokens that decoding must keep: for parsers of an answer, and for stop strings that hold one."""
    text = "\n".join((answer_markup, *overrides.get("stop_strings", ())))
    dropped = {*stop_tokens(vocabulary, overrides), vocabulary.roles.bos, vocabulary.pad}
    found = (token for token in vocabulary.having(Attribute.CONTROL) if vocabulary.tokens[token] in text)
    return [token for token in found if token not in dropped]


def generation_config(
    vocabulary: Vocabulary, context_length: int | None, overrides: Mapping[str, Any], reporter: Reporter
) -> dict[str, Any]:
    roles, stops = vocabulary.roles, stop_tokens(vocabulary, overrides)
    if not stops:
        reporter.notice("The model has no end-of-generation token, so only max_new_tokens or a full context stops it.")
    for token in stops:
        if not vocabulary.special_text(token) and not _TAG.fullmatch(vocabulary.tokens[token]):
            reporter.notice(
                f"The ordinary token {vocabulary.tokens[token][:40]!r} ends generation, as it does in llama.cpp, so "
                f"answers may stop early. The GGUF's EOS token is probably missing or wrong: convert the model again, "
                f"or replace {token} in generation_config.json."
            )
    if lacking := [name for name in ("mirostat", "xtc_probability") if _number(vocabulary.metadata, name)]:
        reporter.notice(f"The GGUF asks for sampling with {' and '.join(lacking)}, which OpenVINO GenAI does not have.")
    config = {
        "bos_token_id": roles.bos,
        "eos_token_id": stops or None,
        "pad_token_id": vocabulary.pad,
        # GenAI has no limit of its own. Unlike max_new_tokens, this one yields to either that a caller sets.
        "max_length": context_length or _FALLBACK_LENGTH,
        **_sampling(vocabulary, overrides),
        "stop_strings": [x for x in overrides.get("stop_strings", ()) if _control_token(vocabulary, x) is None] or None,
    }
    return {key: value for key, value in config.items() if value is not None}


def _control_token(vocabulary: Vocabulary, stop_string: str) -> int | None:
    """GenAI looks for stop strings in decoded text, which has no control tokens."""
    tokens = (vocabulary.ids.get(text) for text in (stop_string, stop_string.strip()))
    return next((x for x in tokens if x is not None and vocabulary.roles.attributes[x] & HIDDEN), None)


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
